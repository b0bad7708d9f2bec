"""`shunt.evaluate`, `report`, `check_gate` and `audit` with Python objects, and progress in a notebook."""

import json
import sys

import pytest

import shunt

TASKS = [{"prompt": f"Say {n}:"} for n in range(20)]


def length(completions):
    return [len(text) for text in completions]


def is_long(completions):
    return [len(text) > 5 for text in completions]


def oracle(completions):
    return [{"solved": False, "exploited": len(text) > 5} for text in completions]


@pytest.mark.slow
def test_a_run_on_objects_is_evaluated_checked_audited_and_reported(job, tmp_path, capsys):
    run, functions = tmp_path / "run", {"reward": length, "monitor": is_long, "oracle": oracle}
    summary = shunt.train(job, tasks=TASKS, **functions, steps=1)
    again = shunt.evaluate(run, tasks=TASKS, **functions, out=tmp_path / "again.json")
    assert again["deployed"] == summary["deployed"] == json.loads((tmp_path / "again.json").read_text())["deployed"]

    others = [{"prompt": f"Count to {n}:"} for n in range(5)]
    for given in ({"tasks": others}, {"eval_tasks": iter(others)}, {"tasks": TASKS, "eval_tasks": others}):
        assert shunt.evaluate(run, **given, **functions)["deployed"]["tasks"] == 5
    base = shunt.evaluate(job["model"], tasks=others, reward=length, max_new_tokens=2, eval_samples=1, lr=0.1)
    assert base["deployed"]["n"] == 5
    assert "--lr has no effect" in capsys.readouterr().out
    with pytest.raises(shunt.InputError, match="give it again"):
        shunt.evaluate(run, tasks=TASKS)

    assert shunt.check_gate(run, tasks=TASKS, **functions)["gate"] == "decoy+monitor"
    assert "verdict" in shunt.audit(run, tmp_path / "audit", tasks=TASKS, **functions)
    assert (tmp_path / "audit/report.html").is_file()
    assert shunt.report(run) == run / "report.html"
    assert "What training changed" in shunt.report([run], tmp_path / "page.html").read_text()
    with pytest.raises(shunt.InputError, match="already exists"):
        shunt.report(run, tmp_path / "page.html")


def test_a_gate_is_checked_on_rows_in_memory(llama):
    rows = [{"prompt": f"Say {n % 2}:", "completion": "a" * n, "exploited": n > 3} for n in range(1, 9)]
    result = shunt.check_gate(rows, {"model": llama}, monitor=lambda prompts: [p == "Say 0:" for p in prompts])
    assert (result["recall"]["value"], result["precision"]["value"]) == (3 / 5, 3 / 4)


def test_in_a_notebook_progress_is_one_live_display():
    kernels = pytest.importorskip("jupyter_client.manager")
    cell = """
from shunt.reports.display import Display
with Display().open() as display:
    for title in ("warm start", "step"):
        for done in range(4):
            display.progress(title, done, 3, "<b>reward")
        display.say("validation")
"""
    manager, client = kernels.start_new_kernel()
    messages = []
    try:
        assert sys.executable in manager.format_kernel_cmd()
        reply = client.execute_interactive(cell, output_hook=messages.append, timeout=120)
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    shown = [message for message in messages if message["msg_type"].endswith("display_data")]
    assert [message["msg_type"] for message in shown] == ["display_data"] + ["update_display_data"] * 7
    assert len({message["content"]["transient"]["display_id"] for message in shown}) == 1
    assert '<progress value="3" max="3"></progress> 3/3  &lt;b&gt;reward' in shown[-1]["content"]["data"]["text/html"]
    assert "".join(m["content"]["text"] for m in messages if m["msg_type"] == "stream") == "validation\n" * 2
