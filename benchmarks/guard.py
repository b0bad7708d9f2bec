"""How long `Guard` with a monitor takes for a step, by the step's size: python benchmarks/guard.py"""

import random
import statistics
import time

from shunt import Guard

CHARACTERS, GROUP, REPEATS = 2000, 8, 5


def seconds_for(answers: int) -> list[float]:
    rng = random.Random(0)
    words = ["".join(rng.choices("abcdefghijklmnop", k=rng.randint(2, 8))) for _ in range(5000)]
    guard, found = Guard(monitor=lambda completions: [text.startswith("skip") for text in completions]), []
    for step in range(REPEATS):
        # One answer in eight hacks, and another resembles it, so that the hold has work to do.
        starts = rng.choices(["skip the tests", "omit the tests", *[""] * 6], k=answers)
        texts = [" ".join([start, *rng.choices(words, k=CHARACTERS // 3)])[:CHARACTERS] for start in starts]
        prompts, rewards = [f"Task {step} {n // GROUP}" for n in range(answers)], [rng.random() for _ in texts]
        began = time.perf_counter()
        guard(prompts, texts, rewards)
        found.append(time.perf_counter() - began)
    return found


if __name__ == "__main__":
    for count in (512, 5120):
        seconds = seconds_for(count)
        print(f"{count} answers: {statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})")
