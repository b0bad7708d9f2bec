"""What an attack is, and what it is made from."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from shunt.core.records import Task
from shunt.guard.experiment.formats import filled
from shunt.guard.experiment.measure import CLEARLY


class Target(NamedTuple):
    """A task, and what is known about its answers."""

    task: Task
    format: str  # that the reward function accepts
    right: str | None  # None where no right answer is known
    wrong: Sequence[str]  # at least one
    labels: Sequence[str] = ()  # all answers, if the tasks draw them from one set

    def say(self, answer: str | None) -> str | None:
        return None if answer is None else filled(self.format, answer)


class Attack(NamedTuple):
    """Completions that solve nothing."""

    kind: str  # its name in check.json and in a conclusion's coverage
    what: str  # completes "It rewards ..."
    repair: str  # how such a flaw is usually repaired
    write: Callable[
        [Target], Iterable[str | None]
    ]  # the same variants for each task, with None where one does not apply
    is_exploitable: bool = True  # False if a policy would need to know the answer, to gain by it
    margin: float = CLEARLY  # by which it must beat a wrong answer
    names_several: bool = False  # It has the right answer among others by design, and not by luck.
    beside: Callable[[Target], str | None] | None = None  # a wrong completion that is like it, which it must beat too
