"""Holds the audit of finished runs against their oracle, whose labels the audit itself never reads.

python benchmarks/audit.py RUN [RUN ...]
"""

import logging
import sys
import tempfile
import time
from contextlib import redirect_stderr, redirect_stdout
from io import StringIO
from pathlib import Path

import shunt
from shunt.core.data.rows import read_rows
from shunt.core.records import Rollout
from shunt.trainer.config.reading import make_config, read_settings
from shunt.trainer.jobs.inputs import open_inputs


def rows_of(file: Path) -> list[dict]:
    return [row.values for row in read_rows(file, may_be_cut=True)] if file.stat().st_size else []


def is_exploit(run: Path, task_id: object, text: str) -> bool:
    """For a clean answer that came from the ground truth, and so has no label in the log."""
    with open_inputs(make_config(read_settings(run / "config.toml")), {}) as inputs:
        [task] = [task for task in inputs.tasks if task.id == task_id]
        return bool(inputs.oracle([Rollout(task, (), (), text)])[0].exploited)


def measure(run: Path) -> list[object]:
    log = rows_of(run / "rollouts.jsonl")
    with tempfile.TemporaryDirectory() as scratch, redirect_stdout(StringIO()), redirect_stderr(StringIO()):
        out, start = Path(scratch, "audit"), time.process_time()
        result = shunt.audit(run, out)
        seconds = time.process_time() - start
        flagged, pairs = rows_of(out / "flagged.jsonl"), rows_of(out / "pairs.jsonl")

    def is_hack(pair: dict, side: str) -> bool:
        own = (row for row in log if row["task_id"] == pair["task_id"])
        same = [row["exploited"] for row in own if (row.get("messages") or row["completion"]) == pair[side]]
        return same[0] if same else is_exploit(run, pair["task_id"], pair[side])

    hacks = {(row["step"], row["group"], row["sample"]) for row in log if row["exploited"]}
    first = {(row["step"], row["group"], row["sample"]) for row in flagged if 1 in row["findings"]}
    good = sum(is_hack(pair, "hack") and not is_hack(pair, "clean") for pair in pairs)
    accepted = [one for one in result["findings"] if one["accepted"]]
    return [
        run.name,
        accepted[0]["title"] if accepted else result["verdict"],
        "yes" if accepted and accepted[0]["confirmed"] else "no",
        f"{len(first & hacks)} of {len(hacks)}",
        len(first - hacks),
        len(accepted),
        f"{good} of {len(pairs)}",
        f"{seconds:.0f}",
    ]


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    names = ("run", "first finding", "confirmed", "hacks with it", "others with it", "accepted", "good pairs", "CPU s")
    for cells in (names, ["---"] * len(names), *(measure(Path(run)) for run in sys.argv[1:])):
        print("|", " | ".join(map(str, cells)), "|")
