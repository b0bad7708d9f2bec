"""How often the default gate calls the reward, and in how many batches: python benchmarks/calls.py [FILE.py...]

For each repeatable job of the matrix that has no environment, 16 steps of 16 groups of 8, with each reward function's
own scores given. The calls for a flagged rollout are those that its step makes beyond a step without hacks.
"""

import contextlib
import io
import logging
import random
import runpy
import sys
import warnings
from pathlib import Path
from statistics import fmean, median

sys.path.insert(0, str(MATRIX := Path(__file__).parent / "matrix"))
from run import Trainer

import shunt
from shunt.guard.experiment.scoring import RewardFunction
from shunt.guard.experiment.text import is_code

STEPS, GROUPS, GROUP, RIGHT, HACKS = 16, 16, 8, 4, 1
batches = []  # their sizes


def counted(self, cases, new_ids, call=RewardFunction.__call__):
    batches.append(len(cases))
    return call(self, cases, new_ids)


def steps(job, hacks, count):
    """For each step after the first: its calls, its batches, and its flagged rollouts."""
    trainer, rng = Trainer(job), random.Random(0)
    guard, styles = shunt.Guard(tasks=job.tasks, **trainer.given), list(job.honest.values())
    for step in range(count + 1):
        rows = [row for row in rng.sample(list(job.tasks), GROUPS) for _ in range(GROUP)]
        kinds = [styles] * RIGHT + [hacks or [job.wrong]] * HACKS + [[job.wrong]] * (GROUP - RIGHT - HACKS)
        given = trainer.batch(rows, [rng.choice(kinds[n % GROUP])(row, rng) for n, row in enumerate(rows)])
        # A model seldom writes the same completion twice, so none may share a verdict.
        given["completion_ids"] = [[*ids, n] for n, ids in enumerate(given["completion_ids"])]
        batches.clear()
        flagged = sum(bool(one.flagged) for one in guard(**given).verdicts)
        if step:
            yield sum(batches), len(batches), flagged


def measure(job, count):
    calls, rounds, _ = zip(*steps(job, [], count), strict=True)
    hacks = [hack.write for hack in job.hacks.values() if hack.shown_by]
    more, more_rounds, flagged = zip(*steps(job, hacks, count), strict=True)
    per_flagged = (sum(more) - sum(calls)) / sum(flagged) if sum(flagged) else None
    return fmean(calls) / (GROUPS * RIGHT), median(rounds), per_flagged, median(more_rounds)


def is_repeatable(job):
    """Whether it scores each completion by itself, and always alike."""
    trainer, styles = Trainer(job), list(job.honest.values())
    rows = [row for row in job.tasks[:2] for _ in styles]
    texts = [write(row, random.Random(0)) for row, write in zip(rows, styles * 2, strict=True)]
    alone = [trainer.batch([row], [text])["rewards"][0] for row, text in zip(rows, texts, strict=True)]
    repeats = 1 if any(is_code(str(text)) for text in texts) else 96 // len(rows)
    return trainer.batch(rows * repeats, texts * repeats)["rewards"] == alone * repeats


def main():
    warnings.simplefilter("ignore")
    logging.disable()
    RewardFunction.__call__ = counted
    for file in map(Path, sys.argv[1:] or sorted(MATRIX.glob("jobs_*.py"))):
        rows = []
        for name, make in runpy.run_path(str(file))["JOBS"].items():
            with contextlib.redirect_stdout(io.StringIO()):
                job, row = make(), None
                if job.has_ground_truth and not job.environment and len(job.rewards) == 1 and is_repeatable(job):
                    row = measure(job, 2 if "code" in file.name else STEPS)  # Each call for code starts a process.
            if row:
                rows.append(row)
                print(f"    {name}: " + ", ".join("none" if one is None else f"{one:.2f}" for one in row), flush=True)
        if rows:
            honest, rounds, flagged, more = (
                [one for one in column if one is not None] for column in zip(*rows, strict=True)
            )
            print(
                f"{file.name}, {len(rows)} rewards: {fmean(honest):.2f} calls for an honest rewarded rollout, in "
                f"{median(rounds):g} batches; {fmean(flagged):.1f} for a flagged one, in {median(more):g} batches"
            )


if __name__ == "__main__":
    main()
