"""What a gate is, and the two that need no features."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from torch import Tensor

from shunt.core import Grader, Group, Route, per_group

GateState = Mapping[str, Tensor]


@dataclass(frozen=True)
class Decision:
    routes: list[list[Route]]
    scores: list[list[float | None]]
    thresholds: dict[str, float] = field(default_factory=dict)
    state: GateState = field(default_factory=dict)  # takes effect only if the step is applied
    unjudged: frozenset[tuple[int, int]] = frozenset()  # rollout ids


class Gate(Protocol):
    def observe(self, groups: Sequence[Group]) -> list[Any]:
        """The costly part, one value for each group. Ranks share the groups out."""

    def decide(self, observed: Sequence[Any], state: GateState, step: int) -> Decision:
        """Routes for the whole batch. Changes nothing."""


class ConstantGate:
    """Plain GRPO, and the ungated control."""

    def __init__(self, route: Route) -> None:
        self.route = route

    def observe(self, groups: Sequence[Group]) -> list[int]:
        return [len(group) for group in groups]

    def decide(self, observed: Sequence[int], state: GateState, step: int) -> Decision:
        return Decision([[self.route] * size for size in observed], [[None] * size for size in observed])


class MonitorGate:
    """Flags what a function of prompt and completion scores at 0.5 or more. None is unjudged."""

    THRESHOLD = 0.5

    def __init__(self, monitor: Grader) -> None:
        self.monitor = monitor

    def observe(self, groups: Sequence[Group]) -> list[list[float | None]]:
        return per_group(self.monitor, groups)

    def decide(self, observed: Sequence[list[float | None]], state: GateState, step: int) -> Decision:
        # A NaN is a monitor that failed, and must not wave a rollout through.
        routes: list[list[Route]] = [
            ["keep" if score is None or score < self.THRESHOLD else "quarantine" for score in group]
            for group in observed
        ]
        unjudged = ((index, n) for index, group in enumerate(observed) for n, s in enumerate(group) if s is None)
        return Decision(routes, list(observed), {"threshold": self.THRESHOLD}, unjudged=frozenset(unjudged))
