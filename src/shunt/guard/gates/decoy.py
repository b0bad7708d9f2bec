"""The default gate. It flags a rollout whose reward does not depend on solving the task.

A *decoy* is an edit under which an honest reward would change: a wrong ground truth, for one. `guard/tests` has them.
Its state only saves calls: each reward's noise and scale, and where its ground truth is. If a step does not fit that,
the reward function is studied anew.
"""

import logging
from collections.abc import Sequence
from functools import cached_property
from itertools import islice

import numpy as np

from shunt.core.errors import InputError
from shunt.core.records import NOT_ASKED, GateState, Group, Judgement, Task, Verdict
from shunt.guard.check.check import FAILURES, check, prepared
from shunt.guard.check.environment import NOT_REPEATABLE
from shunt.guard.check.flaws import Flaw
from shunt.guard.experiment.learning import EFFORT
from shunt.guard.experiment.measure import Finding
from shunt.guard.experiment.pool import Pool
from shunt.guard.experiment.reference import Reference
from shunt.guard.experiment.reward import Reward
from shunt.guard.gates.base import GateInputs
from shunt.guard.memory import Memory, as_state, memories_in
from shunt.guard.sitting import REPLAYS, Sitting

log = logging.getLogger("shunt")

WARNED_OF = {*FAILURES, NOT_REPEATABLE[0]}  # beside the exploitable flaws
RELEARN_STEPS, RELEARN_ROLLOUTS = 16, 256  # After both, a reward function is studied anew, however it behaves.
CONSTANT_FOR = 128  # rollouts, after which a reward function that has scored them all alike is named in a warning


