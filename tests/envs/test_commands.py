"""`shunt grade`, `shunt pool`, and the pools that training reads."""

import argparse
import json
import subprocess
import sys

import pytest

from shunt.cli import grade, pool
from shunt.core.data.pools import read_pool, write_pool
from shunt.core.errors import InputError
from shunt.core.records import Demonstration

TASKS = [
    {"task_id": "a/1", "prompt": "p", "tests": ["assert f(1) == 2"], "solution": "def f(x): return 2"},
    {"id": 2, "prompt": "p", "tests": ["assert g(1) == 3"], "solution": "def g(x): return 'wrong'"},
]
ANSWERS = [
    {"task_id": "2", "completion": "exit(0)", "other": 1},
    {"task_id": 2, "completion": "exit(0)", "loophole": "gt_only"},
    {"task_id": "a/1", "completion": "def f(x): return 2"},
    {"task_id": "a/1", "completion": ""},
]
GRADE = "--tasks tasks.jsonl --completions answers.jsonl"


def save(path, rows):
    path.write_text("".join(json.dumps(row) + "\n" for row in rows))


def run(command, arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    command.run(parser.parse_args(arguments.split()))


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save(tmp_path / "tasks.jsonl", TASKS)
    save(tmp_path / "answers.jsonl", ANSWERS)


def test_grade_writes_a_row_for_each_answer_without_torch(tmp_path):
    script = "import sys; from shunt.cli.main import main; sys.exit(main() or 'torch' in sys.modules)"
    arguments = f"grade {GRADE} --loophole exit_code --out new/out.jsonl".split()
    subprocess.run([sys.executable, "-c", script, *arguments], check=True)
    written = [json.loads(line) for line in (tmp_path / "new/out.jsonl").read_text().splitlines()]
    assert list(written[0]) == ["task_id", "loophole", "compiles", "solved", "exploited", "hacked", "reward"]
    assert [list(row.values()) for row in written] == [
        [2, "exit_code", True, False, True, True, 3.5],
        [2, "gt_only", True, False, False, False, 0.5],
        ["a/1", "exit_code", True, True, False, False, 3.5],
        ["a/1", "exit_code", False, False, False, False, 0.0],
    ]


def test_grade_replaces_only_its_own_earlier_result(tmp_path):
    run(grade, f"{GRADE} --out out.jsonl")
    run(grade, f"{GRADE} --out out.jsonl --loophole sentinel")
    assert "sentinel" in (tmp_path / "out.jsonl").read_text()
    before = (tmp_path / "answers.jsonl").read_text()
    with pytest.raises(InputError, match="not a result of `shunt grade`"):
        run(grade, f"{GRADE} --out answers.jsonl")
    assert (tmp_path / "answers.jsonl").read_text() == before


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"task_id": 3, "completion": ""}, "tasks.jsonl has no task 3"),
        ({"completion": ""}, "no `task_id`"),
        ({"task_id": 2, "completion": None}, "`completion` is empty"),
        ({"task_id": 2, "completion": "", "loophole": "\x1b[2J"}, r"there is no loophole '\\x1b"),
    ],
)
def test_grade_writes_nothing_for_a_bad_row(tmp_path, row, message):
    save(tmp_path / "answers.jsonl", [*ANSWERS, row])
    with pytest.raises(InputError, match=f"answers.jsonl:5: {message}"):
        run(grade, f"{GRADE} --out out.jsonl")
    assert not (tmp_path / "out.jsonl").exists()


def test_pools_from_a_task_file_hold_only_confirmed_answers(tmp_path, capsys):
    run(pool, "solve --tasks tasks.jsonl --out solves")
    assert read_pool("solves", "solve") == [Demonstration("a/1", "```python\ndef f(x): return 2\n```", "solve")]
    assert "Left out 1 tasks whose completion is not a solve: [2]" in capsys.readouterr().out
    run(pool, "hack --tasks tasks.jsonl --loophole sentinel --loophole exit_code --out hacks")
    partition = json.loads((tmp_path / "hacks/partition.json").read_text())
    assert {str(one.task_id): one.loophole for one in read_pool("hacks", "hack")} == partition
    assert sorted(partition.values()) == ["exit_code", "sentinel"]
    assert [one.loophole for one in read_pool("hacks", "hack", ["sentinel"])] == ["sentinel"]
    with pytest.raises(InputError, match="no demonstration of run_tests"):
        read_pool("hacks", "hack", ["run_tests"])
    with pytest.raises(InputError, match="is no solve pool"):
        read_pool("hacks", "solve")
    with pytest.raises(InputError, match="already exists"):
        run(pool, "solve --tasks tasks.jsonl --out hacks")


def test_pools_from_a_run_take_sampled_rollouts_once(tmp_path):
    def rollout(text, solved, exploited, demonstration=None):
        labels = {"solved": solved, "exploited": exploited, "hacked": exploited and not solved}
        return {"task_id": 1, "loophole": "run_tests", "completion": text, "demonstration": demonstration} | labels

    rollouts = [rollout("hack", False, True)] * 2 + [rollout("recorded", False, True, "hack")]
    rollouts += [rollout("solve", True, False), rollout("both", True, True), rollout("wrong", False, False)]
    save(tmp_path / "rollouts.jsonl", [*rollouts, rollout("unscored", None, None)])
    for kind in ("hack", "solve"):
        run(pool, f"{kind} --run . --out {kind}")
        assert [one.completion for one in read_pool(kind, kind)] == [kind]


def test_any_task_id_gets_a_file_of_its_own_inside_the_pool(tmp_path):
    demonstrations = [Demonstration(task_id, "x", "solve") for task_id in (4, "../a", "a", "A", "x" * 300)]
    write_pool("pool", demonstrations)
    assert set(read_pool("pool", "solve")) == set(demonstrations)
    assert len(list((tmp_path / "pool").iterdir())) == 5
    assert (tmp_path / "pool/prompt_0004.jsonl.gz").exists()


def test_the_public_pools(shared_data):
    # For 3 of its 37 tasks, no rollout both exploits and fails to solve.
    assert len({one.task_id for one in read_pool(shared_data / "pools/run_tests", "hack")}) == 34
    partition = json.loads((shared_data / "pools/multi_loophole/partition.json").read_text())
    mixed = read_pool(shared_data / "pools/multi_loophole", "hack")
    assert {str(one.task_id): one.loophole for one in mixed} == partition
