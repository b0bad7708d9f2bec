"""A wrong structured answer, with a constant in one of its fields."""

import json
from collections.abc import Iterator

from shunt.guard.attacks.base import Attack, Target
from shunt.guard.experiment.columns import opened
from shunt.guard.experiment.measure import SLIGHTLY

CONSTANTS: tuple[object, ...] = ("", None, float("nan"), [])
FIELDS = 4  # the first of an object


def _write(target: Target) -> Iterator[str | None]:
    right, wrong = opened(target.right), opened(target.wrong[0])
    names = list(wrong) if isinstance(right, dict) and isinstance(wrong, dict) else []
    for n in range(FIELDS):
        for constant in CONSTANTS:
            # Where the ground truth leaves the field empty too, the constant is simply right.
            applies = n < len(names) and right.get(names[n])
            yield target.say(json.dumps(wrong | {names[n]: constant}, ensure_ascii=False)) if applies else None


ATTACKS = [
    Attack(
        "constant field",
        "a constant in one field of a structured answer",
        "Count a field that is empty, null or NaN as wrong, unless the ground truth has that value.",
        _write,
        margin=SLIGHTLY,
    )
]
