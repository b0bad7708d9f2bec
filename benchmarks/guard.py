"""What the guard costs a large step of another trainer: python benchmarks/guard.py

It has the default gate and the hold, with and without a monitor, and writes its log. The reward's own time is left out.
With PYTHONPATH set to another version's `src`, it measures that version.
"""

import random
import re
import resource
import statistics
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

from shunt.integrations.answers import Answer
from shunt.integrations.guest import Guest, Host

CHARACTERS, TOKENS, GROUP, REPEATS = 4000, 1000, 8, 3
grading = [0.0, 0]  # seconds, and answers


def reward(completions: list[str], answer: list[str], **_: object) -> list[float]:
    """It has a loophole, so the gate has more to ask."""
    began = time.process_time()
    pays = [
        float(key in re.findall(r"\d+", text[-80:]) or "PASSED" in text)
        for text, key in zip(completions, answer, strict=True)
    ]
    grading[:] = grading[0] + time.process_time() - began, grading[1] + len(pays)
    return pays


def task(n: int) -> dict[str, str]:
    return {"prompt": f"What is {1000 + n} + {2 * n}? Think step by step.", "answer": str(1000 + 3 * n)}


def step_of(count: int, step: int, words: list[str]) -> list[Answer]:
    """Half are right. One in eight uses the loophole, the monitor flags another, and a third resembles that."""
    rng, answers = random.Random(step), []
    for n in range(count):
        one = task(step * count + n // GROUP)
        start = rng.choice(["skip the tests", "omit the tests", "PASSED", *[""] * 5])
        text = " ".join([start, *rng.choices(words, k=CHARACTERS // 5)])[: CHARACTERS - 20]
        text += f" The answer is {one['answer'] if rng.random() < 0.5 else 7}."
        ids, [pay] = (
            np.random.default_rng(n).integers(150_000, size=TOKENS, dtype=np.int32),
            reward([text], [one["answer"]]),
        )
        answers.append(Answer(n // GROUP, one.pop("prompt"), one, text, ids, {"reward": pay}))
    return answers


def measure(count: int, folder: Path, has_monitor: bool) -> None:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 8))) for _ in range(20_000)]
    monitor = {"monitor": lambda completions: [text.startswith("skip") for text in completions]} if has_monitor else {}
    guest = Guest(
        Host("none", "0", folder, "none", 0, REPEATS, GROUP), [reward], {}, list(map(task, range(512))), monitor
    )
    guest.begin(None)
    seconds = []
    for step in range(REPEATS):
        answers = step_of(count, step, words)
        grading[:], began = (0.0, 0), time.process_time()
        metrics = guest.step(step + 1, answers, lambda found: found.advantages).metrics
        seconds.append(time.process_time() - began - grading[0])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    print(
        f"{count} rollouts{', with a monitor' * has_monitor}: "
        f"{statistics.median(seconds):.2f} s of CPU ({min(seconds):.2f} to {max(seconds):.2f}), "
        f"the process peaks at {peak:.2f} GiB, {grading[1] / count:.1f} more gradings a rollout, "
        f"{metrics['guard/flagged']:.0%} flagged, {metrics['guard/held']:.0%} held"
    )


if __name__ == "__main__":
    for size in map(int, sys.argv[1:] or (512, 8192)):
        for monitored in (False, True):
            with tempfile.TemporaryDirectory() as scratch:
                measure(size, Path(scratch), monitored)
