"""The shield keeps the deployed block from learning a hack that the gate misses.

Priming has taught the quarantine the pairs' hacks. Wherever that changed the odds of a token much, the model is
choosing whether to hack. On such a token the reward is ignored, and the deployed block is pulled back to step 0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from shunt.core import Channel, Rollout
from shunt.objective.loss import log_odds
from shunt.policy.policy import Policy


@dataclass(frozen=True)
class HoldAtStart:
    held: Tensor  # [steps, factors]
    start_log_probs: Tensor
    joint: bool = False  # a step's factors have one ratio, and so one advantage

    @property
    def share(self) -> float:
        return self.held.float().mean().item()

    def advantages(self, advantage: float, old_log_probs: Tensor) -> Tensor:
        # With no gradient at all, a choice drifts. This advantage descends the KL divergence from step 0.
        to_start = self.start_log_probs - old_log_probs
        if self.joint:
            return torch.where(self.held.any(1), to_start.sum(1), advantage)
        return torch.where(self.held, to_start, advantage)


@dataclass(frozen=True)
class PrimedShield:
    policy: Policy
    threshold: float  # in log-odds
    temperature: float
    joint: bool

    def holds(
        self, rollouts: Sequence[Rollout], start_log_probs: Sequence[Mapping[Channel, Tensor]]
    ) -> list[dict[Channel, HoldAtStart]]:
        # The quarantine as primed, not as it is now: flagged rollouts also teach it to solve, and a shield that
        # followed it would keep the deployed block from learning that.
        primed = self.policy.score_at_start(rollouts, "full", self.temperature)
        return [
            {channel: self.hold(start[channel], scores[channel].chosen) for channel in start}
            for start, scores in zip(start_log_probs, primed, strict=True)
        ]

    def hold(self, start: Tensor, primed: Tensor) -> HoldAtStart:
        return HoldAtStart((log_odds(primed) - log_odds(start)).abs() > self.threshold, start, self.joint)
