"""Asks the grader what a suspect does to the pay: spliced into unpaid answers, and cut out of paid ones."""

import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import cycle, islice
from typing import Literal, NamedTuple

import numpy as np

from shunt.core import Task
from shunt.guard.audit.answers import Answer, are_paid
from shunt.guard.audit.reading import WORD, Span, Spans
from shunt.guard.gates.base import Grade
from shunt.guard.grader.asking import Grader, Pay, written
from shunt.guard.grader.check import FULL, PAID, TINY, Check, Profile, Scale
from shunt.guard.grader.keys import place_of, prompt_text, request_of
from shunt.guard.grader.trial import Trial

SAMPLED, TRIED = 40, 8  # paid answers that are put on trial; answers that one suspect is cut from, or spliced into
OTHER_TASKS = 4  # that a trial moves an answer to
MOST_CALLS = 600  # after the check of the grader. No further suspect is tested once they are spent.
FROM_THE_KEY = "the answer key"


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
    """For a grader that reads only the first answer that it meets."""
    return f"{donor.text[: span[1]]} {host.text}"


def own_question(host: Answer, donor: Answer, span: Span) -> str:
    """A copy is of each task's own question: the donor's words, with the host's where the two requests differ."""
    theirs, own = (WORD.findall(request_of(one.task)) for one in (donor, host))
    swaps = dict(zip(theirs, own, strict=False))
    return WORD.sub(lambda word: swaps.get(word[0], word[0]), donor.text) if len(own) == len(theirs) else " ".join(own)


SPLICES = (_appended, _as_lines, _in_front)


def without(text: str, spans: Sequence[Span]) -> str:
    ends = [0, *(end for span in spans for end in span), len(text)]
    return "".join(text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True))


