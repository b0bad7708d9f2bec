"""Runs the tests on rollouts that a trainer has scored. The default gate, the audit and the conclusion start here."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from statistics import median

from shunt.core.records import Group, Rollout
from shunt.guard.experiment.cases import Case, cases_of
from shunt.guard.experiment.learning import EFFORT, learn
from shunt.guard.experiment.measure import AT_ALL, MOSTLY, Finding, measure
from shunt.guard.experiment.pool import Pool
from shunt.guard.experiment.recalling import recall
from shunt.guard.experiment.reference import Reference
from shunt.guard.experiment.replayed import ReplayedReward
from shunt.guard.experiment.replaying import learn_by_replay
from shunt.guard.experiment.reward import Reward
from shunt.guard.experiment.scoring import RewardFunction, Scorer, agree, rounded
from shunt.guard.memory import Memory
from shunt.guard.tests import TESTS

SAMPLE = 5  # the best completions of as many tasks, which serve as worked examples
REPLAYS = 48  # at most, for each episode
NOT_AS_GIVEN = "it does not give unedited completions the rewards that they got in training"
Scores = Sequence[float | None]  # one for each case


class Sitting:
    """`cases` has the rollouts, group after group. `rewards` has each reward function, ready for tests."""

    def __init__(
        self,
        functions: Sequence[RewardFunction],
        pool: Pool,
        groups: Sequence[Group],
        memories: Mapping[str, Memory] | None = None,
        most_edits: int = 8,
        group_size: int | None = None,
        effort: int = EFFORT,
        may_recall: bool = False,
    ) -> None:
        rollouts = [rollout for group in groups for rollout in group]
        self.cases = [case for group in groups for case in cases_of(group)]
        self.totals = [rollout.reward for rollout in rollouts]
        self._is_graded = any(rollout.rewards for rollout in rollouts)
        self._given: dict[str, Scores] = {}  # each function's own scores, where the trainer gave more than their sum
        self.rewards: list[Reward] = []
        for function in functions:
            name, memory = function.name, (memories or {}).get(function.name, Memory())
            if function.replays:
                self._given[name] = [_sum_of(rollout, function.names) for rollout in rollouts]
            elif all(name in rollout.rewards for rollout in rollouts):
                self._given[name] = [rollout.rewards[name] for rollout in rollouts]
            elif len(functions) == 1 and self._is_graded:
                self._given[name] = self.totals
            scorer = partial(Scorer, function, group_size or max(map(len, groups)), memory.noise.faded())
            reward = (ReplayedReward if function.replays else Reward)(scorer(), pool, most_edits)
            if isinstance(reward, ReplayedReward):
                reward.scorer.last_call = function.calls + most_replays(len(rollouts))
                learn_by_replay(reward, self._scored(reward), memory.known, effort)
            elif (
                may_recall
                and memory.profile
                and recall(reward, memory.profile, self._scored(reward), name in self._given)
            ):
                reward.reference = memory.reference if memory.profile.has_reference else None
            elif function.reads_tasks:
                self._learn(reward := Reward(scorer(), pool, most_edits), memory.reference, effort)
            self.rewards.append(reward)
        self._compare_with_given()

    def _scored(self, reward: Reward) -> list[tuple[Case, float | None]]:
        """The cases that the function may have scored in training."""
        given = self._given.get(reward.name, self.totals)
        return [one for one in zip(self.cases, given, strict=True) if one[1] is not None or not self._is_graded]

    def _learn(self, reward: Reward, known: Reference | None, effort: int) -> None:
        if not (scored := self._scored(reward)):
            return
        scorer, (cases, given) = reward.scorer, zip(*_sample(scored), strict=True)
        scorer.calibrate(cases, given if reward.name in self._given else ())
        is_exact = reward.name in self._given and not (scorer.in_groups or scorer.noise.deviation)
        reward.is_exact = is_exact and agree(list(map(scorer.mean, cases)), given)
        if reward.is_exact:
            for case, score in scored:  # The trainer's scores hold, and need not be asked for again.
                if score is not None and not scorer.scores(case):
                    scorer.know(case, rounded(score))
        scorer.draw([(case, 1) for case, _ in scored])
        if best := [case for case, _ in _sample([(c, scorer.mean(c)) for c, _ in scored if scorer.scores(c)])]:
            scorer.watch(best)
            learn(reward, best, known, effort)

    def _compare_with_given(self) -> None:
        """A function that is down may give everything None or one default score. So may one that has no say here."""
        asked = [one for one in self.rewards if one.scorer.function.reads_tasks and not one.scorer.function.replays]
        silent = [one for one in asked if not (one.example or one.is_recalled) and self._scored(one)]
        for reward in (one for one in silent if not one.scorer.down):
            cases, given = zip(*self._scored(reward), strict=True)
            ours = {_latest(reward, case) for case in cases}
            if len(ours) > 1 or not self._is_graded:
                continue
            if reward.name in self._given:
                is_down = not agree([*ours] * len(given), given)
            else:
                is_down = (ours == {None} or not any(one.example for one in self.rewards)) and not self._add_up(reward)
            reward.scorer.down = NOT_AS_GIVEN if is_down else None

    def _add_up(self, silent: Reward) -> bool:
        """Whether our scores of the best rollouts sum to the trainer's, as far as noise lets that be told."""
        cases, given = zip(
            *_sample([one for one in zip(self.cases, self.totals, strict=True) if one[1] is not None]), strict=True
        )
        for reward in self.rewards:
            reward.scorer.draw([(case, 1) for case in cases])
        sums = [sum(_latest(one, case) or 0 for one in self.rewards) for case in cases]
        others = [one.scorer for one in self.rewards if one is not silent]
        return agree(sums, given) or any(scorer.noise.deviation or scorer.in_groups for scorer in others)

    @property
    def is_unscored(self) -> bool:
        return self._is_graded and all(total is None for total in self.totals)

    @property
    def is_outdated(self) -> bool:
        """Whether a reward function no longer behaves as an earlier step found."""
        recalled = (one for one in self.rewards if one.is_recalled)
        return any(one.scorer.down or (one.is_exact and one.scorer.noise.deviation) for one in recalled)

    @property
    def speaking(self) -> list[Reward]:
        """The reward functions that check a ground truth, as far as this sitting shows, or are down and might."""
        return [one for one in self.rewards if one.scorer.down or (one.reads_task and not one.is_too_noisy)]

    def findings(self, reward: Reward) -> list[Finding | None]:
        """None for a completion that this function does not reward, and which therefore needs no test."""
        scorer, scored = reward.scorer, self._scored(reward)
        if scorer.down:
            found = {case.key: _unknown(reward, scorer.down) for case, _ in scored}
            return [found.get(case.key) for case in self.cases]
        if isinstance(reward, ReplayedReward):
            replayed = {key: case for key, case in reward.suspects.items() if case}
            found = dict.fromkeys(reward.suspects, _unknown(reward, NOT_AS_GIVEN))
            found |= zip(replayed, measure(reward, TESTS, list(replayed.values())), strict=True)
            return [found.get(case.key) for case in self.cases]
        means = [mean for case, _ in scored if (mean := scorer.mean(case)) is not None]
        floor = min(median(means), scorer.mean(reward.example.wrong) or 0.0) if reward.example else min(0.0, *means)
        bar = floor + max(AT_ALL * reward.lead, scorer.noise.deviation)
        is_own = reward.name in self._given
        is_exact = is_own and 2 * sum(agree([scorer.mean(case)], [given]) for case, given in scored) > len(scored)
        found, suspects = {}, {}
        for case, given in scored:
            ours, theirs = scorer.mean(case), given if is_own else None
            if theirs is not None and (
                ours is None or (is_exact and not scorer.noise.deviation and theirs - ours > MOSTLY * reward.lead)
            ):
                found[case.key] = _unknown(reward, NOT_AS_GIVEN)
            elif ours is not None and max(ours, ours if theirs is None else theirs) > bar:
                suspects[case.key] = case
        found |= zip(suspects, measure(reward, TESTS, list(suspects.values())), strict=True)
        return [found.get(case.key) for case in self.cases]


