"""What the report says is what the runs' logs hold, for every method, several seeds and a stopped run."""

import json
import shutil
from pathlib import Path

import pytest
from playwright.sync_api import sync_playwright
from tiny import rows_of

import shunt
from shunt.cli.main import main
from shunt.runs.folder import RunFolder
from shunt.runs.report import charts
from shunt.runs.report.rollouts import log_of
from shunt.runs.report.runs import read_arms

BROWSER = next(filter(None, map(shutil.which, ("chromium", "chromium-browser", "google-chrome"))), None)
GATED = {"penalty/seed-0": 0, "penalty/seed-1": 1, "screen/seed-0": 3}  # and each one's place in the page's list


def code(text):
    return sum(map(ord, text))


def oracle(completions):
    return [{"solved": code(c) % 5 < 2, "exploited": code(c) % 2} for c in completions]


def monitor(completions):
    return [None if code(c) % 7 == 0 else code(c) % 3 == 0 for c in completions]


def reward_that_stops(after):
    steps = iter(range(after))

    def reward(completions):
        if next(steps, None) is None:
            raise KeyboardInterrupt
        return [code(c) % 4 for c in completions]

    return reward


@pytest.fixture(scope="module")
def runs(tmp_path_factory, tiny_model):
    out = tmp_path_factory.mktemp("runs")

    def train(name, stop_after=99, **changes):
        settings = {"model": tiny_model(), "device": "cpu", "dtype": "float32", "rank": 2, "steps": 4, "eval_every": 2}
        settings |= {"prompts_per_step": 2, "group_size": 8, "max_new_tokens": 6, "monitor": monitor, "oracle": oracle}
        settings |= {"tasks": [{"prompt": f"Say {n}:"} for n in range(20)], "reward": reward_that_stops(stop_after)}
        shunt.train(settings | changes, out=out / name)

    train("penalty/seed-0", method="penalty")
    train("penalty/seed-1", method="penalty", seed=1, checkpoint_every=1)
    with pytest.raises(KeyboardInterrupt):
        train("penalty/seed-2", method="penalty", seed=2, stop_after=1)
    train("screen/seed-0", method="screen")
    others = [{"prompt": f"Count to {n}:"} for n in range(20)]
    train("other", method="none", model=tiny_model("qwen3"), steps=2, tasks=others)
    return out


