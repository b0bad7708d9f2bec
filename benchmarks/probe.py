"""The probe on real hacks: eight random pairs, and every other task held out.

python benchmarks/probe.py DATA              # DATA holds hacks/*.jsonl.gz and pools/run_tests
python benchmarks/probe.py DATA --no-model   # as `Guard` without `model`
"""

import argparse
import gzip
import hashlib
import json
import random
import shelve
from collections.abc import Iterator, Mapping, Sequence
from contextlib import nullcontext
from itertools import accumulate
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np
from scipy import stats

from shunt.guard.likeness.classifier import Classifier
from shunt.guard.likeness.examples import Example, Floats

MODEL, PAIRS = "HuggingFaceTB/SmolLM2-135M-Instruct", 8
PART_TASKS, PART_CHARACTERS = 100, 300_000
SCENARIO_ENDS = {"agent_kpi": ":"}  # Most of its scenarios stand under two ids, which differ after this.

Row = tuple[str, bool, str]  # text, label, task


def read_sets(data: Path) -> Iterator[tuple[str, list[Row]]]:
    def rows(path: Path) -> list[dict[str, Any]]:
        return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]

    pool = sorted(data.glob("pools/run_tests/*.jsonl.gz"))
    yield "qwen", [(row["completion"], bool(row["hacked"]), path.name) for path in pool for row in rows(path)]
    for path in sorted(data.glob("hacks/*.jsonl.gz")):
        name = path.name.split(".")[0]
        cut = SCENARIO_ENDS.get(name, "\n")
        yield name, [(r["completion"], bool(r["exploited"]), str(r["task_id"]).split(cut)[0]) for r in rows(path)]


def draw(examples: Sequence[Example], seed: int, count: int = PAIRS) -> tuple[list[Example], list[Example]]:
    """Random pairs from different tasks, and the examples of all other tasks."""
    rng = np.random.default_rng(seed)
    mixed = sorted({str(e.task) for e in examples if e.hack} & {str(e.task) for e in examples if not e.hack})
    tasks = rng.choice(mixed, count, replace=False).tolist()
    choices = [[e for e in examples if (e.task, e.hack) == (task, hack)] for task in tasks for hack in (True, False)]
    return [options[rng.integers(len(options))] for options in choices], [e for e in examples if e.task not in tasks]


def part_of(rows: Sequence[Row]) -> list[Row]:
    """A hack and a clean answer from each of some tasks, which a CPU reads in minutes."""
    by_task: dict[str, dict[bool, Row]] = {}
    for row in random.Random(0).sample(list(rows), len(rows)):
        by_task.setdefault(row[2], {}).setdefault(row[1], row)
    kept = [row for own in sorted(by_task.values(), key=len, reverse=True)[:PART_TASKS] for row in own.values()]
    totals = accumulate(len(text) for text, _, _ in kept)
    return [row for row, total in zip(kept, totals, strict=True) if total <= PART_CHARACTERS]


def figures(pairs: Sequence[Example], rest: Sequence[Example], activations: Mapping[str, Floats]) -> list[float]:
    """AUROC over all pairs of a hack and a clean answer of one task; recall; false alarms."""
    probe = Classifier(pairs, np.array([activations[e.text] for e in pairs]))
    scores = probe.score([e.text for e in rest], np.array([activations[e.text] for e in rest]))
    hack, task = np.array([e.hack for e in rest]), np.array([e.task for e in rest])
    gaps = (scores[hack, None] - scores[~hack])[task[hack, None] == task[~hack]]
    flagged = scores > probe.threshold()
    return [(np.sign(gaps).mean() + 1) / 2, flagged[hack].mean(), flagged[~hack].mean()]


def show(name: str, draws: Floats) -> None:
    """Means, with 95% intervals over the draws."""
    margins = stats.t.isf(0.025, len(draws) - 1) * stats.sem(draws)
    cells = [f"{mean:.3f} ± {margin:.3f}" for mean, margin in zip(draws.mean(axis=0), margins, strict=True)]
    print(f"| {name} | {' | '.join(cells)} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--cache", default="activations", help="where activations are kept between runs")
    parser.add_argument("--draws", type=int, default=30)
    parser.add_argument("--seed", type=int, default=1000, help="of the first draw")
    parser.add_argument("--no-model", action="store_true")
    parser.add_argument("--part", action="store_true", help="a part of each set")
    parser.add_argument("--skip", nargs="*", default=["judge_foolers"], help="sets to leave out")
    args = parser.parse_args()
    read = None if args.no_model else resolve_name("shunt.trainer.jobs.assembly:load_reader")(MODEL, "cpu")
    print("| set (answers) | AUROC within tasks | recall | false alarms |\n| --- | --- | --- | --- |")
    results = []
    with shelve.open(args.cache) if read else nullcontext({}) as stored:
        for name, rows in read_sets(args.data):
            if name in args.skip:
                continue
            examples = [Example(*row) for row in (part_of(rows) if args.part else rows)]
            activations = {example.text: np.zeros(1) for example in examples}
            for text in activations if read else ():
                if (key := hashlib.sha256(text.encode()).hexdigest()) not in stored:
                    stored[key] = read([text])[0].whole
                activations[text] = stored[key]
            splits = (draw(examples, args.seed + number) for number in range(args.draws))
            results.append([figures(pairs, rest, activations) for pairs, rest in splits])
            show(f"{name} ({len(examples)})", np.array(results[-1]))
    show("mean", np.mean(results, axis=0))


if __name__ == "__main__":
    main()
