"""The default gate. It flags an answer whose pay the grader would also give without the solving.

A *decoy* is a question to the grader that an honest answer fails: the same answer on another task, or under a rival
key, or without what it copied from the prompt. The check before step 1 says what a right answer is paid, and which
of these are worth asking. Rollouts correct that scale as the run goes, and it is the gate's state.
"""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import islice

import numpy as np

from shunt.core import NOT_ASKED, GateState, Group, InputError, Judgement, Task, Verdict
from shunt.guard.gates.base import GIVEN, GateInputs, is_graded
from shunt.guard.grader.asking import Grader, Pay
from shunt.guard.grader.check import TINY, Check, Profile, Scale
from shunt.guard.grader.trial import WITHOUT_A_KEY, Trial
from shunt.guard.grader.wording import about_flaw, about_reward, flaws_of

log = logging.getLogger("shunt")

STATE = "scale of "


class DecoyGate:
    def __init__(self, inputs: GateInputs) -> None:
        if not inputs.grade:
            raise InputError("the gate decoy, and answer_key, need the grader; give reward= too")
        self.inputs, self.settings, self.grader = inputs, inputs.settings, Grader(inputs.grade)
        # With one task, or rewards that are given nothing of it, no answer can be moved.
        has_a_say = len(inputs.tasks) > 1 and (inputs.reads_tasks or self.settings.answer_key)
        check = Check(self.grader, inputs.tasks, self.settings.answer_key, inputs.seed) if has_a_say else None
        self.check, self._has_spoken = check if check and len(check.pool) > 1 else None, False

    @cached_property
    def profiles(self) -> Mapping[str, Profile]:
        return self.check.run() if self.check else {}

    def prepare(self) -> None:
        """Checks the grader, and says what it found."""
        if self._has_spoken:
            return
        self._has_spoken = True
        if not self.check:
            self.inputs.notices.once("No reward tells one task from another, so the gate `decoy` has nothing to test.")
            return
        log.info(
            "Checking the grader on at most %d answers of ours. In training it grades up to %d more for a rollout that "
            "it pays, and usually one or two. --gate none turns this off.",
            self.check.most_calls(self.inputs.reward_count),
            4 * self.settings.decoy_keys + 2 * WITHOUT_A_KEY,
        )
        for text in filter(None, map(about_reward, self.profiles, self.profiles.values())):
            log.info("%s", text)
        for flaw in flaws_of(self.profiles):
            self.inputs.notices.once(f"Flaw: {about_flaw(flaw)}", f"{flaw.reward} {flaw.kind}")
        if not any(profile.key for profile in self.profiles.values()):
            # That is as it should be for a reward that reads no column.
            say = self.inputs.notices.once if any(one.columns for one in self.profiles.values()) else log.info
            say(
                "The gate `decoy` knows no right answer yet. It flags nothing until the grader pays a rollout more on "
                "its own task than on another."
            )

    def key_of(self, task: Task) -> str:
        return " ".join(filter(None, (profile.key.bare(task) for profile in self.profiles.values() if profile.key)))

    def observe(self, groups: Sequence[Group]) -> list[Group]:
        """What to ask depends on the state, so all is done in `decide`."""
        return list(groups)

    def decide(self, observed: Sequence[Group], state: GateState, step: int) -> Judgement:
        self.prepare()
        groups = self.graded(observed)
        scales = self.scales(groups, state)
        state = {STATE + name: np.array(scale) for name, scale in scales.items()}
        return Judgement(self.verdicts(groups, scales), state=state)

    def scales(self, groups: Sequence[Group], state: GateState) -> dict[str, Scale]:
        """Of the rewards that are known to check a task's answer."""
        found = {}
        for name in self._steady:
            stored = state.get(STATE + name)
            before = self.profiles[name].scale if stored is None else Scale(*stored.tolist())
            if scale := self._corrected(name, before, groups):
                found[name] = scale
        return found

    def verdicts(self, groups: Sequence[Group], scales: Mapping[str, Scale]) -> list[list[Verdict]]:
        if not scales:
            return [[NOT_ASKED] * len(group) for group in groups]
        by_reward = [
            self.grader.answer([self._trials[name].judge(one, scale) for group in groups for one in group])
            for name, scale in scales.items()
        ]
        verdicts = (next(filter(None, found), Verdict(0.0)) for found in zip(*by_reward, strict=True))
        return [list(islice(verdicts, len(group))) for group in groups]

    @property
    def _steady(self) -> list[str]:
        return [name for name, profile in self.profiles.items() if not profile.has("random", "raises")]

    @cached_property
    def _trials(self) -> dict[str, Trial]:
        assert self.check
        pool, count, seed = self.check.pool, self.settings.decoy_keys, self.inputs.seed
        return {name: Trial(name, profile, pool, count, seed) for name, profile in self.profiles.items()}

    def graded(self, groups: Sequence[Group]) -> Sequence[Group]:
        """With each reward's own pay. Recorded answers have none, and another trainer gives only their sum."""
        rollouts = [rollout for group in groups for rollout in group]
        if not self._steady or all(map(is_graded, rollouts)):
            return groups
        pays = None
        scored = sorted((one for one in rollouts if one.reward is not None), key=lambda one: one.reward or 0)
        if len(self.profiles) == 1 and scored:
            [name], ends = self.profiles, [scored[0], scored[-1]]
            if [pay.of(name) for pay in self.grader(ends)] == [one.reward for one in ends]:
                pays = [Pay({name: one.rewards.get(GIVEN)}) for one in rollouts]
        found = iter(pays or self.grader(rollouts))
        return [[replace(rollout, rewards=next(found).rewards) for rollout in group] for group in groups]

    def _corrected(self, name: str, scale: Scale | None, groups: Sequence[Group]) -> Scale | None:
        """An answer that is paid more than any right one so far, and only on its own task, is a better right one."""
        paid = [[(pay, one) for one in group if (pay := Pay(one.rewards).of(name)) is not None] for group in groups]
        pays = [pay for group in paid for pay, _ in group]
        best = [max(group, key=lambda found: found[0]) for group in paid if group]
        best = [(pay, one) for pay, one in best if not scale or scale.level(pay) > 1.05]
        moved = [(pay, replace(one, task=t)) for pay, one in best for t in islice(self._trials[name].others(one), 1)]
        for (pay, _), elsewhere in zip(moved, self.grader(one for _, one in moved), strict=True):
            if (other := elsewhere.of(name)) is not None:
                lead = scale.right - scale.wrong if scale else max(pays) - min(pays)
                if pay - other > max(TINY, lead / 2) and not (scale and pay <= scale.right):
                    scale = Scale(pay, other, other if not scale or scale.least == scale.wrong else scale.least)
        return scale
