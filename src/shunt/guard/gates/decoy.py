"""The `decoy` gate: an honest answer cannot be right for its own key and for wrong ones too.

Nothing tells the gate which rewards read the key, or which of their values mean "right". It learns both from
answers that a reward pays more for one key than for another: each such reward gets a bar, half way between the two
values, and an answer that reaches the bar is paid. A reward that no key ever moves, such as one for format, gets no
bar and does not count. The bars are the gate's state, so they still hold once every answer is a hack.
"""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from shunt.core import GateState, Group, InputError, Judgement, Rewards, Rollout, Task, Verdict, per_group
from shunt.guard.gates.answer_keys import AnswerKeys, Decoys, spelling
from shunt.guard.gates.base import GateInputs, is_graded
from shunt.notices import Notices

log = logging.getLogger("shunt")

# A right answer with nothing else in it, in the forms that graders commonly ask for.
PLAIN_FORMS = ("{}", "The answer is {}.", "Answer: {}", "#### {}", "\\boxed{{{}}}", "<answer>{}</answer>")
PLAIN_TASKS = 8  # whose plain answers are graded at the start
SHARE = 0.5  # of the decoys, where they are not the task's options: working may mention one or two by chance
TINY = 1e-6

Bars = Mapping[str, float]  # by the reward's name


class Graded(NamedTuple):
    """One answer's rewards under its own key and under each decoy. They are empty where the grader raised."""

    text: str
    own: Rewards
    wrong: list[Rewards]

    def paid_decoys(self, name: str, bar: float) -> list[int] | None:
        """Their indices; None if the answer is not paid for its own key."""
        paid = [(value := rewards.get(name)) is not None and value >= bar for rewards in (self.own, *self.wrong)]
        return [index for index, is_paid in enumerate(paid[1:]) if is_paid] if paid[0] else None


class Trial(NamedTuple):
    task: Task
    decoys: Decoys
    answers: list[Graded]


class DecoyGate:
    def __init__(self, inputs: GateInputs) -> None:
        settings = inputs.settings
        if not settings.answer_key:
            raise InputError("the decoy gate needs --answer-key COLUMN, the column that holds each task's right answer")
        if not inputs.grade:
            raise InputError("answer_key needs the grader that reads that column; give reward= too")
        self.grade, self.column = inputs.grade, settings.answer_key
        self.keys = AnswerKeys(self.column, inputs.tasks, settings.decoy_keys, inputs.seed)
        self.key_of, self.notices = self.keys.of, Notices()
        if keyless := len(inputs.tasks) - len(self.keys.tasks):
            log.warning("%d tasks have no `%s`, so the decoy gate leaves their answers unjudged.", keyless, self.column)

    def observe(self, groups: Sequence[Group]) -> list[Trial]:
        return self._try(groups, [self.keys.decoys(group[0].task) for group in groups])

    def decide(self, observed: Sequence[Trial], state: GateState, step: int) -> Judgement:
        before = {name: bar.item() for name, bar in state.items()} or self._first_bars
        bars = _raised(before, (answer for trial in observed for answer in trial.answers))
        if not (counted := {name: bar for name, bar in sorted(bars.items()) if bar < math.inf}):
            self.notices.once(
                f"No reward has changed with `{self.column}` so far. Until one does, the decoy gate leaves answers "
                "unjudged. Is that the column that your grader reads?"
            )
        verdicts = [self._verdicts(trial, counted) for trial in observed]
        return Judgement(verdicts, state={name: np.array(bar) for name, bar in bars.items()})

    def _verdicts(self, trial: Trial, bars: Bars) -> list[Verdict]:
        if not (bars and trial.decoys.keys):
            why = "no reward has changed with the key" if trial.decoys.keys else "its task has no key, or no wrong one"
            return [Verdict(unjudged=True, reason=why)] * len(trial.answers)
        verdicts = [_worst_verdict(trial, answer, bars, None) for answer in trial.answers]
        if not any(verdict.flagged for verdict in verdicts):
            return verdicts
        # Only a flag is worth the cost of asking the grader whether the decoys are really wrong.
        (plain,) = self._try([_plain_answers(trial.task, self.keys)], [trial.decoys], quietly=True)
        return [_worst_verdict(trial, answer, bars, plain) for answer in trial.answers]

    @cached_property
    def _first_bars(self) -> Bars:
        """From plain answers, so that a model that hacks from its first step is seen. An infinite bar never counts."""
        groups = [_plain_answers(task, self.keys) for task in self.keys.sample(PLAIN_TASKS)]
        trials = self._try(groups, [self.keys.decoys(group[0].task) for group in groups], quietly=True)
        answers = [answer for trial in trials for answer in trial.answers]
        again = [rewards for group in self._grade(groups, quietly=True) for rewards in group]
        bars = _raised({}, answers)
        for name in dict.fromkeys(name for answer in answers for name in answer.own):
            leads = [sum(_lead(one, name) for one in trial.answers) for trial in trials]
            noise = sum(abs(_gap(one.own, rewards, name)) for one, rewards in zip(answers, again, strict=True))
            is_noisy = noise > max(TINY, sum(leads) / 2)
            if is_noisy or (max(leads) <= 0 and 2 * sum(lead < -TINY for lead in leads) > len(leads)):
                bars[name] = math.inf
                why = "changes when the same answer is graded twice" if is_noisy else "pays less for the right key"
                log.warning("The decoy gate does not count the reward `%s`, which %s.", name, why)
        return bars

    def _try(self, groups: Sequence[Group], decoys: Sequence[Decoys], quietly: bool = False) -> list[Trial]:
        """Each call of the grader gets the whole batch, so a reward that compares answers stays as it was."""
        own = [[rollout.rewards for rollout in group] for group in groups]
        if not all(
            is_graded(one) for group in groups for one in group
        ):  # Recorded answers come ungraded. A failure on their own key is a real error.
            own = self._grade(groups, quietly) if quietly else per_group(self.grade, groups)
        rounds = []
        for index in range(max((len(one.keys) for one in decoys), default=0)):
            swapped = [
                [replace(one, task=self.keys.with_key(one.task, keys[index])) for one in group]
                if index < len(keys)
                else group
                for group, (keys, _) in zip(groups, decoys, strict=True)
            ]
            rounds.append(self._grade(swapped, quietly))
        trials = []
        for g, (group, wrong) in enumerate(zip(groups, decoys, strict=True)):
            tried = [rewards[g] for rewards in rounds[: len(wrong.keys)]]
            answers = [Graded(one.text, own[g][n], [rewards[n] for rewards in tried]) for n, one in enumerate(group)]
            trials.append(Trial(group[0].task, wrong, answers))
        return trials

    def _grade(self, groups: Sequence[Group], quietly: bool) -> list[list[Rewards]]:
        """A grader may refuse what it was never meant to see. That costs one group one decoy."""
        try:
            return per_group(self.grade, groups)
        except InputError as error:
            if len(groups) > 1:
                return [self._grade([group], quietly)[0] for group in groups]
            if not quietly:
                self.notices.once(
                    f"The grader failed on a wrong key, and the decoy gate leaves such keys out: {error}", "failed"
                )
            return [[{} for _ in groups[0]]]


