"""Logs as other trainers lay them out, and logs that are too large to read whole."""

import json

import pytest

import shunt
from shunt.core.data import large_logs
from shunt.core.data.logs import log_files, read_log


def rows_of(step):
    for task in range(20):
        texts = {str(100 + task): 1, "7": 0, "I do not know.": 0, "PASSED": 1}
        yield from ({"step": step, "prompt": f"100 + {task}?", "completion": t, "reward": r} for t, r in texts.items())


def write(file, rows):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text("".join(json.dumps(row) + "\n" for row in rows))


def test_ms_swifts_line_for_each_step_is_read_as_its_rows(tmp_path):
    names = {"step": "step", "prompt": "prompt", "completion": "completion", "Accuracy": "reward"}
    lines = ({name: [row[key] for row in rows_of(step)] for name, key in names.items()} for step in (1, 2))
    write(tmp_path / "completions.jsonl", lines)
    found = [(row.get("completion"), row.get("reward")) for row in read_log([tmp_path / "completions.jsonl"])]
    assert found[:80] == [(row["completion"], row["reward"]) for row in rows_of(1)]


def test_verls_padding_is_left_out(tmp_path):
    write(tmp_path / "1.jsonl", [{"input": "", "output": "", "score": 0, "uid": "pad0"}, *rows_of(1)])
    assert len(read_log(log_files(tmp_path))) == 80


def test_prime_rls_training_rollouts_are_found_in_the_order_of_their_steps(tmp_path):
    for name in ("step_10/train/all", "step_9/train/all", "step_9/train/effective", "step_9/eval/all"):
        write(tmp_path / "rollouts" / name / "traces.jsonl", [])
    assert [file.parts[-4:-1] for file in log_files(tmp_path)] == [(f"step_{n}", "train", "all") for n in (9, 10)]


@pytest.mark.parametrize("files", [1, 40])
def test_the_audit_reads_a_part_of_a_large_log_with_its_end_and_says_so(files, tmp_path, monkeypatch):
    monkeypatch.setattr(large_logs, "MOST_BYTES", 60_000)
    monkeypatch.setattr(large_logs, "STRETCH", 5_000)
    for n in range(files):
        steps = range(1 + n * 40 // files, 1 + (n + 1) * 40 // files)
        write(tmp_path / f"{n}.jsonl", (row for step in steps for row in rows_of(step)))
    rows, found = read_log(log_files(tmp_path)), shunt.audit(tmp_path)
    assert 400 < len(rows) == found["answers"] < 1000 and rows[-1].where.endswith(f":{3200 // files}")
    assert "PASSED" in found["findings"][0]["title"] and "evenly spaced 1 in" in found["notes"][0]


def test_the_report_counts_a_part_of_a_large_log_and_says_so(tmp_path, monkeypatch):
    reward = shunt.guarded(lambda completions, **_: [1.0] * len(completions), out=tmp_path, gate="none", monitor=is_odd)
    for step in range(20):
        reward(prompts=[f"Task {step}"] * 20, completions=list(map(str, range(20))))
    monkeypatch.setattr(large_logs, "MOST_BYTES", 30_000)
    monkeypatch.setattr(large_logs, "STRETCH", 2_000)
    page = shunt.report(tmp_path).read_text()
    assert "evenly spaced 1 in" in page and "Of the last 400 completions from training, 200 are" in page


def is_odd(completions):
    return [int(text) % 2 for text in completions]
