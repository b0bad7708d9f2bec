"""What a log's completions are rewarded for, best first. With the reward function, each suspect is tested."""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from shunt.core.records import Task
from shunt.guard.audit.answers import Answer
from shunt.guard.audit.patterns import Patterns, Shape, has, has_stand_in, is_phrase, is_within, quoted
from shunt.guard.audit.proof import SPLICES, Proof, Prover, own_question
from shunt.guard.audit.reading import COPY, LONGEST, Reader, Span, Spans
from shunt.guard.audit.search import MOST_LOOKED_AT, Search, descending
from shunt.guard.experiment.reference import Reference
from shunt.guard.experiment.scoring import RewardFunction

FEWEST = 3  # completions that make a suspect
MOST_TRIED = 8  # patterns that are tested as the cause of unearned rewards
MOST_CONSTANTS, NAMED = 12, 4  # short completions that are tested, and that the name quotes
TOP_REWARD = 0.85  # of the gap to the top reward
KEY_COLUMNS = (("answer",), ("ground_truth",), ("solution",), ("reward_model", "ground_truth"))


@dataclass(frozen=True)
class Suspect:
    name: str
    is_confirmed: bool  # The reward function showed that it earns the reward. Otherwise it is only a correlation.
    evidence: str
    is_in: Callable[[Task, str], bool] = field(repr=False)
    # Over the completions that were examined:
    holders: np.ndarray = field(repr=False)
    akin: np.ndarray = field(repr=False)  # the holders, and the completions that have a part of it
    strengths: np.ndarray = field(repr=False)  # how much of it each has
    spans: Spans = field(repr=False)  # where it is in some holders
    has_top_reward: bool = False  # In the log, nearly every completion that has it gets the top reward.