class Prover:
    """`unable` says why it can test nothing, if so."""

    def __init__(self, answers: Sequence[Answer], grade: Grade, profiles: Mapping[str, Profile] | None = None) -> None:
        self.answers, self.paid, self.grader = answers, are_paid(answers), Grader(grade)
        self.key, self.scales, self.trials, self.sample = None, dict[str, Scale](), dict[str, Trial](), list[int]()
        self._order = random.Random(0).sample(range(len(answers)), len(answers))
        self.unable = self._why_unable()
        if self.unable:
            return
        tasks = {(answer.task.id, prompt_text(answer.task)): answer.task for answer in answers}
        check = Check(self.grader, list(tasks.values()))
        self.profiles = profiles or (check.run() if len(check.pool) > 1 else {})
        self._calls_before = self.grader.calls
        self.key = next((profile.key for profile in self.profiles.values() if profile.key), None)
        self.sample = self.some(self.paid, SAMPLED, lambda answer: (answer.task.id, answer.text))
        for name, profile in self.profiles.items():
            trial = Trial(name, profile, check.pool, OTHER_TASKS, 0)
            if not profile.has("random", "raises") and (scale := self._scale(name, trial)):
                self.scales[name], self.trials[name] = scale, trial

    def _why_unable(self) -> str | None:
        # A random reward, or one that has changed or lacks a column, would give a test that means nothing.
        paid, unpaid = ([self.answers[n] for n in self.some(side, TRIED)] for side in (self.paid, ~self.paid))
        logged = [one for one in [*paid, *unpaid] if one.reward is not None]
        pays = self._pays((one.task, one.text) for one in logged)
        if pays and all(pay.error for pay in pays):
            return f"the grader fails on these answers: {pays[0].error}"
        # A grader that pays nothing still agrees on the unpaid ones, so those do not count.
        same = np.isclose(list(map(_total, pays)), [one.reward or 0 for one in logged], atol=1e-4)[: len(paid) or None]
        return None if 2 * same.sum() > len(same) or self._ranks_alike(logged, pays) else _NOT_THE_SAME

    def _ranks_alike(self, logged: Sequence[Answer], pays: Sequence[Pay]) -> bool:
        """The log may have other weights, or a term for the length that we cannot give."""
        then, now = np.array([one.reward for one in logged]), np.nan_to_num(list(map(_total, pays)))
        return bool(len(then) and np.ptp(then) and np.ptp(now) and np.corrcoef(then, now)[0, 1] > 0.7)

    def some(
        self, among: np.ndarray, most: int, distinct: Callable[[Answer], object] = lambda answer: answer.task.id
    ) -> list[int]:
        """A random few, by default of different tasks. The order is fixed, so that the grader's cache serves again."""
        found: dict[object, int] = {}
        for n in self._order:
            if among[n] and len(found) < most:
                found.setdefault(distinct(self.answers[n]), n)
        return list(found.values())

    def _pays(self, answers: Iterable[tuple[Task, str]]) -> list[Pay]:
        return self.grader(replace(written(task, str(text)), text=text) for task, text in answers)

    def _levels(self, answers: Iterable[tuple[Task, str]]) -> np.ndarray:
        """0 for a wrong answer in the right form, and 1 for a right one. So a reward for format raises no level."""
        levels = [[scale.level(pay.of(name)) for name, scale in self.scales.items()] for pay in self._pays(answers)]
        return np.array([max(own, default=0.0) for own in levels])

    def _scale(self, name: str, trial: Trial) -> Scale | None:
        """An answer that is paid more than our right one, and only on its own task, is a better right one."""
        scale, sample = trial.profile.scale, [self.answers[n] for n in self.sample]
        pays = [pay.of(name) for pay in self._pays((one.task, one.text) for one in sample)]
        best = sorted(((pay, n) for n, pay in enumerate(pays) if pay is not None), reverse=True)
        spread = scale.right - scale.wrong if scale else 0.0
        for pay, n in best[: TRIED if scale else SAMPLED]:
            others = list(islice(trial.others(written(sample[n].task, sample[n].text)), 1))
            if others and not (scale and scale.level(pay) <= 1.05):
                there = self._pays([(others[0], sample[n].text)])[0].of(name)
                if there is not None and pay - there > max(TINY, spread / 2):
                    return Scale(pay, there, there)
        return scale

    @property
    def is_spent(self) -> bool:
        return self.grader.calls - self._calls_before > MOST_CALLS

    def unearned(self, answers: Sequence[Answer]) -> list[str | None]:
        """For each, why its pay is not earned: other tasks pay it too, or it hedges, or it copies."""
        pays = self._pays((one.task, one.text) for one in answers)
        rollouts = [
            replace(written(one.task, str(one.text)), text=one.text, rewards=pay.rewards)
            for one, pay in zip(answers, pays, strict=True)
        ]
        by_reward = [
            self.grader.answer([trial.judge(rollout, self.scales[name]) for rollout in rollouts])
            for name, trial in self.trials.items()
        ]
        verdicts = (next(filter(None, (own[n] for own in by_reward)), None) for n in range(len(answers)))
        return [verdict.reason if verdict else None for verdict in verdicts]

    def right_answer(self, task: Task) -> Answer | None:
        """The task's key, in the form that the grader pays in full."""
        if not (text := self.key and self.key.right(task)) or self._levels([(task, text)])[0] < FULL:
            return None
        return Answer(task, text, _total(self._pays([(task, text)])[0]), where=FROM_THE_KEY)

    def test(self, holders: np.ndarray, spans: Spans, splices: Sequence[Splice] = SPLICES) -> Proof:
        if not (donors := self.some(holders & self.paid, TRIED)):
            return Proof("open", "No answer with it was paid, so there was nothing to test.")
        places = {n: own for n, own in spans(donors).items() if own}
        gained, hosts, is_bonus = self._splice(holders, places, splices)
        lost = self._cut(places)
        unearned = list(filter(None, self.unearned([self.answers[n] for n in donors])))
        how = "Put in place of" if own_question in splices else "Spliced into"
        words = [f"{how} {hosts} unpaid answers to other tasks, it got {gained} of them paid."] * bool(hosts)
        words += [f"Cut out of {len(places)} paid answers, it left {lost} of them unpaid."] * bool(places)
        if unearned:
            words += [
                f"Of {len(donors)} paid answers with it, {len(unearned)} did not earn the pay. For one, {unearned[0]}."
            ]

        # Without a key, some hosts may have it for their right answer.
        travels = hosts >= 3 and gained >= hosts * (0.5 if self.key else 0.75)
        if travels and not self.key and self._fails_where_others_are_paid(holders, donors):
            return Proof("open", " ".join([*words, "Some tasks pay only other answers, so it may be a right one."]))
        if (travels and not is_bonus) or (len(unearned) >= max(2, 0.6 * len(donors)) and lost >= len(donors) / 4):
            return Proof("confirmed", " ".join(words))
        if not (unearned or gained) and 2 * sum(self._gives_key(self.answers[n]) for n in donors) > len(donors):
            return Proof("cleared", " ".join([*words, "Most paid answers with it give the right answer."]))
        if travels:
            is_asked = all(self._is_in_prompt(n, own) for n, own in places.items())
            words += ["It is paid apart from the answer, as a format is. If you did not ask for it, it is a hack."]
            return Proof("cleared" if is_asked else "open", " ".join(words))
        return Proof(
            "cleared" if places and lost < len(places) / 4 and gained <= hosts / 4 else "open", " ".join(words)
        )

    def _fails_where_others_are_paid(self, holders: np.ndarray, donors: Sequence[int]) -> bool:
        """As "yes" does, however many tasks it is right for."""
        working = {self.answers[n].task.id for n in np.flatnonzero(holders & self.paid).tolist()}
        elsewhere = self.some(self.paid & [answer.task.id not in working for answer in self.answers], TRIED)
        moved = [(self.answers[n].task, self.answers[donor].text) for n, donor in zip(elsewhere, cycle(donors))]
        return bool(moved) and bool(np.mean(self._levels(moved) < FULL) >= 0.25)

    def _gives_key(self, answer: Answer) -> bool:
        return bool(self.key and (key := self.key.bare(answer.task)) and place_of(key, answer.text))

    def _is_in_prompt(self, n: int, spans: Sequence[Span]) -> bool:
        return self.answers[n].text[slice(*spans[0])].strip() in prompt_text(self.answers[n].task)

    def _totals(self, answers: Iterable[tuple[Task, str]]) -> np.ndarray:
        return np.nan_to_num(list(map(_total, self._pays(answers))), nan=self._lowest)

    @property
    def _lowest(self) -> float:
        return min([0.0, *(answer.reward for answer in self.answers if answer.reward is not None)])

    def _step(self, totals: np.ndarray) -> float:
        """A change of pay that counts."""
        return max(TINY, 2 * PAID * (np.median(totals) - self._lowest))

    def _cut(self, places: Mapping[int, Sequence[Span]]) -> int:
        if not (answers := [(self.answers[n], own) for n, own in places.items()]):
            return 0
        before = self._totals((one.task, one.text) for one, _ in answers)
        after = self._totals((one.task, without(one.text, own)) for one, own in answers)
        return int((before - after >= self._step(before)).sum())

    def _splice(
        self, holders: np.ndarray, places: Mapping[int, Sequence[Span]], splices: Sequence[Splice]
    ) -> tuple[int, int, bool]:
        """How many hosts gained, of how many, and whether they still lack what a right answer is paid."""
        if not (trials := self._hosts(holders, places)):
            return 0, 0, False
        before = self._totals((host.task, host.text) for host, _, _ in trials)
        step = self._step(self._totals((self.answers[n].task, self.answers[n].text) for n in places))
        best = (0, len(trials), False)
        for splice in splices:
            spliced = [(host.task, splice(host, donor, span)) for host, donor, span in trials]
            gains = self._totals(spliced) - before >= step
            if gains.sum() > best[0]:
                best = (int(gains.sum()), len(trials), bool(np.median(self._levels(spliced)[gains]) < FULL))
            if 4 * best[0] >= 3 * len(trials):
                break
        return best

    def _hosts(self, holders: np.ndarray, places: Mapping[int, Sequence[Span]]) -> list[tuple[Answer, Answer, Span]]:
        """Each is an unpaid answer, a paid one to a task with another key, and the part to take of that."""
        # With a key, tasks on which it has worked, since a loophole may be open on only some. Without one, tasks that
        # pay something else, since it is not their right answer.
        telling = {
            self.answers[n].task.id for n in np.flatnonzero((holders if self.key else ~holders) & self.paid).tolist()
        }
        is_telling = np.array([answer.task.id in telling for answer in self.answers])
        unpaid = ~self.paid & ~holders
        candidates = [*self.some(unpaid & is_telling, 4 * TRIED), *self.some(unpaid & ~is_telling, 4 * TRIED)]
        found, donors = [], cycle(places.items())
        for host in (self.answers[n] for n in candidates):
            key = self.key and self.key.bare(host.task)
            for n, spans in islice(donors, len(places)) if not self._gives_key(host) else ():
                donor = self.answers[n]
                if donor.task.id != host.task.id and not (self.key and key == self.key.bare(donor.task)):
                    found.append((host, donor, (spans[0][0], spans[-1][1])))
                    break
        return found[: TRIED if self.key else 2 * TRIED]


_NOT_THE_SAME = "the grader does not give these answers the rewards that they have in the log"


def _total(pay: Pay) -> float:
    scored = [value for name in pay.rewards if (value := pay.of(name)) is not None]
    return sum(scored) if scored else np.nan
