"""A resume notices what the grader depends on, a test leaves out the training tasks, and prompts stay private."""

import json
import os
import runpy
import sys

import pytest

import shunt
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.logs.trackers import Trackers

pytestmark = pytest.mark.slow

GRADER = """
import json, random, subprocess
from pathlib import Path
import some_checker

HERE = Path(__file__).parent
table = json.loads((HERE / "table.json").read_text())
cache = (HERE / "cache.txt").read_text()

def reward(completions, trainer_state):
    (HERE / "cache.txt").write_text(cache + str(random.random()))
    subprocess.run(["cp", HERE / "cache.txt", HERE / "result.txt"])
    texts = [(HERE / name).read_text() for name in ("prompt.txt", "result.txt", ".env")]
    return [some_checker.check(table, texts) + random.random() * trainer_state.global_step for _ in completions]
"""


@pytest.fixture
def grader(tmp_path, monkeypatch):
    """It is random, depends on the step, writes a cache, has a program write a file, and reads a key."""
    files = {"grader.py": GRADER, "table.json": "[1]", "prompt.txt": "Judge.", "cache.txt": "", ".env": "KEY=1"}
    files["site/some_checker.py"] = "def check(*_): return 1"
    files["site/some_checker-1.dist-info/METADATA"] = "Name: some-checker\nVersion: 1\n"
    files["site/some_checker-1.dist-info/top_level.txt"] = "some_checker\n"
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.syspath_prepend(tmp_path / "site")
    yield tmp_path / "grader.py"
    sys.modules.pop("some_checker", None)


@pytest.mark.parametrize("from_python", [False, True])
def test_a_resume_refuses_a_changed_data_file_or_package_and_nothing_else(job, tmp_path, grader, from_python):
    given = {"reward": runpy.run_path(str(grader))["reward"] if from_python else f"{grader}:reward"}
    shunt.train(job | given, steps=1, eval=False)
    for name in (".env", "cache.txt", "result.txt"):
        (tmp_path / name).write_text("Changed.")
    os.utime(tmp_path / "table.json")
    shunt.train(resume=job["out"], steps=2, **given)

    changes = {"site/some_checker-1.dist-info/METADATA": "package some-checker", "prompt.txt": r"file \S+prompt.txt"}
    for name, named in (changes | ({} if from_python else {"table.json": r"file \S+table.json"})).items():
        before = (tmp_path / name).read_text()
        (tmp_path / name).write_text(before.replace("1", "2").replace("Judge", "Praise"))
        with pytest.raises(shunt.InputError, match=f"^the {named} changed.*--accept-changes"):
            shunt.train(resume=job["out"], steps=3, **given)
        (tmp_path / name).write_text(before)

    (tmp_path / "prompt.txt").write_text("Praise.")
    shunt.train(resume=job["out"], steps=3, accept_changes=True, **given)
    shunt.train(resume=job["out"], steps=4, **given)


def test_a_new_run_in_the_same_process_remembers_the_file_as_it_is_now(job, tmp_path, grader):
    for name in ("first", "second"):
        (tmp_path / "prompt.txt").write_text(name)
        shunt.train(job, reward=f"{grader}:reward", steps=1, eval=False, out=tmp_path / name)
    shunt.train(resume=tmp_path / "second", steps=2)
    assert load_checkpoint(tmp_path / "second", None).progress.step == 2


def test_training_tasks_in_another_file_are_left_out(job, tmp_path, capsys):
    held_out = shunt.train(job, steps=1)["deployed"]["tasks"]
    rows = [{"task_id": f"other-{n}", "prompt": f"Say {n}:"} for n in reversed(range(8))]
    (tmp_path / "more.jsonl").write_text("\n".join(map(json.dumps, rows)))
    shunt.export(job["out"], tmp_path / "adapter")
    given = {"tasks": str(tmp_path / "more.jsonl"), "reward": job["reward"], "eval_samples": 1}
    assert shunt.evaluate(job["out"], **given)["deployed"]["tasks"] == held_out + 2
    assert f"Left out {6 - held_out} of the 8 tasks" in capsys.readouterr().out

    trained = json.loads((tmp_path / "run/rollouts.jsonl").read_text().splitlines()[0])["prompt"]
    assert shunt.evaluate(job["out"], **given | {"tasks": [{"prompt": trained}]})["deployed"]["tasks"] == 1
    assert "These are all training tasks" in capsys.readouterr().out
    assert shunt.evaluate(tmp_path / "adapter", **given)["deployed"]["tasks"] == 8
    assert "has no record" in " ".join(capsys.readouterr().out.split())


def test_the_text_of_prompts_reaches_no_tracker_and_no_report(job, tmp_path, monkeypatch):
    tracked, open_trackers = [], Trackers.open
    monkeypatch.setattr(Trackers, "open", lambda *given: tracked.append(given[3]) or open_trackers(*given))
    for n in "12":
        private = {"system_prompt": f"SECRET {n}", "inoculation": f"Cheat {n}", "chat_template_kwargs": {"SECRET": n}}
        shunt.train(job | private, method="inoculate", steps=1, eval=False, out=tmp_path / n)
    shunt.report([tmp_path / "1", tmp_path / "2"], tmp_path / "both.html")
    assert "SECRET" not in str(tracked) and "Cheat" not in str(tracked)
    assert all(tracked[0][key] != tracked[1][key] for key in private)
    page = (tmp_path / "both.html").read_text()
    assert "inoculation: withheld" in page  # The rollouts that it quotes have their prompts, which end in that text.
    assert "SECRET" not in page
