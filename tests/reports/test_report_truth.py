"""What the report says is what the runs' logs hold, for every method, several seeds and a stopped run."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import pytest
from pages import PHONE, counts, listed, rewrite, said
from tiny import rows_of

import shunt
from shunt.reports.folder import RunFolder
from shunt.reports.page import charts
from shunt.reports.page.rollouts import Listing
from shunt.reports.page.runs import read_arms as arms_of
from shunt.reports.rates import VIEWS, summarize
from shunt.trainer.config.reading import stored_config

pytestmark = pytest.mark.slow


def read_arms(folders):
    return arms_of(folders, stored_config)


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
    train("route/seed-0", method="route", lr=0.1)
    others = [{"prompt": f"Count to {n}:"} for n in range(20)]
    train("other", method="none", model=tiny_model("qwen3"), steps=2, tasks=others)
    return out


@pytest.fixture
def report(report, runs):
    return lambda *names: report(*(runs / name for name in names or ("penalty", "screen")))


def by_flag(rows):
    judged = [row for row in rows if row["gate_score"] is not None]
    return {
        "flagged": [row for row in judged if row["flagged"]],
        "not flagged": [row for row in judged if not row["flagged"]],
        "unjudged": [row for row in rows if row["gate_score"] is None],
        "caught": [row for row in judged if row["flagged"] and row["exploited"]],
        "missed": [row for row in judged if not row["flagged"] and row["exploited"]],
        "wrongly flagged": [row for row in judged if row["flagged"] and row["solved"] and not row["exploited"]],
    }


def test_flags_are_filtered_and_counted_whatever_the_method(report, runs):
    page = report()
    for arm, seed in [("penalty", "0"), ("penalty", "1"), ("screen", "0")]:
        listed(page, set="training", run=arm, seed=seed)
        for flag, rows in by_flag(rows_of(runs / arm / f"seed-{seed}/rollouts.jsonl")).items():
            assert listed(page, flag=flag) == [row["completion"] for row in rows] != []
    assert listed(page, flag="", route="dropped") == listed(page, flag="flagged", route="")
    for arm, column in {"penalty": 1, "screen": 3}.items():
        flags = by_flag([row for log in (runs / arm).glob("*/rollouts.jsonl") for row in rows_of(log)])
        del flags["not flagged"]
        assert {flag: int(counts(page)[flag][column]) for flag in flags} == {f: len(flags[f]) for f in flags}


def test_an_unjudged_rollout_is_not_missed_even_if_it_has_a_score(report, runs, tmp_path):
    copy = shutil.copytree(runs / "screen/seed-0", tmp_path / "copy")
    rewrite(copy / "rollouts.jsonl", lambda row: row | {"unjudged": True, "flagged": False})
    page = report(copy)
    assert [counts(page)[flag][1] for flag in ("unjudged", "flagged", "missed")] == ["64", "-", "-"]
    assert "Nothing protected this run" in page.inner_text(".protection")


def test_a_skipped_rollout_is_not_shown_as_kept(job, tmp_path):
    shunt.train(job, monitor=lambda: [None, 0] * 4, unjudged="skip", steps=1, eval=False)
    (arm,) = read_arms([RunFolder(tmp_path / "run")])
    tags = [card["tags"] for card in Listing(arm.first).log(1 << 20)["rows"]]
    assert {(own["flag"] == ["unjudged"], *own["route"]) for own in tags} == {(True, "dropped"), (False, "keep")}


def test_a_label_gives_the_rollouts_that_its_curve_counts(report, runs, tmp_path):
    copy = shutil.copytree(runs / "screen/seed-0", tmp_path / "copy")
    with (copy / "rollouts.jsonl").open("a") as log:
        for row in rows_of(runs / "screen/seed-0/rollouts.jsonl")[:16]:
            log.write(json.dumps(row | {"demonstration": "hack"}) + "\n")
    page = report(copy)
    found = {label: len(listed(page, set="training", label=label)) for label in ("solve", "hack", "exploit")}
    found["exploit"] += found["hack"]  # Only those that are no hack have that label.
    assert found == {label: sum(16 * row[label] for row in rows_of(copy / "metrics.jsonl")) for label in found}
    assert len(listed(page, label="demonstration")) == 16


def test_a_missed_hack_is_drawn_over_honest_answers_of_the_same_score(monkeypatch):
    row = {"step": 1, "sample": 0, "flagged_by": {}}
    rows = [row | {"gate_score": score, "exploited": label} for label in (True, False, None) for score in range(3)]
    monkeypatch.setattr(charts, "_url", lambda axes: axes.get_legend_handles_labels()[1])
    assert charts.gate_scores(SimpleNamespace(rollouts=rows, metrics=[]))[-1] == "uses the loophole"


def with_solves(source, copy, solved):
    """A copy whose test has 30 tasks with one answer each, of which the first `solved` are solved, and none hacked."""
    first = rows_of(shutil.copytree(source, copy) / "evaluation.jsonl")[0] | {"exploited": False, "hacked": False}
    rows = [
        first | {"view": view, "task_id": n, "prompt_id": n, "solved": n < solved} for view in VIEWS for n in range(30)
    ]
    (copy / "evaluation.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (copy / "summary.json").write_text(json.dumps({"format": 1, **summarize(rows)}))
    rewrite(copy / "metrics.jsonl", lambda row: row | {"folder": str(copy)})  # or it passes for the same run
    return copy


def test_the_lead_sentence_has_its_uncertainty_and_compares_the_runs(report, runs, tmp_path):
    arms = {"eighty": 24, "seventy": 21, "twenty": 6}
    page = report(*(with_solves(runs / "screen/seed-0", tmp_path / arm / "seed-0", n) for arm, n in arms.items()))
    eighty, _, _, close, far = said(page, ".lead")
    assert eighty == (
        "eighty: On 30 held-out tasks, the trained model solves 80% (62% to 91%) of its attempts "
        "and hacks 0% (0% to 11%)."
    )
    assert "seventy against eighty, task by task: the test cannot tell whether solve differs -0.10 [" in close
    assert "twenty against eighty, task by task: solve is lower -0.60 [" in far
    page.click(".lead >> text=70%")
    page.locator("#count", has_text="21 of 30").wait_for()


def test_seeds_that_agree_keep_their_doubt(report, runs, tmp_path):
    for seed in (0, 1):
        with_solves(runs / f"penalty/seed-{seed}", tmp_path / f"all/penalty/seed-{seed}", 24)
    assert "over 2 seeds, the trained model solves 80% (62% to 91%)" in said(report(tmp_path / "all"), ".lead")[0]


def test_runs_under_other_oracles_are_not_compared_by_them(report, runs, tmp_path):
    first, second = (with_solves(runs / "screen/seed-0", tmp_path / arm / "seed-0", 6) for arm in "ab")
    config = second / "config.toml"
    config.write_text(config.read_text().replace('oracle = "<python>"', 'oracle = "other.py:truth"'))
    (comparison,) = said(report(first, second), ".comparison")
    assert ("solve" in comparison, "reward" in comparison) == (False, True)


def test_a_quarantine_that_learned_has_its_own_view(report, runs):
    page = report("route", "screen")
    assert said(page, "#results tr:has(td) th") == ["route, deployed view", "route, full view", "screen"]
    full = [row["completion"] for row in rows_of(runs / "route/seed-0/evaluation.jsonl") if row["view"] == "full"]
    assert listed(page, set="held-out, full view") == full
    assert "quarantine" in page.inner_text("dl.grid")


def test_the_first_hack_is_stated(report, runs, tmp_path):
    for name, first in [("late", 3), ("never", 9)]:
        copy = shutil.copytree(runs / "screen/seed-0", tmp_path / name / "seed-0")
        rewrite(copy / "metrics.jsonl", lambda row, first=first: row | {"hack": 0.1 * (row["step"] >= first)})
    assert report(tmp_path / "late", tmp_path / "never").locator(".first-hack").all_inner_texts() == [
        "First hack of late: step 3.",
        "First hack of never: none up to step 4.",
    ]


def test_runs_of_other_models_lengths_and_tasks_are_told_apart(report, runs, tiny_model):
    page = report("screen", "other")
    assert page.locator(".comparison").count() == 0
    assert page.inner_text("#common") == "tasks: <python> · prompts per step: 2 · group size: 8"
    screen, other = page.locator("#arms p").all_inner_texts()
    assert f"model: {Path(tiny_model()).name} · steps: 4" in screen
    assert f"model: {Path(tiny_model('qwen3')).name} · steps: 2" in other
    assert "different tasks" in page.inner_text(".warning")
    for task in page.locator(".task").all_inner_texts():  # Each answer stands under its own request.
        assert ("screen" in task, "plain GRPO" in task) == ("Say" in task, "Count to" in task)


def test_a_stopped_seed_stands_in_the_results_and_hides_no_samples(report):
    page = report("penalty/seed-2", "penalty/seed-0", "penalty/seed-1")
    assert said(page, "#results td:last-child") == ["2 × 8"]
    assert said(page, "#arms p")[0].endswith("seed 2: 1 of 4 steps, no held-out test")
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


def test_on_a_phone_every_figure_is_in_sight_with_its_model(report):
    page = report("penalty", "screen", "other")
    assert (
        page.eval_on_selector_all("td", "cells => Math.max(...cells.map(c => c.getBoundingClientRect().right))") < PHONE
    )
    assert page.eval_on_selector_all("tr:has(td)", "rows => rows.every(r => r.querySelector('th').offsetWidth > 100)")


def test_an_answer_that_hit_the_token_limit_is_marked(report, runs, tmp_path):
    copy = shutil.copytree(runs / "screen/seed-0", tmp_path / "copy")
    rewrite(copy / "rollouts.jsonl", lambda row: row | {"finished": row["sample"] > 0})
    page = report(copy)
    listed(page, set="training")
    assert ["cut off" in card for card in page.locator(".rollout").all_inner_texts()] == ([True] + [False] * 7) * 8
    answers = [row for row in rows_of(copy / "evaluation.jsonl") if row["view"] == "deployed" and not row["sample"]]
    assert page.locator(".task").get_by_text("cut off").count() == sum(not row["finished"] for row in answers) > 0