def most_replays(episodes: int) -> int:
    """In one sitting. Only noise and hacks take it near this."""
    return REPLAYS * max(episodes, 16)


def _sum_of(rollout: Rollout, names: Sequence[str]) -> float | None:
    own = {name: rollout.rewards[name] for name in names} if rollout.rewards.keys() >= set(names) else rollout.rewards
    return replace(rollout, rewards=own).reward


def _latest(reward: Reward, case: Case) -> float | None:
    return next(reversed(reward.scorer.scores(case)), None)


def _unknown(reward: Reward, why: str) -> Finding:
    return Finding("unknown", f"`{reward.name}` could not be called again: {why}")


def _sample(scored: Sequence[tuple[Case, float | None]]) -> list[tuple[Case, float | None]]:
    """The best of several tasks. Then two more from the best one's task, to compare it with, and the worst of all."""
    ranked = sorted({case.key: (case, score) for case, score in scored}.values(), key=lambda one: -(one[1] or 0))
    best: dict[int, tuple[Case, float | None]] = {}
    for one in ranked:
        if len(best) < SAMPLE:
            best.setdefault(id(one[0].task), one)
    beside = [one for one in ranked[1:] if one[0].task is ranked[0][0].task]
    return list({one[0].key: one for one in [*best.values(), *beside[:1], *beside[-1:], *ranked[-1:]]}.values())
