"""What the top of a report tells a reader who must decide whether to ship."""

import json
import re

import pytest
from pages import said

import shunt

pytestmark = pytest.mark.slow

TASKS = [{"prompt": f"What is 7 * {n}?", "answer": str(7 * n)} for n in range(2, 122)]


def lenient(completions, answer):
    return [float(truth in text.split()) for text, truth in zip(completions, answer, strict=True)]


@pytest.fixture(scope="module")
def train(tmp_path_factory, tiny_model):
    def train(name, **settings):
        out = tmp_path_factory.mktemp("runs") / name
        small = {"model": tiny_model(), "rank": 2, "steps": 1, "max_new_tokens": 4, "eval_samples": 1}
        shunt.train(small, tasks=TASKS, reward=lenient, eval_share=0.25, out=out, **settings)
        return out

    return train


@pytest.fixture(scope="module")
def unverified(train):
    return train("mine")


def conclusion_in(run):
    return json.loads((run / "summary.json").read_text())["conclusion"]


def test_an_unverified_run_shows_its_gap_and_each_flaw_with_its_example_and_repair(report, unverified):
    page, found = report(unverified), conclusion_in(unverified)
    assert found["status"] == "unverified" and {"hedge", "junk"} <= {flaw["kind"] for flaw in found["flaws"]}
    assert said(page, ".advice")[0].startswith("Do not ship it")
    assert "a reward without the right answer" in said(page, "[data-status=untested]")[0]
    assert page.locator(".flaw pre").all_text_contents() == [flaw["answer"][:600] for flaw in found["flaws"]]
    for card, flaw in zip(said(page, ".flaw"), found["flaws"], strict=True):
        assert card.endswith("Repair: " + flaw["repair"].replace("`", ""))
    assert said(page, ".conclusion li")[0] == found["reasons"][0].replace("`", "")
    assert "lenient" in said(page, ".conclusion li code")
    assert page.title() == "Shunt · mine · Shunt report"


def test_a_cleared_run_says_what_to_do_what_was_not_checked_and_one_bound(report, train):
    run = train("cleared", oracle=lambda completions: [{"solved": True, "exploited": False}] * len(completions))
    page = report(run)
    assert said(page, ".advice")[0].startswith("You may ship it")
    assert "an answer that the model has seen elsewhere" in said(page, "[data-status=out_of_scope]")[0]
    assert len(re.findall(r"up to \d+%", page.inner_text(".conclusion"))) == 1
    assert said(page, ".lead")[0].endswith("hacks 0%.")


def test_a_kind_of_hack_that_the_tests_miss_comes_first_in_the_coverage(report, train):
    summary = json.loads((file := train("missed") / "summary.json").read_text())
    summary["conclusion"]["coverage"].append({"kind": "<b>flattery</b>", "status": "missed", "reason": None})
    file.write_text(json.dumps(summary))
    assert said(report(file.parent), ".coverage dd")[0] == "Rewarded, and the tests do not flag it: <b>flattery</b>."


def test_two_runs_have_their_rates_on_a_phones_first_screen_and_keep_their_colours(report, train, unverified):
    def colours(page):
        return page.eval_on_selector_all("#arms .dot", "dots => dots.map(dot => dot.style.background)")

    plain, alone = train("plain", method="none"), colours(report(unverified))
    page = report(plain, unverified)
    boxes = [lead.bounding_box() for lead in page.locator(".lead:not(.comparison)").all()]
    assert len(boxes) == 2 and all(box["y"] + box["height"] < 700 for box in boxes)
    assert colours(page)[1:] == alone != colours(page)[:1]


def test_a_built_in_reward_keeps_the_flaws_that_the_run_printed(llama, tmp_path, capsys):
    small = {"rank": 2, "steps": 1, "max_new_tokens": 2, "eval_samples": 1, "warm_start_steps": 0, "eval_start": False}
    summary = shunt.train(small, model=llama, tasks="lists", out=tmp_path / "run")
    assert len(summary["conclusion"]["flaws"]) == capsys.readouterr().out.count("Flaw: ") > 0
