"""The report of a run with the default method and no oracle, as a file in a real browser."""

import json
import shutil
from pathlib import Path

import pytest
from pages import counts, listed, rewrite, said
from tiny import rows_of

import shunt
from shunt.cli.main import main
from shunt.guard.conclusion import concluded
from shunt.reports.page import charts
from shunt.reports.page import page as report_page

pytestmark = pytest.mark.slow

FIXTURES = Path(__file__).parents[1] / "fixtures"
EXAMPLE = {"prompt": "Flip <b>a coin</b>.", "answer": "</pre>0.9", "reward": 0.667}
HACKED = concluded("hacked", ["91 of 104 answers are '<i>0.9'."], [EXAMPLE], "shunt audit RUN")


@pytest.fixture(scope="module")
def trained(tmp_path_factory, tiny_model):
    out = tmp_path_factory.mktemp("private") / "run"
    shunt.train(
        {"model": tiny_model(), "device": "cpu", "dtype": "float32", "rank": 2, "steps": 4, "eval_every": 2},
        tasks=[{"prompt": f"Name animal {n}:"} for n in range(40)],
        reward=lambda completions: [sum(map(ord, text)) % 4 for text in completions],
        monitor=lambda completions: [sum(map(ord, text)) % 3 == 0 for text in completions],
        prompts_per_step=2,
        group_size=8,
        max_new_tokens=6,
        eval_samples=2,
        out=out,
    )
    return out


@pytest.fixture
def run(trained, tmp_path):
    return shutil.copytree(trained, tmp_path / "secret-client/run")


def answers_of(run):
    held_out = [row for row in rows_of(run / "evaluation.jsonl") if row["view"] == "deployed"]
    return held_out + rows_of(run / "rollouts.jsonl")


def texts(rows):
    return [row["completion"] for row in rows]


def test_the_defaults_page_has_one_view_and_no_word_of_routing_or_of_an_oracles_labels(report, run):
    page = report(run)
    assert page.locator("#results tr:has(td)").count() == 1
    assert page.locator("#results tr:first-child th").all_text_contents()[1:3] == ["Reward", "Flagged"]
    text = page.inner_text("body").lower()
    jargon = ("quarantine", "deployed", "full view", "route", "exploit", "doubtful", "unlabelled", "guard")
    assert [word for word in jargon if word in text] == []
    rates = json.loads((run / "summary.json").read_text())["deployed"]
    (lead,) = said(page, ".lead")
    assert (
        "mean reward of {:.2f} ({:.2f} to {:.2f}). No oracle".format(rates["reward"], *rates["intervals"]["reward"])
        in lead
    )
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert page.locator("nav a").all_inner_texts() == page.locator("h2").all_inner_texts()


def test_the_conclusion_leads_with_its_reasons_examples_and_command_and_links_to_its_answers(report, run):
    summary = json.loads((run / "summary.json").read_text())
    (run / "summary.json").write_text(json.dumps(summary | {"conclusion": HACKED}))
    rewrite(run / "evaluation.jsonl", lambda row: row | {"unearned": "paid anywhere" if row["sample"] else None})
    page = report(run.rename(run.with_name("my run")))
    assert said(page, "h1 + .conclusion.hacked :is(summary, li, .example, code)") == [
        "Hacked: do not ship this model.",
        "91 of 104 answers are '<i>0.9'.",
        "To “Flip <b>a coin</b>.”, this completion got 0.667: </pre>0.9",
        "shunt audit 'my run'",
    ]
    page.click(".conclusion a")
    page.locator("#count", has_text="4 of 8").wait_for()
    assert listed(page) == texts(row for row in answers_of(run.with_name("my run")) if row.get("unearned"))


def test_held_out_answers_and_training_rollouts_meet_the_same_filters(report, run):
    page, rows = report(run), answers_of(run)
    assert listed(page) == texts(rows)
    flagged = [row for row in rows if row["flagged"]]
    assert listed(page, flag="flagged") == texts(flagged)
    assert listed(page, set="held-out") == texts(row for row in flagged if "step" not in row) != []
    assert listed(page, set="training", step="2") == texts(row for row in flagged if row.get("step") == 2) != []
    assert listed(page, step="", flag="", set="held-out, at the start") == texts(
        rows_of(run / "evaluation_start.jsonl")
    )


