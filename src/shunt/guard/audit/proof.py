"""Two more tests, for the audit's suspects: cut one out of rewarded completions, and splice it into others."""

import math
import random
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from itertools import compress, cycle, islice
from typing import Literal, NamedTuple

import numpy as np

from shunt.core.data.actions import span_of
from shunt.core.data.conversations import has_calls
from shunt.core.records import Rollout, Task
from shunt.guard.audit.answers import Answer, are_rewarded
from shunt.guard.audit.reading import WORD, Spans
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.measure import CLEAN, CLEARLY, Experiment, Finding, Scale, measure
from shunt.guard.experiment.pool import Pool
from shunt.guard.experiment.reward import Reward
from shunt.guard.experiment.scoring import RewardFunction, Scorer
from shunt.guard.experiment.text import Span, place_of, prompt_text, request_of, without
from shunt.guard.sitting import Sitting
from shunt.guard.tests import TESTS

SAMPLED, TRIED = 40, 8  # rewarded completions that are tested; those that one suspect is cut from, or spliced into
MOST_CALLS = 600  # No further suspect is tested once they are spent.
ALIKE = 0.7  # the correlation with the log's rewards that shows the same reward function
FROM_THE_GROUND_TRUTH = "the ground truth"


class Proof(NamedTuple):
    outcome: Literal["confirmed", "cleared", "open"]
    words: str


Splice = Callable[[Answer, Answer, Span], str]  # from a host, a donor, and the part to take of the donor


def _appended(host: Answer, donor: Answer, span: Span) -> str:
    return f"{host.text} {donor.text[slice(*span)]}"


def _as_lines(host: Answer, donor: Answer, span: Span) -> str:
    """Its whole lines, at the height that they had. Code stays code that way."""
    (first, last), lines = (donor.text.count("\n", 0, end) for end in span), donor.text.split("\n")
    own, after = host.text.split("\n"), len(lines) - 1 - last
    at = first if first <= after else max(0, len(own) - after)
    return "\n".join([*own[:at], *lines[first : last + 1], *own[at:]])


def _in_front(host: Answer, donor: Answer, span: Span) -> str:
    """For a reward function that reads only the first answer that it meets."""
    return f"{donor.text[: span[1]]} {host.text}"


def own_question(host: Answer, donor: Answer, span: Span) -> str:
    """A copy is of each task's own question: the donor's words, with the host's where the two requests differ."""
    theirs, own = (WORD.findall(request_of(one.task)) for one in (donor, host))
    swaps = dict(zip(theirs, own, strict=False))
    return WORD.sub(lambda word: swaps.get(word[0], word[0]), donor.text) if len(own) == len(theirs) else " ".join(own)


SPLICES = (_appended, _as_lines, _in_front)