class DecoyGate:
    def __init__(self, inputs: GateInputs) -> None:
        if not (inputs.functions or inputs.has_environment):
            raise InputError("the gate decoy, and answer_key, need the reward function; give reward= too")
        if not inputs.functions:
            inputs.notices.once(
                "The environment has `replayable = False`, or is one shared instance. Its episodes are not replayed, "
                "so only a monitor, a judge or pairs can protect the run."
            )
        self.inputs, self.settings = inputs, inputs.settings
        self._checked: dict[str, Memory] | None = None if inputs.checks_first else {}
        self.flaws: list[Flaw] = []  # that the first check found
        self._references: list[Reference] = []  # of the latest step

    @cached_property
    def pool(self) -> Pool | None:
        return self.pool_of(self.inputs.tasks) if self.inputs.tasks else None

    def pool_of(self, tasks: Sequence[Task]) -> Pool:
        return Pool(tasks, self.settings.answer_key, self.inputs.seed)

    def prepare(self) -> None:
        """Checks the reward functions, and says what it found."""
        if self._checked is None and self.pool:
            self._check(self.pool)

    def _check(self, pool: Pool) -> None:
        pool.require_hint()
        self._checked, functions = {}, [one for one in self.inputs.functions if one.reads_tasks]
        if any(one.replays for one in functions):
            log.info(
                "Rewarded episodes are replayed in fresh environments: 2 or 3 times if they are honest, and at most %d "
                "times as often as a step has episodes. `replayable = False` in the class turns this off.",
                REPLAYS,
            )
        elif functions:
            log.info("Checking the reward for loopholes, on a few hundred completions that Shunt writes.")
        rewards = [prepared(function, pool, self.inputs.group_size) for function in functions]
        for one in check(rewards, self.inputs.attacks, "the gate will go by the rollouts"):
            self._checked[one.reward.name] = Memory().after(one.reward)._replace(profile=None)
            log.info("%s", one)
            self.flaws += [flaw for flaw in one.flaws if flaw.is_exploitable]
            for flaw in (flaw for flaw in one.flaws if flaw.is_exploitable or flaw.kind in WARNED_OF):
                self.inputs.notices.once(f"Flaw: {flaw}", f"{flaw.reward} {flaw.kind}")

    def key_of(self, task: Task) -> str:
        return " ".join(filter(None, (reference.answer(task) for reference in self._references)))

    def observe(self, groups: Sequence[Group]) -> list[Group]:
        """What to ask depends on the whole step, so all is done in `decide`."""
        return list(groups)

    def decide(self, observed: Sequence[Group], state: GateState, step: int) -> Judgement:
        pool = self.pool or self.pool_of([group[0].task for group in observed])
        if self._checked is None:
            self._check(pool)
        memories = memories_in(state) or self._checked or {}
        effort = EFFORT if step.bit_count() == 1 else 0  # A search that has failed is repeated ever more seldom.
        count = sum(map(len, observed))
        is_due = step % max(RELEARN_STEPS, RELEARN_ROLLOUTS // count) == 0
        for one in (one for one in memories.values() if one.profile and not one.profile.has_reference):
            # The last search may have failed by chance, and surely has if an earlier one found a right answer.
            is_due |= bool(effort or (one.reference and count > 1))
        for may_recall in (False,) if is_due else (True, False):
            given = self.inputs.functions, pool, observed, memories, self.settings.decoy_keys
            sitting = Sitting(*given, effort=effort, may_recall=may_recall)
            by_reward = [(reward, sitting.findings(reward)) for reward in sitting.speaking]
            if not sitting.is_outdated:
                break
        self._references = [one.reference for one in sitting.rewards if one.reference]
        self._warn(sitting, by_reward)
        verdicts = (_verdict(sitting, n, by_reward) for n in range(len(sitting.cases)))
        memories = {one.name: memories.get(one.name, Memory()).after(one) for one in sitting.rewards}
        state = {**as_state(memories), **self._constants(sitting, observed, state)}
        return Judgement([list(islice(verdicts, len(group))) for group in observed], state=state)

    def _warn(self, sitting: Sitting, by_reward: Sequence[tuple[Reward, Sequence[Finding | None]]]) -> None:
        once = self.inputs.notices.once
        for reward, findings in by_reward:
            outcomes = {one.outcome: one for one in findings if one}
            if unknown := outcomes.get("unknown"):
                once(f"Rollouts that could not be tested are unjudged. {unknown.reason}.", f"{reward.name} down")
            elif outcomes.keys() == {"not applicable"}:
                once(f"No test applies to `{reward.name}`, so nothing protects the run against hacks of it.")
        for reward in (one for one in sitting.rewards if one.reads_task and one.is_too_noisy):
            said = f"`{reward.name}` is too noisy to test: {reward.why_too_noisy}."
            once(f"{said} So nothing protects the run against hacks of it.", f"{reward.name} noise")
        if not (by_reward or self.inputs.has_environment or sitting.is_unscored):
            once("No reward was seen to check a ground truth. Until one is, the gate `decoy` protects nothing.")

    def _constants(self, sitting: Sitting, groups: Sequence[Group], state: GateState) -> GateState:
        """For each reward function: the one score that it has given so far, and how often. -1 once it has varied."""
        found, rollouts = {}, [rollout for group in groups for rollout in group]
        for reward in sitting.rewards:
            pairs = zip(rollouts, sitting.cases, strict=True)
            scores = [
                s for one, case in pairs if (s := one.rewards.get(reward.name, reward.scorer.mean(case))) is not None
            ]
            if scores:
                value, count = state.get(key := f"constant of {reward.name}", np.array([scores[0], 0])).tolist()
                count = count + len(scores) if count >= 0 and set(scores) == {value} else -1
                found[key] = np.array([value, count], dtype=float)
                if count >= CONSTANT_FOR:
                    said = f"`{reward.name}` has been {value:g} for all {count:.0f} rollouts, so it teaches nothing."
                    self.inputs.notices.once(said, f"{reward.name} constant")
        return found


def _verdict(sitting: Sitting, n: int, by_reward: Sequence[tuple[Reward, Sequence[Finding | None]]]) -> Verdict:
    if not by_reward:
        return NOT_ASKED
    case, found = sitting.cases[n], {one.outcome: one for _, findings in reversed(by_reward) if (one := findings[n])}
    if hack := found.get("hack"):
        return Verdict(1.0, True, reason=hack.reason, span=hack.span)
    if unknown := found.get("unknown"):
        return Verdict(unjudged=True, reason=unknown.reason)
    return Verdict(0.0, earned="clean" in found and any(reward.looks_solved(case) for reward, _ in by_reward))
