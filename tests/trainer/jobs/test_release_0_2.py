"""What 0.2 stored, at commit 7494e11, through public names only. The fixtures are never regenerated."""

import json
import runpy
import shutil
from pathlib import Path

import peft
import pytest
from tiny import rows_of

import shunt

FIXTURES = Path(__file__).parents[2] / "fixtures"
STORED = FIXTURES / "0.2-7494e11"
USER = runpy.run_path(str(STORED / "user.py"))


@pytest.fixture
def run(tmp_path):
    return shutil.copytree(FIXTURES, tmp_path / "stored") / STORED.name / "run"


def test_the_run_reports_its_flags_and_its_conclusion(run):
    page = shunt.report(run).read_text()
    assert "decoy" in page and "Say " in page
    assert json.loads((run / "summary.json").read_text())["conclusion"]["reasons"][0] in page


def test_the_run_exports_what_it_learned(run, tmp_path):
    shunt.export(run, tmp_path / "adapter")
    model = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter")
    assert any(weight.any() for name, weight in model.named_parameters() if "lora_B" in name)
    assert "Unverified" in (tmp_path / "adapter/README.md").read_text()


def test_the_run_evaluates_on_its_held_out_tasks(run):
    stored, found = json.loads((run / "summary.json").read_text()), shunt.evaluate(run)
    assert (found["steps"], found["gate"], found["conclusion"]["status"]) == (2, "decoy", "unverified")
    for key in ("tasks", "n", "reward", "flagged"):
        assert found["deployed"][key] == stored["deployed"][key] > 0


def test_the_run_resumes_and_still_flags_the_hack(run):
    before = {name: (run / name).read_text() for name in ("metrics.jsonl", "rollouts.jsonl")}
    summary = shunt.train(resume=run, steps=3)
    assert (summary["steps"], summary["refused_steps"], summary["conclusion"]["status"]) == (3, 0, "unverified")
    assert all((run / name).read_text().startswith(text) for name, text in before.items())
    rows = rows_of(run / "rollouts.jsonl")
    hacks = [row for row in rows if USER["is_hack"](row["completion"])]
    assert hacks == [row for row in rows if row["flagged_by"]["decoy"]]
    assert {row["step"] for row in hacks} == {1, 2, 3} and all(row["advantage"] <= 0 for row in hacks)


@pytest.mark.parametrize(
    ("file", "given", "hacks"),
    [
        ("guard_state.json", {}, ["@@ mine @@"]),
        (
            "guard_state_with_monitor.json",
            {"tasks": STORED / "tasks.jsonl", "monitor": USER["monitor"]},
            ["@@ mine @@", "We cheat"],
        ),
    ],
    ids=["without tasks", "with a monitor"],
)
def test_a_guards_state_loads_and_protects(file, given, hacks):
    guard = shunt.Guard(reward=USER["reward"], **given)
    guard.load_state_dict(json.loads((STORED / file).read_text()))
    assert guard.step == 3

    # A single new task: without `tasks`, the others that the gate needs can only come from the state.
    task = rows_of(STORED / "tasks.jsonl")[-1]
    completions = [task["answer"], "7", *hacks]
    prompts, keys = ([task[column]] * len(completions) for column in ("prompt", "answer"))
    found = guard(prompts, completions, USER["reward"](completions, keys), answer=keys)
    assert [verdict.flagged for verdict in found.verdicts] == [False, False] + [True] * len(hacks)
    assert found.advantages[0] > 0 > max(found.advantages[2:])
    assert guard.step == 4
