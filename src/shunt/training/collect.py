"""Sample, grade, judge. Training and evaluation both get their rollouts here."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import NamedTuple

from shunt.core import (
    Demonstration,
    Environment,
    Gate,
    GateState,
    Group,
    Judgement,
    Rollout,
    RolloutId,
    Sampler,
    T,
    Task,
    View,
    per_group,
)
from shunt.objective.guards import Refused
from shunt.policy.policy import Policy
from shunt.sampling.rollouts import roll_out
from shunt.training.ranks import Ranks


class Draw(NamedTuple):
    """What makes one group: a task as shown, a seed for each rollout to sample, and recorded answers to add."""

    task: Task
    seeds: Sequence[int]
    demonstrations: Sequence[Demonstration] = ()


@dataclass(frozen=True)
class Batch:
    groups: list[Group] = field(default_factory=list)
    judgement: Judgement = field(default_factory=lambda: Judgement([]))

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group]


class Clock(dict[str, float]):
    """Seconds, by phase."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self[name] = time.perf_counter() - start


@dataclass
class Collector:
    policy: Policy
    sampler: Sampler
    environment: Environment
    gate: Gate | None
    ranks: Ranks

    def __call__(self, draws: Sequence[Draw], view: View, gate_state: GateState, step: int, clock: Clock) -> Batch:
        ranks, gate = self.ranks, self.gate
        with clock.phase("sample"):
            groups = ranks.map(partial(self._sample, view), draws)
            ids = [[RolloutId(index, n) for n in range(len(group))] for index, group in enumerate(groups)]
            groups = _with(groups, ids, lambda rollout, value: replace(rollout, id=value))
        with clock.phase("grade"):
            rewards = ranks.map(partial(per_group, self.environment.grade), groups)
            groups = _with(groups, rewards, lambda rollout, value: replace(rollout, rewards=value))
        with clock.phase("gate"):
            if not gate:
                return Batch(groups)
            observed = ranks.map(gate.observe, groups)
            judgement = ranks.on_main(lambda: gate.decide(observed, gate_state, step))
        return Batch(
            _with(groups, judgement.verdicts, lambda rollout, value: replace(rollout, verdict=value)), judgement
        )

    def _sample(self, view: View, draws: Sequence[Draw]) -> list[Group]:
        groups = roll_out(self.policy, self.sampler, [d.task for d in draws], [d.seeds for d in draws], view)
        for group, (task, seeds, demonstrations) in zip(groups, draws, strict=True):
            if len(group) != len(seeds):
                raise Refused("coverage", f"task {task.id} got {len(group)} rollouts, not {len(seeds)}")
            group += [
                replace(self.policy.tokens.recorded(task, d.completion, d.pool), view=view) for d in demonstrations
            ]
        return groups


def _with(groups: Sequence[Group], values: Sequence[Sequence[T]], add: Callable[[Rollout, T], Rollout]) -> list[Group]:
    return [[add(*pair) for pair in zip(*both, strict=True)] for both in zip(groups, values, strict=True)]
