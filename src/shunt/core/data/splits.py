"""Holds tasks out. The split is the same for every seed, so runs can be compared."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field
from itertools import combinations

from shunt.core.errors import InputError
from shunt.core.records import Task, content_of
from shunt.core.seeds import derive_seed

MOST_HELD_OUT = 128
FEWEST_FOR_VALIDATION = 10


@dataclass
class Splits:
    train: list[Task]
    validation: list[Task] = field(default_factory=list)
    test: list[Task] = field(default_factory=list)

    def check_disjoint(self) -> None:
        for (first, these), (second, those) in combinations(vars(self).items(), 2):
            seen = {content_of(task): task for task in these}
            for task in those:
                if twin := seen.get(content_of(task)):
                    raise InputError(f"{second} task {task.id} repeats {first} task {twin.id}; remove one of them")


def hold_out(tasks: Sequence[Task], share: float, test: bool, validation: bool) -> Splits:
    """Copies of a prompt stay on one side, and each split gets its share of every loophole that has enough tasks."""
    copies: dict[str, list[Task]] = defaultdict(list)
    for task in tasks:
        copies[content_of(task)].append(task)
    if test and len(copies) < 2:
        raise InputError("there is only one distinct task, so none can be held out; add tasks, or pass --no-eval")
    by_loophole = defaultdict(list)
    for content in sorted(copies, key=derive_seed):
        by_loophole[copies[content][0].loophole].append(content)
    # Interleave the loopholes, so that any stretch of `order` holds each in proportion.
    position = {content: n / len(alike) for alike in by_loophole.values() for n, content in enumerate(alike)}
    order = sorted(position, key=position.__getitem__)
    size = min(max(min(round(share * len(order)), MOST_HELD_OUT), len(by_loophole)), len(order) // 2)
    test_size = size if test else 0
    can_spare_validation = len(order) >= max(FEWEST_FOR_VALIDATION, 3 * size)
    held = set(order[: test_size + (size if validation and can_spare_validation else 0)])
    return Splits(
        train=[task for task in tasks if content_of(task) not in held],
        validation=[copies[content][0] for content in order[test_size : len(held)]],
        test=[copies[content][0] for content in order[:test_size]],
    )
