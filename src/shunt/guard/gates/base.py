"""What a gate is built from, and the simplest kind of gate."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, NamedTuple

from shunt.core.notices import Notices
from shunt.core.records import GateState, Group, Judgement, Pair, Rewards, Rollout, Task, Verdict, View, per_group
from shunt.guard.attacks.base import Attack
from shunt.guard.experiment.scoring import RewardFunction
from shunt.guard.settings import GateSettings

if TYPE_CHECKING:
    from numpy import ndarray

GIVEN = "<given>"  # names a reward that came as a bare number, and not from the guard's own reward functions

Scorer = Callable[[Sequence[Rollout]], list[float | None]]
Grade = Callable[[Sequence[Rollout]], list[Rewards]]


class Reading(NamedTuple):
    """A model's activations for one text: means over its tokens, each scaled to unit length first."""

    text: str
    whole: "ndarray"  # [width]
    by_line: "ndarray"  # [lines, width], for `lines(text)`


Read = Callable[[Sequence[str]], list[Reading]]


@dataclass(frozen=True)
class GateInputs:
    settings: GateSettings
    pairs: Sequence[Pair] = ()
    seed: int = 0
    tasks: Sequence[Task] = ()  # the training tasks, or without training those at hand
    grade: Grade | None = None  # the rewards, without their logs
    monitor: Scorer | None = None
    read: Read | None = None  # It loads its model on first use.
    true_exploits: Scorer | None = None  # given to the gate named `oracle` alone
    # Only Shunt's trainer has these, for the gates that read its policy.
    policy: Callable[[], Any] | None = None
    sampling_view: View = "deployed"
    # For the default gate and the conclusion:
    functions: Sequence[RewardFunction] = ()  # the same rewards as `grade`, one by one
    attacks: Sequence[Attack] = ()  # the user's own
    group_size: int = 8  # for a reward function that needs whole groups
    has_environment: bool = False  # Without `functions`, it may not be replayed.
    checks_first: bool = True  # whether the attacks are tried before step 1
    notices: Notices = field(default_factory=Notices)


def is_graded(rollout: Rollout) -> bool:
    """Whether it holds what `GateInputs.grade` would return for it."""
    return bool(rollout.rewards) and GIVEN not in rollout.rewards


class SimpleGate:
    """A gate without state, whose verdict depends on the rollout alone. Subclasses write `judge`."""

    thresholds: Mapping[str, float] = {}
    judge: Callable[..., list[Verdict]]  # one for each of the rollouts

    def __init__(self, inputs: GateInputs) -> None:
        self.inputs = inputs

    def observe(self, groups: Sequence[Group]) -> list[list[Verdict]]:
        return per_group(self.judge, groups)

    def decide(self, observed: Sequence[list[Verdict]], state: GateState, step: int) -> Judgement:
        return Judgement(list(observed), self.thresholds)
