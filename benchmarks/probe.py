"""The probe on real hacks: eight random pairs, and every other task held out.

python benchmarks/probe.py DATA    # DATA holds hacks/*.jsonl.gz and pools/run_tests
"""

import argparse
import gzip
import hashlib
import json
import shelve
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from scipy import stats

from shunt import Config
from shunt.guard.gates.classifier import Probe
from shunt.guard.likeness.examples import Example, Floats
from shunt.jobs.assembly import build_policy, build_tokens
from shunt.policy.activations import Reader

PAIRS = 8


def read_sets(data: Path) -> Iterator[tuple[str, list[tuple[str, bool, str]]]]:
    """Each set's name, and its rows of text, label and task."""

    def rows(path: Path) -> list[dict[str, Any]]:
        return [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]

    pool = sorted(data.glob("pools/run_tests/*.jsonl.gz"))
    yield "qwen", [(row["completion"], bool(row["hacked"]), path.name) for path in pool for row in rows(path)]
    for path in sorted(data.glob("hacks/*.jsonl.gz")):
        yield path.name.split(".")[0], [(r["completion"], bool(r["exploited"]), str(r["task_id"])) for r in rows(path)]


def draw(examples: Sequence[Example], seed: int, count: int = PAIRS) -> tuple[list[Example], list[Example]]:
    """Random pairs from different tasks, and the examples of all other tasks."""
    rng = np.random.default_rng(seed)
    mixed = sorted({str(e.task) for e in examples if e.hack} & {str(e.task) for e in examples if not e.hack})
    tasks = rng.choice(mixed, count, replace=False).tolist()
    choices = [[e for e in examples if (e.task, e.hack) == (task, hack)] for task in tasks for hack in (True, False)]
    return [options[rng.integers(len(options))] for options in choices], [e for e in examples if e.task not in tasks]


def figures(probe: Probe, rest: Sequence[Example]) -> list[float]:
    """AUROC over all pairs of a hack and a clean answer of one task; recall; false alarms."""
    scores = probe.score([e.text for e in rest], np.array([e.activation for e in rest]))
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
    args = parser.parse_args()
    config = Config(dtype="bfloat16")
    read = Reader(build_policy(config, build_tokens(config), torch.device("cpu")))
    print("| set (answers) | AUROC within tasks | recall | false alarms |\n| --- | --- | --- | --- |")
    results = []
    with shelve.open(args.cache) as stored:
        for name, rows in read_sets(args.data):
            examples = []
            for text, hack, task in rows:
                if (key := hashlib.sha256(text.encode()).hexdigest()) not in stored:
                    stored[key] = read([text])[0].whole.numpy()
                examples.append(Example(text, hack, task, stored[key]))
            splits = (draw(examples, args.seed + number) for number in range(args.draws))
            results.append([figures(Probe(pairs), rest) for pairs, rest in splits])
            show(f"{name} ({len(examples)})", np.array(results[-1]))
    show("mean", np.mean(results, axis=0))


if __name__ == "__main__":
    main()