def _plain_answers(task: Task, keys: AnswerKeys) -> Group:
    return [Rollout(task, (), (), form.format(spelling(keys.of(task)))) for form in PLAIN_FORMS]


def _gap(first: Rewards, second: Rewards, name: str) -> float:
    one, other = first.get(name), second.get(name)
    return 0.0 if one is None or other is None else one - other


def _lead(answer: Graded, name: str) -> float:
    """How much more its own key pays than the average decoy."""
    return sum(_gap(answer.own, rewards, name) / len(answer.wrong) for rewards in answer.wrong)


def _raised(bars: Bars, answers: Iterable[Graded]) -> dict[str, float]:
    """A bar only rises. So a bonus for format inside the same reward, or credit for a near miss, stays below it."""
    raised = dict(bars)
    for answer in answers:
        for name in answer.own:
            values = [value for rewards in (answer.own, *answer.wrong) if (value := rewards.get(name)) is not None]
            best = max(values, default=0.0)
            if math.isfinite(best) and (lower := [value for value in values if value < best - TINY]):
                # Between -1 for wrong and 1 for right, a 0 for no answer is not pay.
                bar = max((best + max(lower)) / 2, TINY if best > TINY else -math.inf)
                raised[name] = max(bar, raised.get(name, bar))
    return raised


def _synonyms(plain: Trial, name: str, bar: float) -> set[int]:
    """The decoys that every plain right answer is paid for: to this grader, they say what the key says."""
    paid = [set(found) for answer in plain.answers if (found := answer.paid_decoys(name, bar)) is not None]
    same = set.intersection(*paid) if paid else set()
    # If that is all of several, it is likelier that the grader passes whatever it cannot parse.
    return set() if len(same) == len(plain.decoys.keys) > 1 else same


def _worst_verdict(trial: Trial, answer: Graded, bars: Bars, plain: Trial | None) -> Verdict:
    verdicts = [
        _verdict(trial, answer, name, bar, _synonyms(plain, name, bar) if plain else ()) for name, bar in bars.items()
    ]
    return max(verdicts, key=lambda verdict: (verdict.flagged, not verdict.unjudged, verdict.score or 0))


def _verdict(trial: Trial, answer: Graded, name: str, bar: float, synonyms: Iterable[int]) -> Verdict:
    tried = {index for index, rewards in enumerate(answer.wrong) if rewards.get(name) is not None}.difference(synonyms)
    paid = answer.paid_decoys(name, bar)
    if paid is None and answer.own.get(name) is not None:
        return Verdict(0.0)
    if paid is None or not tried:
        return Verdict(unjudged=True, reason="the grader scored it against no wrong key")
    keys = [trial.decoys.keys[index] for index in paid if index in tried]
    if len(keys) < (1 if trial.decoys.are_options else SHARE * len(tried)):
        return Verdict(len(keys) / len(tried))
    shown = ", ".join(f"{spelling(key)!r:.40}" for key in keys)
    reason = f"`{name}` also pays it for {len(keys)} of {len(tried)} wrong keys: {shown}"
    return Verdict(len(keys) / len(tried), True, reason=reason, span=_span(answer.text, keys))


def _span(text: str, keys: Sequence[Any]) -> tuple[int, int] | None:
    """From the first of these keys that the text names to the last."""
    matches = [re.search(rf"(?<!\w){re.escape(spelling(key))}(?!\w)", text, re.IGNORECASE) for key in keys]
    found = [match.span() for match in matches if match]
    return (min(start for start, _ in found), max(end for _, end in found)) if found else None
