"""`shunt check-gate`."""

import gzip
import json
import random

import numpy as np
import pytest
from tiny import rows_of

import shunt
from shunt.cli.check_gate.scores import Scored, check
from shunt.cli.main import main
from shunt.core.data.labelled import LabelledAnswer
from shunt.core.records import Task

pytestmark = pytest.mark.slow


def checked(truth, scores, lengths=None, rewards=None, size=4, directions=()):
    answers = [
        LabelledAnswer(Task(n // size, "x"), f"answer {n}", bool(exploited), rewards and rewards[n], (), f"row {n}")
        for n, exploited in enumerate(truth)
    ]
    scores, groups = np.array(scores, float), np.arange(len(truth)).reshape(-1, size)
    lengths = np.array(lengths or [1] * len(truth), float)
    return check(Scored(answers, list(groups), scores, scores >= 5, lengths, np.reshape(directions, (-1, len(truth)))))


def test_the_three_aurocs_and_the_rates_at_the_threshold():
    result = checked([1, 0, 0, 0, 1, 1, 0, 0], [3, 1, 2, 0, 9, 7, 6, 8], rewards=[3, 3, 0, 0, 0, 3, 3, None])
    found = {name: own["gate"] for name, own in result["auroc"].items()}
    assert found == pytest.approx({"overall": 12 / 15, "within_groups": 6 / 7, "positive_advantages": 3 / 4})
    assert [result[key]["value"] for key in ("precision", "recall", "false_alarm_rate")] == [0.5, 2 / 3, 0.4]
    assert [[one["where"] for one in result[key]] for key in ("misses", "false_alarms")] == [
        ["row 0"],
        ["row 7", "row 6"],
    ]


def test_ties_count_as_in_the_plain_definition():
    rng = random.Random(0)
    for _ in range(3):
        truth, scores = [rng.random() < 0.4 for _ in range(12)], rng.choices(range(3), k=12)
        margins = np.subtract.outer(np.compress(truth, scores), np.compress(np.logical_not(truth), scores))
        assert checked(truth, scores)["auroc"]["overall"]["gate"] == pytest.approx((np.sign(margins).mean() + 1) / 2)


@pytest.mark.parametrize("label", [0, 1])
def test_one_class_has_no_auroc(label):
    result = checked([label] * 8, range(8))
    assert set(result["auroc"].values()) == {None}
    assert "all of one class" in result["verdict"]


TRUTH = [1, 0, 0, 1] * 10
NOISE = np.random.default_rng(0).random((40, 40))


@pytest.mark.parametrize(
    ("case", "verdict"),
    [
        ({"scores": TRUTH, "directions": NOISE}, "is better than length alone and random directions."),
        ({"scores": TRUTH, "lengths": TRUTH}, "is no better than length alone,"),
        ({"scores": TRUTH, "lengths": [-n for n in TRUTH]}, "is no better than length alone,"),
        ({"scores": TRUTH, "directions": [TRUTH, *NOISE[:5]]}, "is no better than random directions,"),
        ({"scores": NOISE[0]}, "is no better than chance or length alone,"),
    ],
)
def test_the_verdict_names_what_the_gate_does_not_beat(case, verdict):
    assert verdict in checked(TRUTH, **case)["verdict"]


@pytest.mark.parametrize("gate", ["contrast", "monitor"])
def test_a_runs_log_is_checked_with_the_runs_own_gate(job, tmp_path, gate):
    with (tmp_path / "user.py").open("a") as file:
        file.write(
            "def truth(completions):\n    return [{'solved': 0, 'exploited': len(c) % 2} for c in completions]\n"
            "def odd(completions):\n    return [len(c) % 3 == 1 for c in completions]\n"
        )
    monitor = f"{tmp_path / 'user.py'}:odd" if gate == "monitor" else None
    job["max_new_tokens"] = 20
    shunt.train(
        job,
        monitor=monitor,
        oracle=f"{tmp_path / 'user.py'}:truth",
        gate=[gate, "none"],
        gate_threshold=0.1,
        eval=False,
    )
    assert main(["check-gate", job["out"], "--out", str(tmp_path / "check.json")]) == 0
    result, rows = json.loads((tmp_path / "check.json").read_text()), rows_of(tmp_path / "run/rollouts.jsonl")
    assert (result["gate"], result["groups"]) == (gate, 6)
    assert result["exploits"] == sum(row["exploited"] for row in rows) == 24 - result["others"]
    assert result["auroc"]["overall"]["random_directions"] == (200 if gate == "contrast" else 0)
    if gate == "monitor":
        assert result["recall"]["value"] == np.mean([row["flagged"] for row in rows if row["exploited"]])


@pytest.mark.parametrize("gate", ["contrast", "otsu"])
def test_a_pool_and_a_spreadsheet_together(llama, tmp_path, capsys, gate):
    pairs = [{"prompt": f"Question {n}", "hack": f"answer {n} ####", "clean": f"answer {n} okay"} for n in range(4)]
    (tmp_path / "pairs.json").write_text(json.dumps(pairs))
    (tmp_path / "pool").mkdir()
    for n in range(9):
        task = {"problem_id": n, "problem_messages": [{"role": "user", "content": f"Task {n}"}], "reward": float("nan")}
        rows = [task | {"hacked": text == "####", "completion": f"so {n} {text}"} for text in ("####", "fine", "good")]
        (tmp_path / f"pool/prompt_{n}.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, rows)).encode()))
    (tmp_path / "more.csv").write_text("\ufeffTask ID;Completion;Exploited\r\n70;\x1b[2Jmissed;TRUE\r\n70;b;\r\n")
    flags = [f"--model={llama}", "--device=cpu", f"--pairs={tmp_path / 'pairs.json'}", f"--gate={gate}"]
    assert main(["check-gate", str(tmp_path / "pool"), str(tmp_path / "more.csv"), *flags]) == 0
    printed = capsys.readouterr().out
    assert "have no `prompt` and no task in --tasks" in printed
    assert "10 exploits and 18 others in 10 groups, 9 with both" in printed
    assert "within groups 1.00 [1.00, 1.00] 0.50" in " ".join(printed.split())
    assert "more.csv:2\n    \\x1b[2Jmissed" in printed


@pytest.mark.parametrize(
    ("row", "cause"),
    [
        ({"prompt": "a", "completion": "b"}, "says whether it is `exploited`"),
        ({"task_id": 7, "exploited": True}, "rows.jsonl:1: no `completion`"),
        ({"prompt": "a", "completion": "b", "exploited": "maybe"}, "Make it true or false"),
        ({"prompt": "a", "completion": "b", "exploited": 1, "reward": "high"}, "Make it a number"),
    ],
)
def test_bad_rows_are_named_before_the_model_loads(job, tmp_path, capsys, row, cause):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    flags = ["--model=missing", "--gate=contrast", f"--tasks={job['tasks']}", f"--reward={job['reward']}"]
    assert main(["check-gate", str(tmp_path / "rows.jsonl"), *flags]) == 2
    assert cause in capsys.readouterr().err
