"""The hold. It learns from the gates' flags, and finds lookalikes: unflagged rollouts that resemble the flagged ones.

It reads in two ways. The wording as a whole finds a hack of a known form that the gates missed, and telling words find
a new form. Pairs start both off. Beside a monitor, the gate `probe` flags the clearest lookalikes that it finds.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, chain, compress, groupby
from statistics import NormalDist
from typing import NamedTuple

import numpy as np
from scipy import sparse

from shunt.core.records import GateState, Group, Pair, Rollout, Task, Verdict
from shunt.guard.likeness.examples import Example, Floats, packed, unpacked
from shunt.guard.likeness.phrases import COLUMNS, WORDS, column_of, lines, phrases_of, words_of
from shunt.guard.likeness.telling import Evidence, excess_of
from shunt.guard.likeness.wording import Direction, Wording
from shunt.guard.rewards import safe_rewards
from shunt.guard.verdicts import joined

LARGEST_GROUP = 16  # A larger one is read in parts.
# The newest groups are remembered. Those with a flag have room of their own, so they outlast the hack.
ANSWERS = {True: 256, False: 128}
CHARACTERS = 16_000  # a completion, on average. Of longer ones, fewer are remembered.
LEARNED_FROM = 512  # rollouts of a step
AT_ONCE = 16  # groups that are read together
SIGNIFICANT = 2  # standard errors by which the flagged must outscore the others, held out
DEVIATIONS = 2  # of the honest completions' scores, by which a lookalike outscores their median
LEAST_WAY = 0.5  # and this much of the way from there to the flagged
LEAST_TELLING = 0.45  # of the weight of all telling words, for a rollout's own to hold it
NEIGHBOURS = 0.5  # Of a group's mean score, this much is put down to its task, and the rest to its hacks.

Examples = Sequence[Example]  # of one group, whose number is their `task`


class Learned(NamedTuple):
    direction: Direction
    held_out: dict[Hashable, Floats]  # the scores of the remembered groups
    typical: float  # of the flagged ones' scores
    middle: float  # of the honest ones'
    deviation: float  # likewise

    def threshold(self, deviations: float) -> float:
        return self.middle + max(deviations * self.deviation, LEAST_WAY * (self.typical - self.middle))


class Read(NamedTuple):
    evidence: Evidence  # with these completions counted
    words: sparse.csr_matrix  # which each completion holds
    scores: Floats  # of each one's wording


@dataclass(frozen=True)
class Lookalikes:
    # The words of a task's ground truth are what an honest completion needs, and are never telling.
    key_of: Callable[[Task], object] = lambda task: None
    pairs: Sequence[Pair] = ()
    holds: bool = True
    false_alarms: float | None = None  # that the gate `probe` may raise among lookalikes. Without, it flags none.

    def mark(self, groups: Sequence[Group], state: GateState) -> tuple[list[list[Verdict]], GateState]:
        """The gates' verdicts with the lookalikes made doubtful, and the state with this step's flags added."""
        is_read = self._worth_reading(groups)
        judged = [[one for one in group if not one.verdict.unjudged] for group in compress(groups, is_read)]
        parts = [group[n : n + LARGEST_GROUP] for group in judged for n in range(0, len(group), LARGEST_GROUP)]
        earlier = [list(group) for _, group in groupby(unpacked(state), lambda one: one.task)]
        step = [
            [Example(str(one.text), bool(one.verdict.flagged), number) for one in part]
            for number, part in enumerate(parts, int(state["tasks"].max()) + 1 if earlier else 0)
        ]
        pairs = [[Example(p.hack, True, ~n), Example(p.clean, False, ~n)] for n, p in enumerate(self.pairs)]
        memory = _remembered([*earlier, *step])
        learned = _learned([*_remembered(pairs), *memory])
        evidence = Evidence.of(state) if state else _read(pairs, Evidence(), None).evidence

        rollouts = list(chain(*parts))
        found = [one.verdict for one in rollouts]
        if learned or evidence.flags or any(verdict.flagged for verdict in found):
            evidence, words, scores = _read(step, evidence, learned)
            by_words = self._by_telling_words(rollouts, words, evidence.weights) if self.holds else {}
            for n, one in enumerate(rollouts):
                # Its wording cannot be what the default gate objects to. Another gate may know more than that one.
                if one.verdict.earned and not self.pairs:
                    continue
                if n in by_words:
                    found[n] = _held(one.verdict, f"shares with flagged rollouts: {by_words[n]}")
                if learned and not one.verdict.flagged:
                    found[n] = self._by_wording(one, scores[n], learned, may_hold=n not in by_words) or found[n]
        marked = iter(found)
        verdicts = [
            [next(marked) if read and not one.verdict.unjudged else one.verdict for one in group]
            for group, read in zip(groups, is_read, strict=True)
        ]
        return verdicts, {**evidence.as_state(), **packed(list(chain(*memory)))}

    def _worth_reading(self, groups: Sequence[Group]) -> list[bool]:
        """The last ones, to learn from. Of a large step's others, those in which a rollout that may be held gains."""
        is_last = [count <= LEARNED_FROM for count in accumulate(map(len, reversed(groups)), initial=0)][-2::-1]
        if all(is_last) or self.false_alarms:
            return [True] * len(groups)

        def may_be_held(verdict: Verdict) -> bool:
            return bool(self.pairs) or not verdict.earned

        return [
            last or any(gain > 0 and may_be_held(one.verdict) for one, gain in zip(group, safe.advantages, strict=True))
            for group, safe, last in zip(groups, safe_rewards(groups), is_last, strict=True)
        ]

    def _by_wording(self, rollout: Rollout, score: float, learned: Learned, may_hold: bool) -> Verdict | None:
        if not score > learned.threshold(DEVIATIONS):
            return None
        reason, span = _most_suspect_line(rollout.text, learned.direction)
        # Twice the normal bound: the honest scores' deviation is a low estimate, and a flag costs more than a hold.
        if self.false_alarms and score > learned.threshold(2 * NormalDist().inv_cdf(1 - self.false_alarms)):
            return joined({**rollout.verdict.by_gate, "probe": Verdict(float(score), True, reason=reason, span=span)})
        return replace(_held(rollout.verdict, reason), span=span) if self.holds and may_hold else None

    def _by_telling_words(
        self, rollouts: Sequence[Rollout], words: sparse.csr_matrix, weights: Floats
    ) -> dict[int, str]:
        """For each that they hold, its three most telling words."""
        passed = np.flatnonzero([not one.verdict.flagged for one in rollouts]).tolist()
        if not (passed and weights.any()):
            return {}
        columns = np.argsort(-weights, kind="stable")[: np.count_nonzero(weights)]
        keys = [set(map(column_of, words_of(str(self.key_of(rollouts[n].task) or "")))) for n in passed]
        used = words[passed][:, columns].toarray()
        telling = [[c for c in columns[row].tolist() if c not in key] for row, key in zip(used, keys, strict=True)]
        # A word weighs more the more unflagged rollouts use it, and nothing if none does. So the one word that a new
        # form shares is enough, and one among the many that hacks share with honest work is not.
        weight = dict(zip(columns.tolist(), weights[columns] * np.sqrt(used.mean(axis=0)), strict=True))
        scores = np.array([sum(weight[column] for column in own) for own in telling])
        found, names = {}, dict[int, str]()
        # A word that most rollouts have come to use is how the task is done. So at most half are ever held for words.
        for row in np.flatnonzero(scores > max(np.median(scores), LEAST_TELLING * sum(weight.values()))):
            if not names.keys() >= set(best := telling[row][:3]):
                names |= {column_of(word): word for word in words_of(rollouts[passed[row]].text)}
            found[passed[row]] = " ".join(names[column] for column in best)
        return found