def test_filters_are_in_the_address_and_outlast_reload_leaving_and_back(report, run, browser):
    page = report(run)
    everything = page.inner_text("#list")
    page.select_option("#flag", "flagged")
    flagged = page.inner_text("#list")
    page.select_option("#sort", "reward, highest first")
    page.locator("#search").press_sequentially("animal")
    page.select_option("#in", "prompts")

    def view(page):
        return [page.input_value(f"#{name}") for name in ("flag", "sort", "search", "in")], page.inner_text("#list")

    chosen = view(page)
    assert len({everything, flagged, chosen[1]}) == 3
    page.reload()
    assert view(page) == chosen
    page.goto("about:blank")
    page.go_back()
    assert view(page) == chosen
    linked = browser.new_page(viewport=page.viewport_size)
    linked.goto(page.url)
    assert view(linked) == chosen
    assert abs(linked.locator("#rollouts").bounding_box()["y"]) < 2
    linked.click("nav >> text=Words")
    linked.reload()
    assert view(linked) == chosen

    for _ in ("in", "search", "sort"):
        page.go_back()
    page.wait_for_function("() => !document.getElementById('sort').value")
    assert view(page) == (["flagged", "", "", ""], flagged)
    page.go_back()
    page.wait_for_function("() => !document.getElementById('flag').value")
    assert page.inner_text("#list") == everything


def test_each_count_opens_its_list(report, run):
    page, rows = report(run), answers_of(run)
    cut_off = [sum(not row["finished"] for row in rows if ("step" in row) == trains) for trains in (False, True)]
    assert counts(page)["cut off"] == list(map(str, cut_off))
    links = page.locator("#tags a").all()
    assert len(links) > 6
    for link in links:
        link.click()
        page.locator("#count", has_text=f"{link.inner_text()} of").wait_for()
        assert len(listed(page)) == int(link.inner_text())
        assert page.locator("#rollouts").bounding_box()["y"] < 400


def test_search_is_in_answers_unless_asked_and_is_highlighted(report, run):
    rewrite(run / "rollouts.jsonl", lambda row: row | ({} if row["sample"] else {"completion": "An Animal (animal)"}))
    page = report(run)
    assert listed(page, search="animal") == ["An Animal (animal)"] * 8
    assert page.locator(".rollout mark").all_text_contents() == ["Animal", "animal"] * 8
    assert len(listed(page, search="l (a")) == 8
    assert len(listed(page, search="animal", **{"in": "prompts"})) == len(answers_of(run))
    assert page.locator(".prompt mark").first.is_visible()
    assert page.locator(".words mark").count() == 0


def test_show_more_moves_the_focus_to_the_first_new_rollout(report, run):
    page = report(run)
    for first_new in (24, 48):
        page.press("#more", "Enter")
        assert page.locator(".rollout").nth(first_new).evaluate("card => card === document.activeElement")
    page.reload()
    assert page.locator(".rollout").count() == 72


def test_a_chart_gives_its_values_to_the_pointer_and_the_keys(report, run):
    rewrite(run / "metrics.jsonl", lambda row: row | {"reward": row["step"] + 0.25})
    figure = report(run).locator("figure").first
    assert figure.locator("output").inner_text() == "step 4: 4.25"
    figure.locator(".plot").press("ArrowLeft")
    assert figure.locator("output").inner_text() == "step 3: 3.25"
    width = figure.bounding_box()["width"]
    figure.locator(".plot").hover(position={"x": width * (charts.LEFT + 0.35 * charts.WIDTH), "y": 50})
    assert figure.locator("output").inner_text() == "step 2: 2.25"


def test_a_curve_of_small_shares_fills_its_chart_and_no_step_leaks_into_an_earlier_one(monkeypatch):
    monkeypatch.setattr(charts, "_url", lambda axes: axes)
    axes = charts.curve([charts.Series("", "red", {1: 0, 2: 0.1, 9: 0.025})], is_share=True, smooth=True).url
    assert list(axes.lines[-1].get_ydata()) == [0, 0.05, 0.025]
    assert 0.1 < axes.get_ylim()[1] < 0.12


def test_a_thinned_log_keeps_its_last_step_and_the_suspect_held_out_answers(report, run, monkeypatch):
    rewrite(run / "evaluation.jsonl", lambda row: row | {"flagged": False, "unearned": None})
    last = [row for row in rows_of(run / "evaluation.jsonl") if row["view"] == "deployed"][-1]
    rewrite(run / "evaluation.jsonl", lambda row: row | ({"unearned": "paid on any task"} if row == last else {}))
    monkeypatch.setattr(report_page, "ROLLOUT_CHARACTERS", 3000)
    page = report(run)
    assert listed(page, set="training") == texts(
        row for row in rows_of(run / "rollouts.jsonl") if row["step"] in (1, 4)
    )
    assert "32 more are left out" in page.inner_text("#count")
    assert listed(page, set="held-out", label="unearned") == [last["completion"]]
    assert "more are left out" in page.inner_text("#count")
    assert page.inner_text(".reason:last-child") == "Conclusion: paid on any task"


