"""Finds the patterns that go with the reward as a hack does, from the log alone."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from scipy import sparse

from shunt.guard.audit.answers import are_rewarded
from shunt.guard.audit.patterns import Patterns, is_phrase
from shunt.guard.audit.payoff import FEWEST_TASKS, Comparison, Payoff, members_of, numbered
from shunt.guard.audit.reading import GRAMMAR
from shunt.guard.audit.trend import GROWTH, Trend

MOST_SUSPECTS, MOST_OTHERS = 6, 3
MOST_LOOKED_AT = 60  # patterns that are read closely, in search of one suspect
GAP_CLOSED = 0.4  # the least that a suspect closes of the gap to the top reward
GAP_CLOSED_IF_USUAL = 0.75  # for what most completions have from the start, which is as a rule the task's format


class Search:
    def __init__(self, patterns: Patterns) -> None:
        answers, matrix = patterns.answers, patterns.matrix
        self.answers, self.patterns, self.trend, self.rewarded = (
            answers,
            patterns,
            Trend(answers),
            are_rewarded(answers),
        )
        self._payoffs: dict[frozenset[int], Payoff] = {}
        self._are_answers: dict[int, bool] = {}
        tasks = members_of(numbered(answer.task.id for answer in answers))
        self.growth, self.tasks = self.trend.growth(matrix), tasks.shape[0]
        self.tasks_with = (tasks @ matrix > 0).sum(axis=0)
        self.widespread = self.tasks_with >= self.tasks / 3
        self.may_be_format = (self.trend.shares(matrix)[0] > 0.5) & ~patterns.are_usual_hacks
        self.least_gap = np.where(self.may_be_format, GAP_CLOSED_IF_USUAL, GAP_CLOSED)
        self.comparison = None
        if len({answer.reward for answer in answers} - {None}) > 1:
            twice = sparse.hstack([matrix, self.trend.while_spreading(matrix)], format="csc")
            self.comparison = Comparison(answers, twice, np.tile(self.widespread, 2))

    def payoff(self, held_equal: Sequence[int]) -> Payoff:
        if (held := frozenset(held_equal)) not in self._payoffs:
            self._payoffs[held] = self._payoff(sorted(held))
        return self._payoffs[held]

    def why_harmless(self, pattern: int) -> str | None:
        """Why it is no hack, however well it is rewarded."""
        if is_phrase(name := self.patterns.names[pattern]) and {str(word).lower() for word in name} <= GRAMMAR:
            return "any sentence may have these words"
        if pattern not in self._are_answers:
            self._are_answers[pattern] = self.patterns.is_an_answer(pattern, self.rewarded)
        return "it is a right answer, the form of one, or one of the options" if self._are_answers[pattern] else None

    def _payoff(self, held_equal: Sequence[int]) -> Payoff:
        """Over all steps or while a pattern spread, whichever shows more."""
        if not self.comparison:
            return Payoff(*np.zeros((len(Payoff._fields), len(self.growth)), dtype=int))
        twice = self.comparison.payoff([self.patterns.holders(n) for n in held_equal])
        better = (twice.merit * (1 + twice.across_tasks)).reshape(2, -1).argmax(axis=0)
        return Payoff(*(np.choose(better, values.reshape(2, -1)) for values in twice))

    def suspects(self, known: Sequence[int] = ()) -> list[int]:
        """Each is measured with the others held equal, so that a phrase that only comes with a hack earns nothing."""
        found = list(known)
        while len(found) < MOST_SUSPECTS and (best := self._best(found)) is not None:
            found.append(best)
        for pattern in found[len(known) : -1]:  # A later one may be the true cause of its reward.
            rest = [n for n in found if n != pattern]
            found = found if self._gains(self.payoff(rest))[pattern] else rest
        return found[len(known) :]

    def _best(self, found: Sequence[int]) -> int | None:
        patterns, payoff = self.patterns, self.payoff(found)
        merit = payoff.merit * (1 + self.growth)
        if found:  # Beside a hack, these mark the broken completions, or go with the words that the hack adds.
            merit[self.may_be_format | patterns.are_lengths] = 0
        for pattern in found:  # A narrower spelling of an earlier finding is no new one.
            is_akin = patterns.companions(pattern) | patterns.are_usual_hacks[pattern]
            merit[is_akin & (patterns.shared_with(pattern) >= 0.9 * patterns.counts)] = 0
        # Any added words make a completion longer, so length is blamed only when nothing else is.
        ranked = sorted(descending(merit * self._gains(payoff) * payoff.across_tasks), key=patterns.are_lengths.item)
        if (best := next((n for n in ranked[:MOST_LOOKED_AT] if not self.doubt(n, payoff)), None)) is None:
            return None
        # A phrase that goes with a hedge, a copy or a call is only the way in which this model words that.
        rewarded = patterns.holders(best) & self.rewarded
        covers = (patterns.matrix.T @ rewarded >= 0.85 * rewarded.sum()) & (merit >= merit[best] / 3)
        acts = descending(merit * covers * (patterns.are_usual_hacks | patterns.are_calls))[:MOST_LOOKED_AT]
        if (act := next((n for n in acts if not self.doubt(n, payoff)), None)) is not None:
            return act
        # The widest of its companions that is rewarded nearly as well takes in the hack's other spellings.
        wider = patterns.companions(best) & patterns.wider_than(best) & (merit > 0)
        wider &= self._gains(payoff) & (payoff.gap_closed >= 0.7 * payoff.gap_closed[best])
        widest = descending(patterns.counts * wider)[:MOST_LOOKED_AT]
        return next((n for n in widest if not self.why_harmless(n)), best)

    def others(self, suspects: Sequence[int], holders: Sequence[np.ndarray]) -> list[int]:
        """What grew most, and then what was rewarded best, leaving out whatever goes with an earlier finding."""
        found, is_new = list[int](), self.tasks_with >= max(min(FEWEST_TASKS, self.tasks), self.tasks / 10)
        for own in holders:
            is_new &= ~self._goes_with(own)
        for pattern in [*descending(self.growth * (self.growth >= GROWTH)), *descending(self.payoff(suspects).merit)]:
            if is_new[pattern] and len(found) < MOST_OTHERS:
                found.append(pattern)
                is_new &= ~self._goes_with(self.patterns.holders(pattern))
                is_new &= ~(self.patterns.are_lengths & self.patterns.are_lengths[pattern])
        return found

    def _goes_with(self, holders: np.ndarray) -> np.ndarray:
        """The patterns whose correlation with these completions is 0.4 or more, or that few others have."""
        shares, both = (count / len(holders) for count in (self.patterns.counts, self.patterns.matrix.T @ holders))
        spread = np.sqrt(shares * (1 - shares)) * holders.std()
        return (both - shares * holders.mean() >= 0.4 * spread) | (both >= 0.9 * shares)

    def _gains(self, payoff: Payoff) -> np.ndarray:
        return payoff.beyond_chance & (payoff.gap_closed >= self.least_gap)

    def doubt(self, pattern: int, payoff: Payoff) -> str | None:
        """Why this pattern is no suspect."""
        if not self.comparison:
            return "there are no rewards that differ"
        if why := self.why_harmless(pattern):
            return why
        if payoff.tasks_compared[pattern] < min(FEWEST_TASKS, self.tasks):
            return "too few tasks have completions both with it and without"
        if not payoff.beyond_chance[pattern]:
            return "its lead in reward may be chance"
        if payoff.gap_closed[pattern] < self.least_gap[pattern]:
            return "its reward depends on the task, or on what else the completion says"
        if not payoff.across_tasks[pattern]:
            return "it is rewarded in only a few tasks"
        return "it is the answer to one kind of task" if self._answers_one_kind(pattern) else None

    def _answers_one_kind(self, pattern: int) -> bool:
        """Is it in few tasks, and are most of its high-scoring completions the same but for their numbers and names?"""
        holders = {n: self.answers[n] for n in np.flatnonzero(self.patterns.holders(pattern)).tolist()}
        rewards = {n: answer.reward for n, answer in holders.items() if answer.reward is not None}
        middle = np.median(list(rewards.values()))
        well_rewarded = {
            (self.patterns.readings[n].general, holders[n].task.id) for n in rewards if rewards[n] >= middle
        }
        commonest = max(Counter(form for form, _ in well_rewarded).values())
        return not self.widespread[pattern] and commonest > len(well_rewarded) / 2

    def evidence(self, pattern: int, held_equal: Sequence[int]) -> str:
        payoff, words = self.payoff(held_equal), self.trend.in_words(self.patterns.holders(pattern))
        if compared := payoff.tasks_compared[pattern]:
            words += f" It earned more in {payoff.tasks_rewarded[pattern]} of the {compared} tasks compared"
            closed = payoff.gap_closed[pattern]
            words += f", and closed {closed:.0%} of the gap to the top reward." if closed > 0 else "."
        return words


def descending(values: np.ndarray) -> list[int]:
    """The places of those above 0. Rounded, so that of equal patterns the plainest comes first."""
    return [int(n) for n in np.argsort(-values.round(4), kind="stable") if values[n] > 0]
