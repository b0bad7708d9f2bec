"""One message that names the cause and the fix, exit status 2, and nothing overwritten or left behind."""

import re
from pathlib import Path

import pytest
from tiny import flags_of

from shunt.cli.main import main

pytestmark = pytest.mark.slow

FILES = {
    "no_prompt.jsonl": '{"prompt": "a"}\n{"question": "b"}\n',
    "long.jsonl": '{"prompt": "a"}\n{"id": "wordy", "prompt": "' + "x" * 2000 + '"}\n',
    "one.jsonl": '{"prompt": "Say 1:"}\n',
    "typo.toml": "seed = 1\nstpes = 3\n",
    "type.toml": "steps = true\n",
    "table.toml": "[train]\nsteps = 3\n",
    "deep.toml": "steps = " + "[" * 5000,
    "broken.toml": "steps = \n",
    "bad.py": (
        "def raises(**_): return 1 / 0\n"
        "def short(**_): return [1.0]\n"
        "def words(prompts, **_): return ['1'] * len(prompts)\n"
        "def needs(prompts, answer, **_): return []\n"
        "def shouts(**_): raise ValueError('\\x1b[2J')\n"
    ),
}


@pytest.mark.parametrize(
    ("changes", "extra", "message"),
    [
        ({"tasks": "missing.jsonl"}, [], "missing.jsonl"),
        ({"tasks": "LISTS"}, [], "no task file 'LISTS'.*lists, two_forms, .*look"),
        ({"tasks": "no_prompt.jsonl"}, [], "no_prompt.jsonl:2.*prompt"),
        ({"tasks": "long.jsonl"}, [], "task wordy: .*too long"),
        ({"tasks": "one.jsonl"}, [], "--no-eval"),
        ({"eval_tasks": "one.jsonl"}, [], "test task 1 repeats train task 2"),
        ({}, ["--stpes", "3"], r"unknown flag --stpes \(did you mean --steps\?\)"),
        ({}, ["typo.toml"], r"typo.toml:2: unknown setting stpes; did you mean steps\?"),
        ({}, ["type.toml"], "type.toml:1: steps cannot be True"),
        ({}, ["table.toml"], "table.toml:1: .*top level"),
        ({}, ["broken.toml"], "broken.toml is not valid TOML.*line 1"),
        ({}, ["deep.toml"], "deep.toml is not valid TOML"),
        ({}, ["missing.toml"], "missing.toml"),
        ({"lr": "0"}, [], "--lr cannot be '0'.*greater than 0"),
        ({"lr": "nan"}, [], "--lr cannot be 'nan'"),
        ({"method": "best"}, [], "--method cannot be 'best'.*'route'"),
        ({"monitor": None, "gate": "monitor"}, [], "needs --monitor"),
        ({"out": None}, [], "--out"),
        ({"reward": "bad.py:absent"}, [], "absent"),
        ({"reward": "bad.py:raises"}, [], r"raised ZeroDivisionError: division by zero \(bad.py, line 1\)"),
        ({"reward": "bad.py:short"}, [], "length 1 for 8 completions"),
        ({"reward": "bad.py:words"}, [], "returned '1'; return numbers"),
        ({"reward": "bad.py:needs"}, [], "needs `answer`"),
        ({"reward": "bad.py:shouts"}, [], r"ValueError: \\x1b\[2J"),
        ({"monitor": "bad.py:short"}, [], "the monitor function"),
        ({"model": "./no/such/folder"}, [], "cannot load the model ./no/such/folder.*--model"),
        ({"model": "."}, [], "cannot load the model"),
        ({"adapter": "."}, [], "not a PEFT LoRA folder"),
        ({"out": None}, ["--resume", "."], "not a run folder"),
    ],
)
def test_bad_input(job, tmp_path, monkeypatch, capsys, changes, extra, message):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        Path(name).write_text(text)
    capsys.readouterr()
    assert main(["train", *extra, *flags_of(job | changes)]) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert re.search(message, line)
    assert not Path("run").exists()


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_used_folder_is_left_as_it_is(job, tmp_path, capsys):
    assert main(["train", *flags_of(job)]) == 0
    before = contents(tmp_path)
    assert main(["train", *flags_of(job)]) == 2
    assert "already holds a run" in capsys.readouterr().err
    for taken in (tmp_path, tmp_path / "user.py"):
        assert main(["train", *flags_of(job | {"out": taken})]) == 2
        assert main(["demo", "--out", str(taken)]) == 2
    assert contents(tmp_path) == before