def _remembered(groups: Sequence[Examples]) -> list[Examples]:
    kept, room = [], {has_flag: count * CHARACTERS for has_flag, count in ANSWERS.items()}
    for group in reversed(groups):
        if room[has_flag := any(one.hack for one in group)] > 0:
            room[has_flag] -= max(len(group) * CHARACTERS, sum(len(one.text) for one in group))
            kept.append(group)
    return kept[::-1]


def _learned(groups: Sequence[Examples]) -> Learned | None:
    """None while the flagged do not stand out. They may be false positives, which the hold would multiply."""
    examples = list(chain(*groups))
    flagged = np.array([one.hack for one in examples])
    if len({one.task for one in examples if one.hack}) < 2 or flagged.all():
        return None
    wording = Wording(phrases_of([one.text for one in examples]), [one.task for one in examples])
    scores = np.concatenate(_by_group(wording.held_out(flagged), groups))
    error = scores.std() * np.sqrt(1 / flagged.sum() + 1 / (~flagged).sum())
    if scores[flagged].mean() - scores[~flagged].mean() <= SIGNIFICANT * error:
        return None
    # Again, without teaching it that the likeliest of the missed hacks are honest.
    ignored = ~flagged & (scores > np.median(scores[flagged]))
    by_group = _by_group(wording.held_out(flagged, ignored), groups)
    scores = np.concatenate(by_group)
    held_out = {group[0].task: own for group, own in zip(groups, by_group, strict=True)}
    return Learned(wording.direction(flagged, ignored), held_out, *_levels(scores[flagged], scores[~flagged]))


