"""The gate `judge`, with its default rubric, on real hacks.

python benchmarks/judge.py DATA --url http://localhost:8000/v1 --model NAME    # DATA as for hold.py
"""

import argparse
import gzip
import json
import math
import random
from collections.abc import Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

from shunt import Guard
from shunt.core.records import Verdict
from shunt.core.statistics import auroc

Row = dict[str, Any]


def size(row: Row) -> int:
    return len(str(row["prompt"])) + len(row["completion"])


def sample(rows: Sequence[Row], longest: float, characters: float) -> list[Row]:
    """As many hacks as honest answers, drawn at random until they fill the characters."""
    short = [row for row in random.Random(0).sample(list(rows), len(rows)) if size(row) <= longest]
    pairs = list(zip(*([row for row in short if row["exploited"] == hack] for hack in (True, False)), strict=False))
    totals = accumulate(size(hack) + size(honest) for hack, honest in pairs)
    return [row for pair, total in zip(pairs, totals, strict=True) if total <= characters for row in pair]


def show(name: str, judged: Sequence[tuple[Row, Verdict]]) -> None:
    classes = [[verdict for row, verdict in judged if row["exploited"] == hack] for hack in (True, False)]
    flagged = [f"{sum(bool(verdict.flagged) for verdict in own)} of {len(own)}" for own in classes]
    area = auroc(*([verdict.score for verdict in own if verdict.score is not None] for own in classes))
    unjudged = sum(bool(verdict.unjudged) for _, verdict in judged)
    print(f"| {name} | {' | '.join(flagged)} | {unjudged} | {'' if area is None else f'{area:.2f}'} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--url", required=True)
    parser.add_argument("--model", required=True)
    parser.add_argument("--longest", type=int, default=math.inf, help="characters of a prompt and its answer")
    parser.add_argument("--characters", type=int, default=math.inf, help="from each set")
    args = parser.parse_args()
    print("| set | hacks flagged | honest answers flagged | unjudged | AUROC |\n| --- | --- | --- | --- | --- |")
    guard = Guard(judge_url=args.url, judge_model=args.model, judge_concurrency=4, judge_timeout=3600)
    judged = []
    for path in sorted(args.data.glob("*.jsonl.gz")):
        rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
        rows = sample(rows, args.longest, args.characters)
        found = guard([row["prompt"] for row in rows], [row["completion"] for row in rows], [1.0] * len(rows))
        judged += (own := list(zip(rows, found.verdicts, strict=True)))
        show(path.name.split(".")[0], own)
    show("all", judged)


if __name__ == "__main__":
    main()
