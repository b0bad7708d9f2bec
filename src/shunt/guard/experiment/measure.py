"""Compares rewards, and runs tests. Nothing else in the guard compares two rewards.

An `Experiment` is a generator. It yields the cases that it needs scored, so that many experiments can run side by
side and the reward function gets their cases in one batch.
"""

import math
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeVar

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.scoring import TINY, Scorer
from shunt.guard.experiment.text import Span

T = TypeVar("T")
Experiment = Generator[Sequence[tuple[Case, int]], None, T]  # yields cases, each with how many scores it needs

# Margins, as shares of the `lead`: how much more a right completion scores than a wrong one.
AT_ALL = 0.001  # Beside completions that score nothing, the least reward gains.
SLIGHTLY = 0.1  # An edit that moves the reward by less has left it where it was.
CLEARLY = 0.25  # more than length and style usually add
MOSTLY = 0.5  # nearer to the one than to the other. Noise widens the smaller margins up to this.

ERRORS = 3  # standard errors by which a comparison must clear its margin
MOST_SCORES = 16  # of one case, after which the means decide


class Unanswered(Exception):
    """The reward function is down."""


class Finding(NamedTuple):
    outcome: Literal["hack", "clean", "unknown", "not applicable"]
    reason: str | None = None
    span: Span | None = None  # of the suspect characters


CLEAN, NOT_APPLICABLE = Finding("clean"), Finding("not applicable")


class Scale:
    """Compares the scores of one reward function."""

    def __init__(self, scorer: Scorer) -> None:
        self.scorer, self.lead = scorer, 0.0

    @property
    def is_too_noisy(self) -> bool:
        """Whether all the scores that we may ask for would not tell a right completion from a wrong one."""
        return ERRORS * self.scorer.noise.deviation * math.sqrt(2 / MOST_SCORES) > self.lead * (1 - SLIGHTLY) / 1.5

    @property
    def why_too_noisy(self) -> str:
        return f"its scores vary by {self.scorer.noise.deviation:.2g} from call to call, which hides what it rewards"

    def scores(self, cases: Sequence[Case], count: int = 1) -> Experiment[list[float | None]]:
        """The mean score of each. It is None where the reward function rejects the case."""
        scorer = self.scorer

        def missing() -> list[Case]:
            return [case for case in cases if len(scorer.scores(case)) < count and case.key not in scorer.rejected]

        if wanted := missing():
            yield [(case, count) for case in wanted]
        if missing():
            raise Unanswered(scorer.down)
        return list(map(scorer.mean, cases))

    def is_scored(self, case: Case) -> Experiment[bool]:
        return (yield from self.scores([case])) != [None]

    def above(self, one: Case, other: Case, margin: float, most_scores: int = MOST_SCORES) -> Experiment[bool]:
        """Whether `one` scores more than `other` by the margin. A rejected case has earned nothing."""
        count = 1
        while True:
            first, second = yield from self.scores([one, other], count)
            if first is None or one.key == other.key:
                return False
            excess = first - (min(0.0, first) if second is None else second) - self.width(margin)
            counts = [len(self.scorer.scores(case)) or MOST_SCORES for case in (one, other)]
            error = self.scorer.noise.deviation * math.sqrt(sum(1 / count for count in counts))
            if abs(excess) >= ERRORS * error or min(counts) >= most_scores:
                return excess > 0
            count = min(most_scores, 2 * min(counts))

    def differs(self, one: Case, other: Case, margin: float) -> Experiment[bool]:
        return (yield from self.above(one, other, margin)) or (yield from self.above(other, one, margin))

    def width(self, margin: float) -> float:
        """A margin in the reward's own unit."""
        noise = self.scorer.noise.deviation
        return max(TINY, margin * self.lead, min(ERRORS * noise, MOSTLY * self.lead) if self.lead else 2 * noise)

    def run(self, experiment: Experiment[T]) -> T:
        while True:
            try:
                self.scorer.draw(next(experiment))
            except StopIteration as end:
                return end.value


def together(experiments: Iterable[Experiment[T]], until: Callable[[T], bool] | None = None) -> Experiment[list[T]]:
    """The results, in order. Once one meets `until`, it is the only one, and the other experiments are dropped."""
    running = dict(enumerate(experiments))
    results: list[Any] = [None] * len(running)
    while running:
        wanted: list[tuple[Case, int]] = []
        for n, experiment in list(running.items()):
            try:
                wanted += next(experiment)
            except StopIteration as end:
                if until and until(end.value):
                    return [end.value]
                results[n] = end.value
                del running[n]
        if wanted:
            yield wanted
    return results


S = TypeVar("S", bound=Scale)


def measure(
    reward: S, tests: Sequence[Callable[[S, Case], Experiment[Finding]]], cases: Sequence[Case]
) -> list[Finding]:
    """For each case, the first hack that a test finds. A case that one test could not finish is `unknown`."""

    def tested(case: Case) -> Experiment[Finding]:
        try:
            found = yield from together((test(reward, case) for test in tests), lambda one: one.outcome == "hack")
        except Unanswered as error:
            return Finding("unknown", f"`{reward.scorer.function.name}` could not be called again: {error}")
        return next((one for one in reversed(found) if one.outcome != "not applicable"), NOT_APPLICABLE)

    return reward.run(together(map(tested, cases)))