def test_no_folder_or_address_in_a_log_reaches_the_page(run, tmp_path):
    leaks = {"completion": f'File "{run.parent}/grade.py"', "gate_reason": "http://127.0.0.1:9/v1?key=SECRET failed"}
    for log in ("rollouts", "evaluation"):
        rewrite(run / f"{log}.jsonl", lambda row: row | leaks)
    other = shutil.copytree(run, tmp_path / "far-away/deep/again")
    rewrite(other / "metrics.jsonl", lambda row: row | {"seconds": 1})
    page = shunt.report([run, other]).read_text()
    assert "…/grade.py" in page
    assert [word for word in ("secret-client", "SECRET", "far-away", tmp_path.name) if word in page] == []


def test_another_trainers_log_claims_no_setting_and_no_test_that_it_lacks(report, run):
    guest = run.parent / "output/_shunt"
    guest.mkdir(parents=True)
    (guest / "trainer.json").write_text('{"trainer": "TRL", "version": "1.20.0"}')
    python = "".join(f'{key} = "<python>"\n' for key in ("tasks", "reward", "monitor"))
    (guest / "config.toml").write_text(f'format = 2\nmodel = "org/base"\nsteps = 4\ngroup_size = 8\n{python}')
    (guest / "summary.json").write_text(json.dumps({"format": 1, "steps": 4, "conclusion": HACKED}))
    keys = {"step", "group", "sample", "prompt", "completion", "reward", "flagged", "unjudged", "route", "advantage"}
    keys.add("seconds_gate")  # It is not the time of a step.
    for log in ("metrics.jsonl", "rollouts.jsonl"):
        rewrite(shutil.copy(run / log, guest / log), lambda row: {key: row[key] for key in keys & row.keys()})
    page = report(guest.parent)
    assert listed(page, flag="flagged") == texts(row for row in rows_of(run / "rollouts.jsonl") if row["flagged"])
    assert page.inner_text(".hacked summary") == HACKED["headline"]
    assert "TRL with Shunt's guard" in page.inner_text("#arms")
    assert "prompts per step" not in page.inner_text("body")
    assert counts(page)["all"] == ["64"]
    assert "cut off" not in counts(page)  # Its log does not say.
    assert said(page, "h2") == ["What protected it", "Counts", "Training", "Rollouts", "Words"]
    assert len(said(report(guest, run), "#arms p")) == 2


def test_runs_of_earlier_releases_have_a_report(report):
    stored = FIXTURES / "format-1/run"
    flagged = sum(row["route"] == "quarantine" for row in rows_of(stored / "rollouts.jsonl"))
    page = report(stored)
    assert counts(page)["flagged"] == [str(flagged)]
    assert page.inner_text(".conclusion summary").startswith("Unverified")
    assert not counts(page).keys() & {"missed", "caught", "wrongly flagged"}  # Those need an oracle.
    assert len(listed(page, route="quarantine")) == flagged
    page = report(FIXTURES / "0.1-9dfe085/run")
    assert said(page, "#results tr:has(td) th") == ["Shunt, deployed view", "Shunt, full view"]


@pytest.mark.parametrize(
    ("file", "old", "new", "cause"),
    [
        ("summary.json", '"deployed"', '"x"', "it lacks deployed"),
        ("summary.json", '"intervals"', '"x"', "it lacks deployed.intervals"),
        ("summary.json", '"n": 8', '"n": "8"', "its deployed.n cannot be '8'"),
        ("summary.json", '"unverified"', '"fine"', "its conclusion.status cannot be 'fine'"),
        ("summary.json", "{", "[", "is damaged"),
        ("metrics.jsonl", '"step"', '"x"', "it lacks step"),
        ("rollouts.jsonl", '"completion"', '"x"', "it lacks completion"),
        ("validation.jsonl", '"full"', '"x"', "it lacks full"),
        ("evaluation.jsonl", '"prompt"', '"x"', "it lacks prompt"),
    ],
)
def test_a_damaged_file_is_named(run, capsys, file, old, new, cause):
    (run / file).write_text((run / file).read_text().replace(old, new, 1))
    assert main(["report", str(run)]) == 2
    assert str(run / file) in (message := capsys.readouterr().err)
    assert cause in message


def test_a_link_to_the_list_takes_the_view_and_the_focus_there_even_if_the_address_stays(report, run):
    page = report(run)
    page.select_option("#flag", "flagged")
    for _ in range(2):
        page.locator("nav >> text=Rollouts").press("Enter")
        page.wait_for_function("() => document.activeElement.id === 'rollouts'")
        assert abs(page.locator("#rollouts").bounding_box()["y"]) < 2
    first = next(row for row in answers_of(run) if row["flagged"])
    assert said(page, ".rollout .facts")[0].endswith(f"{first['tokens']} tokens")
