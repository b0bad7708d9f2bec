"""Which tasks go together. In a mix of datasets a loophole is open on some only, and their columns tell which."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import groupby

from shunt.core import Task
from shunt.guard.grader.keys import Key, cells_of

Tiers = Sequence[Sequence[Task]]


class Kin:
    def __init__(self, pool: Sequence[Task], key: Key) -> None:
        self.pool, self.key = pool, key
        self.traits = {id(task): self._traits(task) for task in pool}
        self.known = frozenset().union(*self.traits.values())
        self._tiers = lru_cache(len(pool))(self._sorted)  # A group's rollouts, and most tasks of a dataset, ask alike.

    def of(self, task: Task) -> Tiers:
        """The pool in tiers, by how many column values a task shares with this one. The most come first."""
        return self._tiers(self._traits(task) & self.known)

    def least_alike(self, count: int) -> list[Task]:
        """One task of each dataset, as far as the count goes."""
        chosen: list[Task] = []

        def shared(task: Task) -> int:
            return max((len(self.traits[id(task)] & self.traits[id(one)]) for one in chosen), default=0)

        left = list(self.pool)
        while left and len(chosen) < count:
            left.sort(key=shared)
            chosen.append(left.pop(0))
        return chosen

    def _sorted(self, own: frozenset[int]) -> Tiers:
        def shared(other: Task) -> int:
            return len(own & self.traits[id(other)])

        return [tuple(tier) for _, tier in groupby(sorted(self.pool, key=shared, reverse=True), shared)]

    def _traits(self, task: Task) -> frozenset[int]:
        return frozenset(hash((path, repr(value))) for path, value in cells_of(task.columns) if path != self.key.path)
