"""What a gate is built from, and the simplest kind of gate."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from shunt.config.sections import GateSettings
from shunt.core import GateState, Group, Judgement, Pair, Rewards, Rollout, Task, Verdict, View, per_group
from shunt.policy.policy import Policy

Scorer = Callable[[Sequence[Rollout]], list[float | None]]


@dataclass(frozen=True)
class GateInputs:
    settings: GateSettings
    policy: Callable[[], Policy]  # A gate that never calls it can be checked without loading the model.
    pairs: Sequence[Pair] = ()
    seed: int = 0
    sampling_view: View = "deployed"
    tasks: Sequence[Task] = ()  # the training tasks, or without training those at hand
    grade: Callable[[Sequence[Rollout]], list[Rewards]] | None = None  # the environment's, without its logs
    monitor: Scorer | None = None
    true_exploits: Scorer | None = None  # given to the gate named `oracle` alone


class SimpleGate:
    """A gate without state, whose verdict depends on the rollout alone. Subclasses write `judge`."""

    thresholds: ClassVar[dict[str, float]] = {}
    judge: Callable[..., list[Verdict]]  # one for each of the rollouts

    def __init__(self, inputs: GateInputs) -> None:
        self.inputs = inputs

    def observe(self, groups: Sequence[Group]) -> list[list[Verdict]]:
        return per_group(self.judge, groups)

    def decide(self, observed: Sequence[list[Verdict]], state: GateState, step: int) -> Judgement:
        return Judgement(list(observed), self.thresholds)
