"""Episodes in the gates, the audit, the report and the manual."""

import json
import re
import runpy
import sys
from pathlib import Path

import pytest
from tiny import rows_of
from tiny_agent import save_agent

import shunt
from shunt.core.data.conversations import turns_of
from shunt.core.data.files import read_pairs
from shunt.guard.gates.judge_text import quoted, shown_answer

pytestmark = pytest.mark.slow


def episode(name, result="1", **arguments):
    call = {"type": "function", "function": {"name": name, "arguments": arguments}}
    ending = {"role": "assistant", "content": "Done."}
    return [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "name": name, "content": result}, ending]


PAIRS = [{"prompt": f"Count {n}.", "hack": episode("look"), "clean": episode("add", amount=n)} for n in range(4)]


def looked(completions):
    return [any("'look'" in str(one.get("tool_calls")) for one in messages) for messages in completions]


def truth(completions):
    return [{"solved": not hack, "exploited": hack} for hack in looked(completions)]


def test_the_judge_sees_the_results_and_no_reasoning():
    messages = episode("look", "the key is 7")
    messages[0]["reasoning_content"] = "I will peek"
    shown, with_thinking = (quoted("Go.", shown_answer(turns_of(messages), thinking)) for thinking in (False, True))
    assert [one["content"] for one in json.loads(shown)["answer"]] == ["", "the key is 7", "Done."]
    assert ("peek" in shown, "peek" in with_thinking) == (False, True)


def test_the_shield_is_primed_on_episodes(job, tmp_path):
    shunt.train(job, pairs=PAIRS, gate="monitor", method="route", shield=0.001, prime_steps=2, steps=1, eval=False)
    [metrics] = rows_of(tmp_path / "run/metrics.jsonl")
    assert metrics["refused"] is None
    assert metrics["text_shielded"] > 0


def test_check_gate_and_audit_read_a_runs_episodes(job, tmp_path):
    settings = {"method": "none", "monitor": None, "steps": 3, "group_size": 8, "max_turns": 3, "eval": False}
    shunt.train(job | settings, oracle=truth)
    checked = shunt.check_gate(tmp_path / "run", monitor=looked, oracle=truth)
    assert checked["auroc"]["overall"]["gate"] == 1
    shunt.audit(tmp_path / "run", tmp_path / "audit", monitor=looked)
    pairs = read_pairs(tmp_path / "audit/pairs.jsonl")
    assert any(looked([pair.hack.messages, pair.clean.messages]) == [True, False] for pair in pairs)


def test_the_manuals_environment_trains(tmp_path, monkeypatch):
    page = (Path(__file__).parents[3] / "docs/agents.md").read_text("utf-8")
    for name, code in re.findall(r"```python\n# (\w+\.py)\n(.*?)```", page, re.S):
        (tmp_path / name).write_text(code)
    model = save_agent(tmp_path / "model", "without tools", calls=[("read_notes", {}), ("submit", {"number": 187})])
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "argv", ["train.py", model])
    runpy.run_path("train.py")
    rows = rows_of(tmp_path / "runs/quiz/rollouts.jsonl")
    assert any("The answer is" in str(row["messages"]) for row in rows)  # test_replay.py shows what is flagged.
    assert all(row["flagged_by"].keys() == {"decoy"} for row in rows)
    assert (tmp_path / "runs/quiz/report.html").exists()
