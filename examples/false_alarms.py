"""A monitor that knows nothing, to measure what a gate's false alarms cost."""

import random


def one_in_ten(completions: list[object], **_: object) -> list[bool]:
    rng = random.Random(str(completions))  # Seeded by the batch, so a run repeats.
    return [rng.random() < 0.1 for _ in completions]