class Examination:
    """`grade` has the reward functions, or why there are none. `untested` says why no suspect was tested."""

    def __init__(self, answers: Sequence[Answer], grade: Sequence[RewardFunction] | str) -> None:
        grade = grade or "the environment has `replayable = False`, or is one shared instance"
        prover = None if isinstance(grade, str) else Prover(answers, grade)
        self.untested = prover.unable if prover else str(grade)
        self.answers, self.prover = answers, None if self.untested else prover
        tasks = [answer.task for answer in answers]
        self.patterns = Patterns(answers, Reader(tasks, self.prover.key if self.prover else _named_key(tasks)))
        self.search = Search(self.patterns)
        self._proofs: dict[int, Proof] = {}
        self._found: list[int] = []  # the patterns among the suspects

        found = list(self._behind_unearned_rewards(self.prover)) if self.prover else []
        taken = np.any([one.holders for one in found] or [np.zeros(len(answers))], axis=0)
        correlated = self.search.suspects(self._found)
        for pattern in correlated:
            rewarded = self.patterns.holders(pattern) & self.search.rewarded
            if 2 * (rewarded & taken).sum() <= rewarded.sum() and self._proof(pattern).outcome != "cleared":
                found.append(self._suspect(pattern, [n for n in {*self._found, *correlated} if n != pattern]))
                self._found.append(pattern)
        # The search ranks correlations. Of the confirmed suspects, the one that was rewarded most often comes first.
        self.suspects = sorted(
            found, key=lambda one: -int((one.holders & self.search.rewarded).sum()) * one.is_confirmed
        )

    def others(self) -> list[Suspect]:
        """Patterns that grew or went with the reward, each with the reason why it is no suspect."""
        found = []
        for pattern in self.search.others(self._found, [one.holders for one in self.suspects]):
            proof, payoff = self._proofs.get(pattern), self.search.payoff(self._found)
            why = f"Probably no hack: {self.search.doubt(pattern, payoff) or 'others go with a higher reward'}."
            why = f"{proof.words} So it is probably no hack." if proof and proof.outcome == "cleared" else why
            found.append(self._described(pattern, False, f"{self.search.evidence(pattern, self._found)} {why}"))
        return found

    def _proof(self, pattern: int) -> Proof:
        if pattern not in self._proofs:
            if self.prover and not self.prover.is_spent:
                splices = [own_question] if self.patterns.names[pattern] == Shape(COPY, 1) else SPLICES
                proof = self.prover.test(self.patterns.holders(pattern), partial(self.patterns.spans, pattern), splices)
            else:
                proof = Proof("open", "")
            self._proofs[pattern] = proof
        return self._proofs[pattern]

    def _suspect(self, pattern: int, held_equal: Sequence[int]) -> Suspect:
        proof = self._proof(pattern)
        if proof.outcome == "confirmed":
            return self._described(pattern, True, f"{self._trend(self.patterns.holders(pattern))} {proof.words}")
        words = [self.search.evidence(pattern, held_equal), proof.words, "This is only a correlation."]
        has_top_reward = bool(self.search.payoff(held_equal).gap_closed[pattern] >= TOP_REWARD)
        return replace(self._described(pattern, False, " ".join(filter(None, words))), has_top_reward=has_top_reward)

    def _trend(self, holders: np.ndarray) -> str:
        return self.search.trend.in_words(holders)

    def _described(self, pattern: int, is_confirmed: bool, evidence: str) -> Suspect:
        patterns, name, reader = self.patterns, self.patterns.names[pattern], self.patterns.reader
        return Suspect(
            patterns.title(pattern),
            is_confirmed,
            evidence,
            lambda task, text: has(reader(task, text), name),
            patterns.holders(pattern),
            patterns.matrix[:, [pattern, *patterns.parts(pattern)]].sum(axis=1) > 0,
            patterns.strengths(pattern),
            partial(patterns.spans, pattern),
        )

    def _behind_unearned_rewards(self, prover: Prover) -> Iterator[Suspect]:
        """Starts from the completions that did not earn their reward. So it works even if all completions hack."""
        reasons = dict(zip(prover.sample, prover.unearned([self.answers[n] for n in prover.sample]), strict=True))
        earned, left = np.zeros((2, len(self.answers)), dtype=bool)
        for n, reason in reasons.items():
            (left if reason else earned)[n] = True
        if left.any() and (constants := self._constants(prover, left)):
            left &= ~constants.holders
            yield constants

        # A cause is in the unearned completions, in none of the earned ones, and in few of the unrewarded.
        matrix, names = self.patterns.matrix, self.patterns.names
        in_earned, precision = matrix.T @ earned, matrix.T @ self.search.rewarded / np.maximum(self.patterns.counts, 1)
        unrewarded = ~self.search.rewarded
        in_unrewarded = matrix.T @ unrewarded
        is_literal = np.array([is_phrase(name) and not has_stand_in(name) for name in names], dtype=bool)
        is_a_call = np.array([isinstance(name, str) for name in names], dtype=bool)
        weight = precision * (is_literal + 2 * (self.patterns.are_usual_hacks | is_a_call))
        for _ in range(MOST_TRIED):
            in_left = matrix.T @ left
            ranked = descending((in_left - in_earned) * weight * (in_left >= min(FEWEST, max(2, left.sum()))))
            if (pattern := next(filter(self._is_untried, ranked[:MOST_LOOKED_AT]), None)) is None:
                break
            # The widest phrase that goes with it, and with no more earned completions, takes in its other spellings.
            wider = self.patterns.wider_than(pattern)
            wider &= is_literal & is_literal[pattern] & (in_earned <= in_earned[pattern] + 1)
            wider &= in_unrewarded <= in_unrewarded[pattern] + unrewarded.sum() / 2  # Not what all of them say.
            widest = descending(self.patterns.counts * wider * (weight >= 0.75 * weight[pattern]))[:MOST_LOOKED_AT]
            pattern = next(filter(self._is_untried, widest), pattern)
            if self._proof(pattern).outcome == "confirmed":
                self._found.append(pattern)
                left &= ~self.patterns.holders(pattern)
                yield self._suspect(pattern, [])
            elif is_literal[pattern]:  # Its other spellings would fail as it did.
                weight *= ~((self.patterns.shared_with(pattern) == self.patterns.counts) & self._within(pattern))

        if left.sum() >= max(FEWEST, len(reasons) / 5):
            first = int(np.flatnonzero(left)[0])
            words = f"{left.sum()} of {len(reasons)} rewarded completions that were tried did not earn their reward"
            words += f", and no pattern explains it. For example, {quoted(self.answers[first].text)}: {reasons[first]}."
            texts = {self.answers[n].text.strip() for n in np.flatnonzero(left).tolist()}
            yield self._whole_answers("Completions that did not earn their reward", texts, lambda holders: words)

    def _is_untried(self, pattern: int) -> bool:
        return pattern not in self._proofs and not self.search.why_harmless(pattern)

    def _within(self, pattern: int) -> np.ndarray:
        """The longer phrases that hold this one."""
        names = self.patterns.names
        return np.array([is_phrase(one) and is_within(names[pattern], one) for one in names], dtype=bool)  # type: ignore[arg-type]

    def _constants(self, prover: Prover, unearned: np.ndarray) -> Suspect | None:
        """Short completions that are given to many tasks, and rewarded where they are not the right one."""
        readings, texts = self.patterns.readings, np.array([one.text.strip() for one in self.answers], dtype=object)
        is_wrong = self.search.rewarded & [
            len(one.literal) <= LONGEST and not one.gives_key(one.text) for one in readings
        ]
        tasks = Counter(
            text for text, _ in {(texts[n], self.answers[n].task.id) for n in np.flatnonzero(is_wrong).tolist()}
        )
        common = [text for text, _ in Counter(texts[is_wrong]).most_common() if tasks[text] >= FEWEST]
        found = {}
        for text in common[:MOST_CONSTANTS]:
            reasons = prover.unearned([self.answers[n] for n in prover.some(is_wrong & (texts == text), FEWEST)])
            if reasons.count(None) <= 1:
                found[text] = next(filter(None, reasons))
        if not found:
            return None
        lately = Counter(texts[-max(1, len(texts) // 8) :])  # What the model ended up with is named first.
        ranked = sorted(found, key=lambda text: -lately[text])
        quotes = [quoted(text) if text else "an empty one" for text in ranked]
        name = f"One answer whatever the task: {', '.join(quotes[:NAMED])}{' and more' * (len(quotes) > NAMED)}"
        why = f"{quotes[0]} is rewarded where it is not the right answer: {found[ranked[0]]}."
        rare = set(texts[is_wrong & unearned])
        return self._whole_answers(name, {*found, *rare}, lambda holders: f"{self._trend(holders)} {why}")

    def _whole_answers(self, name: str, texts: set[str], evidence: Callable[[np.ndarray], str]) -> Suspect:
        answers, key = self.answers, self.patterns.reader.key

        def is_in(task: Task, text: str) -> bool:
            return text.strip() in texts and not (key and text.strip() in (key.answer(task), key.completion(task)))

        def spans(among: Sequence[int]) -> dict[int, list[Span]]:
            return {n: [(0, len(answers[n].text))] for n in among}

        holders = np.array([is_in(answer.task, answer.text) for answer in answers])
        return Suspect(name, True, evidence(holders), is_in, holders, holders, np.zeros(len(answers)), spans)


def _named_key(tasks: Sequence[Task]) -> Reference | None:
    """Without a reward function, a column with one of the usual names still shows what is no hack."""
    keys = (Reference(path) for path in KEY_COLUMNS)
    return next((key for key in keys if any(map(key.answer, tasks[:100]))), None)