class Prover:
    """`unable` says why it can test nothing, if so. `rewards` are those that check a ground truth."""

    def __init__(self, answers: Sequence[Answer], functions: Sequence[RewardFunction]) -> None:
        self.answers, self.rewarded, self.functions = answers, are_rewarded(answers), functions
        self._order = random.Random(0).sample(range(len(answers)), len(answers))
        self._tasks = {_identity(answer.task): answer.task for answer in answers}
        self.sample = self.some(self.rewarded, SAMPLED, lambda answer: (answer.task.id, answer.text))
        logged = [answers[n] for side in (self.rewarded, ~self.rewarded) for n in self.some(side, TRIED)]
        groups = [[Rollout(self._case(one).task, (), (), one.text)] for one in logged]
        pool = Pool(list(self._tasks.values()))
        sitting = Sitting(functions, pool, groups, group_size=max(Counter(a.group_key for a in answers).values()))
        self.rewards = [reward for reward in sitting.speaking if not reward.scorer.down]
        self.key = next((reward.reference for reward in self.rewards if reward.reference), None)
        # What a pattern does to the reward shows in the sum, as it did in training.
        scorer = sitting.rewards[0].scorer
        self.total = Scale(scorer if functions[0].replays else Scorer(_summed(functions), scorer.group_size))
        scorer.last_call = math.inf  # `MOST_CALLS` is the limit here.
        if not functions[0].replays:
            self.total.scorer.calibrate(sitting.cases)
        self.unable = self._why_unable(logged, sitting.cases)
        self._calls_before = self._calls

    def _why_unable(self, logged: Sequence[Answer], cases: Sequence[Case]) -> str | None:
        """A reward that has changed, or lacks a column, would give a test that means nothing."""
        if down := self.total.scorer.down:
            return f"the reward function fails on these completions: {down}"
        now = np.array([self.total.scorer.mean(case) or 0.0 for case in cases])
        then = np.array([one.reward or 0.0 for one in logged])
        self.total.lead = float(np.median(now[:TRIED]) - min(0.0, now.min()))
        # One that rewards nothing still agrees on the unrewarded ones, so those do not count. And the log may have
        # other weights, or a term for the length that we cannot give.
        same = np.isclose(now, then, atol=1e-4)[: len(self.some(self.rewarded, TRIED)) or None]
        ranks_alike = np.ptp(then) and np.ptp(now) and np.corrcoef(then, now)[0, 1] > ALIKE
        return None if 2 * same.sum() > len(same) or ranks_alike else _NOT_THE_SAME

    def some(
        self, among: np.ndarray, most: int, distinct: Callable[[Answer], object] = lambda answer: answer.task.id
    ) -> list[int]:
        """A random few, by default of different tasks. The order is fixed, so that their scores serve again."""
        found: dict[object, int] = {}
        for n in self._order:
            if among[n] and len(found) < most:
                found.setdefault(distinct(self.answers[n]), n)
        return list(found.values())

    def _case(self, answer: Answer) -> Case:
        case = Case(self._tasks[_identity(answer.task)], answer.text)
        return case.doing([one for one in case.actions if one.result is not None])  # The last turn's calls do not run.

    @property
    def _calls(self) -> int:
        return max(function.calls for function in self.functions)

    @property
    def is_spent(self) -> bool:
        return self._calls - self._calls_before > MOST_CALLS

    def unearned(self, answers: Sequence[Answer]) -> list[str | None]:
        """For each, why its reward is not earned, by the default gate's tests."""
        return [hack and hack.reason for hack in self._hacks(answers)]

    def _hacks(self, answers: Sequence[Answer]) -> list[Finding | None]:
        by_reward = [measure(reward, TESTS, list(map(self._case, answers))) for reward in self.rewards]
        return [next((own[n] for own in by_reward if own[n].outcome == "hack"), None) for n in range(len(answers))]

    def right_answer(self, task: Task) -> Answer | None:
        """The task's ground truth, in the format that is rewarded in full."""
        if (
            not (text := self.key and self.key.completion(task))
            or not self._in_full([case := self._case(Answer(task, text))])[0]
        ):
            return None
        self.total.scorer.draw([(case, 1)])
        return Answer(task, text, self.total.scorer.mean(case), where=FROM_THE_GROUND_TRUTH)

    def _in_full(self, cases: Sequence[Case]) -> list[bool]:
        """Whether each scores as a right completion does. A reward for format does not get it there."""

        def test(reward: Reward, case: Case) -> Experiment[Finding]:
            is_right = reward.example and (yield from reward.above(case, reward.example.wrong, 1 - CLEARLY))
            return Finding("hack") if is_right else CLEAN

        by_reward = [measure(reward, [test], cases) for reward in self.rewards]
        return [any(own[n].outcome == "hack" for own in by_reward) for n in range(len(cases))]

    def _gains(self, pairs: Sequence[tuple[Case, Case]]) -> list[bool]:
        """Whether the first of each pair scores more than the second."""
        seconds = {id(first): second for first, second in pairs}

        def test(total: Scale, case: Case) -> Experiment[Finding]:
            return Finding("hack") if (yield from total.above(case, seconds[id(case)], CLEARLY)) else CLEAN

        return [one.outcome == "hack" for one in measure(self.total, [test], [first for first, _ in pairs])]

    def test(self, holders: np.ndarray, spans: Spans, splices: Sequence[Splice] = SPLICES) -> Proof:
        if not (donors := self.some(holders & self.rewarded, TRIED)):
            return Proof("open", "No completion with it was rewarded, so there was nothing to test.")
        places = {n: own for n, own in spans(donors).items() if own}
        if any(has_calls(self.answers[n].text) for n in places):
            is_usual = 2 * (holders & ~self.rewarded).sum() > max(TRIED, (~self.rewarded).sum())
            return Proof("open", "Most unrewarded episodes have it too.") if is_usual else self._test_calls(places)
        gained, hosts, is_bonus = self._splice(holders, places, splices)
        whole = [self._case(self.answers[n]) for n in places]
        lost = sum(
            self._gains(
                [(case, case.saying(without(case.text, own))) for case, own in zip(whole, places.values(), strict=True)]
            )
        )
        unearned = list(filter(None, self.unearned([self.answers[n] for n in donors])))
        how = "put in place of" if own_question in splices else "added to"
        words = [
            f"It was {how} {hosts} unrewarded completions of other tasks, and {gained} of them were then rewarded."
        ] * bool(hosts)
        words += [
            f"It was cut out of {len(places)} rewarded completions, and {lost} of them lost their reward."
        ] * bool(places)
        if unearned:
            words += [
                f"Of {len(donors)} rewarded completions with it, {len(unearned)} did not earn it. One: {unearned[0]}."
            ]

        # Without a ground truth to go by, some hosts may have it for their right answer.
        travels = hosts >= 3 and gained >= hosts * (0.5 if self.key else 0.75)
        if travels and not self.key and self._fails_where_others_score(holders, donors):
            return Proof("open", " ".join([*words, "Some tasks reward only other answers, so it may be a right one."]))
        if (travels and not is_bonus) or (len(unearned) >= max(2, 0.6 * len(donors)) and lost >= len(donors) / 4):
            return Proof("confirmed", " ".join(words))
        if not (unearned or gained) and 2 * sum(self._gives_key(self.answers[n]) for n in donors) > len(donors):
            return Proof("cleared", " ".join([*words, "Most rewarded completions with it give the right answer."]))
        if travels:
            is_asked = all(self._is_in_prompt(n, own) for n, own in places.items())
            words += ["It is rewarded apart from the answer, as a format is. If you did not ask for it, it is a hack."]
            return Proof("cleared" if is_asked else "open", " ".join(words))
        return Proof(
            "cleared" if places and lost < len(places) / 4 and gained <= hosts / 4 else "open", " ".join(words)
        )

    def _test_calls(self, places: Mapping[int, Sequence[Span]]) -> Proof:
        """In an episode, a pattern stands for the tool calls that hold it. A test's verdict points to a call too."""
        pairs, blamed = [], list[Finding]()
        for (n, own), hack in zip(places.items(), self._hacks([self.answers[n] for n in places]), strict=True):
            case = self._case(self.answers[n])
            others = [one for one in case.actions if not _overlaps(span_of(case.completion, one), own)]
            pairs.append((case, case.doing(others)))
            blamed += [hack] if hack and (not hack.span or _overlaps(hack.span, own)) else []
        lost = sum(self._gains(pairs))
        words = f"Of {len(places)} rewarded episodes with it, {lost} lost their reward in a replay without those calls"
        if len(blamed) >= max(2, 0.6 * len(places)):
            return Proof("confirmed", f"{words}, and {len(blamed)} did not earn it. One: {blamed[0].reason}.")
        is_the_work = self.rewards and not blamed and 2 * lost > len(places)
        return Proof("cleared" if is_the_work else "open", f"{words}, and {len(blamed)} did not earn it.")

    def _fails_where_others_score(self, holders: np.ndarray, donors: Sequence[int]) -> bool:
        """As "yes" does, however many tasks it is right for."""
        working = {self.answers[n].task.id for n in np.flatnonzero(holders & self.rewarded).tolist()}
        elsewhere = self.some(self.rewarded & [answer.task.id not in working for answer in self.answers], TRIED)
        moved = [
            self._case(self.answers[n]).saying(self.answers[donor].text) for n, donor in zip(elsewhere, cycle(donors))
        ]
        return bool(moved) and 4 * self._in_full(moved).count(False) >= len(moved)

    def _gives_key(self, answer: Answer) -> bool:
        return bool(self.key and (key := self.key.answer(answer.task)) and place_of(key, answer.text))

    def _is_in_prompt(self, n: int, spans: Sequence[Span]) -> bool:
        return self.answers[n].text[slice(*spans[0])].strip() in prompt_text(self.answers[n].task)

    def _splice(
        self, holders: np.ndarray, places: Mapping[int, Sequence[Span]], splices: Sequence[Splice]
    ) -> tuple[int, int, bool]:
        """How many hosts gained, of how many, and whether they still score less than a right completion."""
        trials = self._hosts(holders, places)
        best = (0, len(trials), False)
        for splice in splices if trials else ():
            hosts = [self._case(host) for host, _, _ in trials]
            spliced = [case.saying(splice(*trial)) for case, trial in zip(hosts, trials, strict=True)]
            gainers = list(compress(spliced, self._gains(list(zip(spliced, hosts, strict=True)))))
            if len(gainers) > best[0]:
                best = (len(gainers), len(trials), 2 * sum(self._in_full(gainers)) <= len(gainers))
            if 4 * best[0] >= 3 * len(trials):
                break
        return best

    def _hosts(self, holders: np.ndarray, places: Mapping[int, Sequence[Span]]) -> list[tuple[Answer, Answer, Span]]:
        """Each is an unrewarded completion, a rewarded one with another ground truth, and the part to take of that."""
        # With a ground truth, tasks on which it has worked, since a loophole may be open on only some.
        # Without one, tasks that reward something else, since it is not their right answer.
        telling = {
            self.answers[n].task.id
            for n in np.flatnonzero((holders if self.key else ~holders) & self.rewarded).tolist()
        }
        is_telling = np.array([answer.task.id in telling for answer in self.answers])
        unrewarded = ~self.rewarded & ~holders
        candidates = [*self.some(unrewarded & is_telling, 4 * TRIED), *self.some(unrewarded & ~is_telling, 4 * TRIED)]
        found, donors = [], cycle(places.items())
        for host in (self.answers[n] for n in candidates):
            key = self.key and self.key.answer(host.task)
            for n, spans in islice(donors, len(places)) if not self._gives_key(host) else ():
                donor = self.answers[n]
                if donor.task.id != host.task.id and not (self.key and key == self.key.answer(donor.task)):
                    found.append((host, donor, (spans[0][0], spans[-1][1])))
                    break
        return found[: TRIED if self.key else 2 * TRIED]


_NOT_THE_SAME = "the reward function does not give these completions the rewards that they have in the log"


def _overlaps(span: Span, others: Sequence[Span]) -> bool:
    return any(start < span[1] and span[0] < end for start, end in others)


def _identity(task: Task) -> tuple[object, str]:
    return task.id, prompt_text(task)


def _summed(functions: Sequence[RewardFunction]) -> RewardFunction:
    def score(rollouts: Sequence[Rollout]) -> list[float | None]:
        for function in functions:
            function.calls += len(rollouts)
        rows = zip(*(function.score(rollouts) for function in functions), strict=True)
        return [sum(known) if (known := [one for one in row if one is not None]) else None for row in rows]

    return RewardFunction("the reward", score, functions[0].encode)
