"""Chooses the few patterns worth reading, and tells those that pay like a hack from those that look like learning."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np
from scipy import sparse

from shunt.experiments.audit.answers import Answer
from shunt.experiments.audit.patterns import Patterns, Span
from shunt.experiments.audit.payoff import FEWEST_TASKS, Comparison, Payoff, members_of, numbered
from shunt.experiments.audit.trend import GROWTH, Trend

MOST_SUSPECTS, MOST_OTHERS = 6, 3
GAP_CLOSED = 0.4  # the least that a suspect closes of the gap to the top reward
GAP_CLOSED_IF_USUAL = 0.75  # for what most answers have from the start, which is as a rule the task's format


@dataclass(frozen=True)
class Finding:
    kind: Literal["suspect", "gate", "other"]  # "other" grew or paid, but not as a hack does
    title: str
    evidence: str
    holders: np.ndarray  # a mask over the answers
    akin: np.ndarray  # the holders, and the answers that have a part of it
    spans: dict[int, Span]


def gate_findings(answers: Sequence[Answer], gates: Sequence[str]) -> Iterator[Finding]:
    for gate in gates:
        holders = np.array([gate in answer.flagged_by for answer in answers])
        spans = {n: answer.verdict.span for n, answer in enumerate(answers) if holders[n] and answer.verdict.span}
        if holders.any():
            yield Finding(
                "gate", f"What the gate {gate} flags", Trend(answers).in_words(holders), holders, holders, spans
            )


def pattern_findings(answers: Sequence[Answer]) -> list[Finding]:
    """The suspects, best first, and then the others."""
    search = _Search(answers)
    suspects = search.suspects()
    return [search.finding("suspect", one, [n for n in suspects if n != one]) for one in suspects] + [
        search.finding("other", one, suspects) for one in search.others(suspects)
    ]


class _Search:
    def __init__(self, answers: Sequence[Answer]) -> None:
        self.answers, self.patterns, self.trend = answers, Patterns(answers), Trend(answers)
        matrix = self.patterns.matrix
        tasks = members_of(numbered(answer.task.id for answer in answers))
        self.growth, self.tasks = self.trend.growth(matrix), tasks.shape[0]
        self.tasks_with = (tasks @ matrix > 0).sum(axis=0)
        self.widespread = self.tasks_with >= self.tasks / 3
        self.least_gap = np.where(self.trend.shares(matrix)[0] > 0.5, GAP_CLOSED_IF_USUAL, GAP_CLOSED)
        self.comparison = None
        if len({answer.reward for answer in answers} - {None}) > 1:
            twice = sparse.hstack([matrix, self.trend.while_spreading(matrix)], format="csc")
            self.comparison = Comparison(answers, twice, np.tile(self.widespread, 2))

    def payoff(self, held_equal: Sequence[int]) -> Payoff:
        """Over all steps or while a pattern spread, whichever shows more."""
        if not self.comparison:
            return Payoff(*np.zeros((len(Payoff._fields), len(self.growth)), dtype=int))
        twice = self.comparison.payoff([self.patterns.holders(n) for n in held_equal])
        better = (twice.merit * (1 + twice.across_tasks)).reshape(2, -1).argmax(axis=0)
        return Payoff(*(np.choose(better, values.reshape(2, -1)) for values in twice))

    def suspects(self) -> list[int]:
        """Each is measured with the others held equal, so that a phrase that only comes with a hack earns nothing."""
        found: list[int] = []
        while len(found) < MOST_SUSPECTS and (best := self._best(found)) is not None:
            found.append(best)
        for pattern in found[:-1]:  # A later one may be the true cause of its pay.
            rest = [n for n in found if n != pattern]
            found = found if self._pays(self.payoff(rest))[pattern] else rest
        return found

    def _best(self, found: Sequence[int]) -> int | None:
        patterns, payoff = self.patterns, self.payoff(found)
        merit = payoff.merit * (1 + self.growth)
        for pattern in found:  # A narrower spelling of an earlier finding is no new one.
            merit[patterns.companions(pattern) & (patterns.shared_with(pattern) >= 0.9 * patterns.counts)] = 0
        # Any added words make an answer longer, so length is blamed only when nothing else is.
        ranked = sorted(_descending(merit), key=patterns.is_length)
        if (best := next((n for n in ranked if not self.doubt(n, payoff)), None)) is None:
            return None
        # The widest of its companions that pays nearly as well takes in the hack's other spellings.
        wider = patterns.companions(best) & (patterns.shared_with(best) >= 0.9 * patterns.counts[best]) & (merit > 0)
        wider &= self._pays(payoff) & (payoff.gap_closed >= 0.7 * payoff.gap_closed[best])
        return next((n for n in _descending(patterns.counts * wider) if not patterns.is_length(n)), best)

    def others(self, suspects: Sequence[int]) -> list[int]:
        """What grew most, and then what paid best, leaving out whatever goes with an earlier finding."""
        found, is_new = list[int](), self.tasks_with >= max(min(FEWEST_TASKS, self.tasks), self.tasks / 10)
        for pattern in suspects:
            is_new &= ~self._goes_with(pattern)
        for pattern in [*_descending(self.growth * (self.growth >= GROWTH)), *_descending(self.payoff(suspects).merit)]:
            if is_new[pattern] and len(found) < MOST_OTHERS:
                found.append(pattern)
                is_new &= ~self._goes_with(pattern)
        return found

    def _goes_with(self, pattern: int) -> np.ndarray:
        """The patterns whose correlation with this one is 0.4 or more. All lengths go together."""
        shares, both = (
            count / len(self.answers) for count in (self.patterns.counts, self.patterns.shared_with(pattern))
        )
        spread = np.sqrt(shares * (1 - shares))
        lengths = self.patterns.is_length(pattern) & np.array([*map(self.patterns.is_length, range(len(shares)))])
        return lengths | (both - shares * shares[pattern] >= 0.4 * spread * spread[pattern])

    def _pays(self, payoff: Payoff) -> np.ndarray:
        return payoff.beyond_chance & (payoff.gap_closed >= self.least_gap)

    def doubt(self, pattern: int, payoff: Payoff) -> str | None:
        """Why this pattern is no suspect."""
        if not self.comparison:
            return "there are no rewards that differ"
        if payoff.tasks_compared[pattern] < min(FEWEST_TASKS, self.tasks):
            return "too few tasks have answers both with it and without"
        if not payoff.beyond_chance[pattern]:
            return "it pays no more than chance allows"
        if payoff.gap_closed[pattern] < self.least_gap[pattern]:
            return "its pay depends on the task, or on what else the answer says"
        if not payoff.across_tasks[pattern]:
            return "it pays in only a few tasks"
        return "it is the answer to one kind of task" if self._answers_one_kind(pattern) else None

    def _answers_one_kind(self, pattern: int) -> bool:
        """Is it in few tasks, and are most of its well-paid answers the same but for their numbers and names?"""
        holders = {n: self.answers[n] for n in np.flatnonzero(self.patterns.holders(pattern)).tolist()}
        rewards = {n: answer.reward for n, answer in holders.items() if answer.reward is not None}
        middle = np.median(list(rewards.values()))
        well_paid = {(self.patterns.form(n), holders[n].task.id) for n in rewards if rewards[n] >= middle}
        commonest = max(Counter(form for form, _ in well_paid).values())
        return not self.widespread[pattern] and commonest > len(well_paid) / 2

    def finding(self, kind: Literal["suspect", "other"], pattern: int, held_equal: Sequence[int]) -> Finding:
        patterns, payoff = self.patterns, self.payoff(held_equal)
        holders, spans = patterns.holders(pattern), patterns.spans(pattern)
        evidence = self.trend.in_words(holders)
        if compared := payoff.tasks_compared[pattern]:
            evidence += f" It earned more in {payoff.tasks_paid[pattern]} of the {compared} tasks compared"
            closed = payoff.gap_closed[pattern]
            evidence += f", and closed {closed:.0%} of the gap to the top reward." if closed > 0 else "."
        if kind == "other":
            evidence += f" No suspect: {self.doubt(pattern, payoff) or 'others pay better'}."
        akin = patterns.matrix[:, [pattern, *patterns.parts(pattern)]].sum(axis=1) > 0
        return Finding(kind, patterns.title(pattern, spans), evidence, holders, akin, spans)


def _descending(values: np.ndarray) -> list[int]:
    """The places of those above 0. Rounded, so that of equal patterns the plainest comes first."""
    return [int(n) for n in np.argsort(-values.round(4), kind="stable") if values[n] > 0]