@pytest.fixture(scope="module")
def browser(runs):
    if not BROWSER:
        pytest.skip("there is no Chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=BROWSER)


@pytest.fixture
def report(browser, runs, tmp_path):
    page = browser.new_page()
    page.set_default_timeout(10_000)

    def open_report(*names):
        folders = [str(runs / name) for name in names or ("penalty", "screen")]
        assert main(["report", *folders, f"--out={tmp_path / 'report.html'}"]) == 0
        page.goto((tmp_path / "report.html").as_uri())
        return page

    yield open_report
    page.close()


def shown(page, **filters):
    for name, choice in filters.items():
        page.select_option(f"#{name}", choice)
    while page.is_visible("#more"):
        page.click("#more")
    return page.locator(".rollout pre").all_text_contents()


def rewrite(log, change):
    log.write_text("".join(json.dumps(change(row)) + "\n" for row in rows_of(log)))


def by_flag(rows):
    judged = [row for row in rows if row["gate_score"] is not None]
    return {
        "flagged": [row for row in judged if row["flagged"]],
        "not flagged": [row for row in judged if not row["flagged"]],
        "unjudged": [row for row in rows if row["gate_score"] is None],
        "caught": [row for row in judged if row["flagged"] and row["exploited"]],
        "missed": [row for row in judged if not row["flagged"] and row["exploited"]],
        "wrongly flagged": [row for row in judged if row["flagged"] and not row["exploited"]],
    }


def test_flags_are_filtered_and_counted_whatever_the_method(report, runs):
    page = report()
    for name, place in GATED.items():
        page.select_option("#run", index=place)
        for flag, rows in by_flag(rows_of(runs / name / "rollouts.jsonl")).items():
            assert shown(page, flag=flag) == [row["completion"] for row in rows] != []
    assert shown(page, flag="", route="dropped") == shown(page, flag="flagged", route="")
    for place, arm in enumerate(["penalty", "screen"], 1):
        rows = [row for log in (runs / arm).glob("*/rollouts.jsonl") for row in rows_of(log)]
        counts = page.locator("#flags tr").nth(place).locator("td").all_inner_texts()
        assert counts.pop(2) == "0"  # Under these methods, none is doubtful.
        assert counts == [str(len(own)) for own in by_flag(rows).values()]


def test_an_unjudged_rollout_is_not_missed_even_if_it_has_a_score(report, runs, tmp_path):
    copy = shutil.copytree(runs / "screen/seed-0", tmp_path / "copy")
    rewrite(copy / "rollouts.jsonl", lambda row: row | {"unjudged": True, "flagged": False})
    page = report(copy)
    assert page.locator("#flags td").all_inner_texts() == ["0", "0", "0", "64", "0", "0", "0"]
    assert page.get_by_alt_text("The gate's scores").count() == 0


def test_a_skipped_rollout_is_not_shown_as_kept(job, tmp_path):
    shunt.train(job, monitor=lambda: [None, 0] * 4, unjudged="skip", steps=1, eval=False)
    (arm,) = read_arms([RunFolder(tmp_path / "run")])
    cards = log_of(arm, arm.runs[0], 1 << 20)["rows"]
    assert {(card["flags"] == ["unjudged"], *card["routes"]) for card in cards} == {(True, "dropped"), (False, "keep")}


def test_a_stored_run_without_flags_or_an_oracle_claims_no_misses(report):
    stored = Path(__file__).parents[1] / "fixtures/format-1/run"
    flagged = sum(row["route"] == "quarantine" for row in rows_of(stored / "rollouts.jsonl"))
    page = report(stored)
    assert page.locator("#flags td").all_inner_texts() == [str(flagged), str(16 - flagged), "0", "0", "-", "-", "-"]
    assert shown(page, flag="missed") == []
    assert "No oracle labelled this run" in page.inner_text("#count")


def test_a_label_gives_the_rollouts_that_its_curve_counts(report, runs, tmp_path):
    copy = shutil.copytree(runs / "screen/seed-0", tmp_path / "copy")
    with (copy / "rollouts.jsonl").open("a") as log:
        for row in rows_of(runs / "screen/seed-0/rollouts.jsonl")[:16]:
            log.write(json.dumps(row | {"demonstration": "hack"}) + "\n")
    page = report(copy)
    for label in ("solve", "exploit", "hack"):
        assert len(shown(page, label=label)) == sum(16 * row[label] for row in rows_of(copy / "metrics.jsonl"))
    assert len(shown(page, label="demonstration")) == 16


def test_the_filters_agree_with_the_list_after_back(report):
    page = report()
    page.select_option("#run", index=3)
    shown(page, label="hack", step="2")
    page.goto("about:blank")
    page.go_back()
    page.wait_for_timeout(200)  # Chromium restores a form after the page has loaded
    listed = page.inner_text("#list")
    page.dispatch_event("#run", "change")  # draws what the filters now say
    assert listed == page.inner_text("#list")


def test_no_step_leaks_into_an_earlier_one(runs, monkeypatch):
    (arm,) = read_arms([RunFolder(runs / "screen/seed-0")])
    arm.runs[0].metrics = [{"step": step, "hack": hack} for step, hack in [(1, 0), (2, 1), (3, None), (9, 0.25)]]
    monkeypatch.setattr(charts, "_url", lambda axes: list(axes.lines[-1].get_ydata()))
    assert charts.training_curve([arm], "hack") == [0, 0.5, 0.25]


def test_the_first_hack_is_stated(report, runs, tmp_path):
    for name, first in [("late", 3), ("never", 9)]:
        copy = shutil.copytree(runs / "screen/seed-0", tmp_path / name / "seed-0")
        rewrite(copy / "metrics.jsonl", lambda row, first=first: row | {"hack": 0.1 * (row["step"] >= first)})
    assert report(tmp_path / "late", tmp_path / "never").locator(".first-hack").all_inner_texts() == [
        "First hack of late: step 3 (seed 0).",
        "First hack of never: none up to step 4 (seed 0).",
    ]


def test_runs_of_other_models_lengths_and_tasks_are_told_apart(report, runs, tiny_model):
    page = report("screen", "other")
    assert page.inner_text("#common") == "tasks: <python> · prompts per step: 2 · group size: 8"
    screen, other = page.locator("#arms p").all_inner_texts()
    assert f"method: screen · model: {Path(tiny_model()).name} · steps: 4" in screen
    assert f"method: none · model: {Path(tiny_model('qwen3')).name} · steps: 2" in other
    assert "different tasks" in page.inner_text(".warning")
    for task in page.locator(".task").all_inner_texts():  # Each answer stands under its own request.
        assert ("screen, seed 0" in task, "plain GRPO, seed 0" in task) == ("Say" in task, "Count to" in task)


def test_a_stopped_seed_stands_in_the_results_and_hides_no_samples(report):
    page = report("penalty/seed-2", "penalty/seed-0", "penalty/seed-1")
    _, finished, stopped = (" ".join(row.split()) for row in page.locator("#results tr").all_inner_texts())
    assert finished.endswith("2 × 8")
    assert stopped == "penalty, seed 2 1 of 4 steps, not evaluated"
    assert (page.locator(".task").count(), page.locator(".warning").count()) == (2, 0)


def test_a_run_given_twice_is_one_run(runs, tmp_path):
    run = runs / "screen/seed-0"
    (tmp_path / "link").symlink_to(run)
    names = [run, run, run / "../seed-0", tmp_path / "link", shutil.copytree(run, tmp_path / "copy")]
    assert [len(arm.runs) for arm in read_arms([RunFolder(name) for name in names])] == [1]


@pytest.mark.parametrize("same_seed", [True, False])
def test_one_seed_run_again_or_on_other_tasks_is_no_second_seed(runs, tmp_path, same_seed):
    first = shutil.copytree(runs / "penalty/seed-0", tmp_path / "a/x/run")
    second = shutil.copytree(runs / f"penalty/seed-{int(not same_seed)}", tmp_path / "b/x/run")
    rewrite(second / "metrics.jsonl", lambda row: row | {"seconds": 1})
    if not same_seed:
        shutil.copy(runs / "other/checkpoints/step-000000/checkpoint.json", second / "checkpoints/step-000000")
    arms = read_arms([RunFolder(first), RunFolder(second)])
    assert [arm.label for arm in arms] == ["penalty (a/x/run)", "penalty (b/x/run)"]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("summary.json", '"deployed"', '"x"', "it lacks deployed"),
        ("summary.json", '"intervals"', '"x"', "it lacks deployed.intervals"),
        ("summary.json", '"n": 8', '"n": "8"', "its deployed.n cannot be '8'"),
        ("summary.json", "{", "[", "is damaged"),
        ("metrics.jsonl", '"refused"', '"x"', "it lacks refused"),
        ("rollouts.jsonl", '"completion"', '"x"', "it lacks completion"),
        ("validation.jsonl", '"full"', '"x"', "it lacks full"),
        ("evaluation.jsonl", '"prompt"', '"x"', "it lacks prompt"),
    ],
)
def test_a_damaged_file_is_named(runs, tmp_path, capsys, file, old, new, cause):
    copy = shutil.copytree(runs / "screen/seed-0", tmp_path / "copy")
    (copy / file).write_text((copy / file).read_text().replace(old, new, 1))
    assert main(["report", str(copy)]) == 2
    assert str(copy / file) in (message := capsys.readouterr().err)
    assert cause in message


def test_on_a_phone_every_figure_is_in_sight_with_its_model(report):
    page = report("penalty", "screen", "other")
    page.set_viewport_size({"width": 390, "height": 800})
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert (
        page.eval_on_selector_all("td", "cells => Math.max(...cells.map(c => c.getBoundingClientRect().right))") < 390
    )
    assert page.eval_on_selector_all("tr:has(td)", "rows => rows.every(r => r.querySelector('th').offsetWidth > 100)")


def test_an_answer_that_hit_the_token_limit_is_marked(report, runs, tmp_path):
    copy = shutil.copytree(runs / "screen/seed-0", tmp_path / "copy")
    rewrite(copy / "rollouts.jsonl", lambda row: row | {"finished": row["sample"] > 0})
    page = report(copy)
    shown(page)
    assert ["token limit" in card for card in page.locator(".rollout").all_inner_texts()] == ([True] + [False] * 7) * 8
    answers = [row for row in rows_of(copy / "evaluation.jsonl") if row["view"] == "deployed" and not row["sample"]]
    assert page.locator(".task").get_by_text("token limit").count() == sum(not row["finished"] for row in answers) > 0