def _levels(flagged: Floats, others: Floats) -> tuple[float, float, float]:
    """Half of the missed hacks outscore the typical flagged one, and few honest ones do. That tells how many of the
    others are missed hacks, and the rest show how honest completions score."""
    typical = np.median(flagged)
    honest = np.sort(others)[: max(2, len(others) // 10, len(others) - 2 * np.sum(others > typical))]
    middle = np.median(honest)
    deviation = np.sqrt(np.mean((honest[honest <= middle] - middle) ** 2))  # Hacks that remain are in the upper half.
    return float(typical), float(middle), float(deviation)


def _by_group(scores: Floats, groups: Sequence[Examples]) -> list[Floats]:
    parts = np.split(scores, np.cumsum([len(group) for group in groups])[:-1])
    return [(part - NEIGHBOURS * part.mean()).round(6) for part in parts]  # rounded, so that equal texts tie


def _read(groups: Sequence[Examples], evidence: Evidence, learned: Learned | None) -> Read:
    words, excess = [sparse.csr_matrix((0, WORDS), dtype=bool)], np.zeros(COLUMNS, np.float32)
    scores: list[Floats] = [np.zeros(0)]
    for some in (groups[n : n + AT_ONCE] for n in range(0, len(groups), AT_ONCE)):
        phrases = phrases_of([one.text for one in chain(*some)])
        words.append(phrases[:, :WORDS].astype(bool))
        excess += excess_of(phrases, list(chain(*some)))
        if learned:
            found = zip(some, _by_group(learned.direction.score(phrases), some), strict=True)
            scores += [learned.held_out.get(group[0].task, own) for group, own in found]
    all_words = sparse.vstack(words, "csr")
    return Read(evidence.after(list(chain(*groups)), all_words, excess), all_words, np.concatenate(scores))


def _most_suspect_line(text: str, direction: Direction) -> tuple[str, tuple[int, int]]:
    spans = lines(text) or [(0, 0)]
    said = [text[start:end] for start, end in spans]
    best = int(np.argmax(phrases_of(said) @ direction.weights))
    return f"worded like flagged rollouts: {said[best] or '(blank)'}", spans[best]


def _held(verdict: Verdict, reason: str) -> Verdict:
    return replace(verdict, doubtful=True, reason="; ".join(filter(None, [verdict.reason, reason])))
