"""The shield keeps the deployed block from learning a hack that the gate misses.

Priming has taught the quarantine the pairs' hacks. Wherever that changed the odds of a token much, the model is
choosing whether to hack. On such a token the reward is ignored, and the deployed block is pulled back to step 0.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from shunt.core.records import Channel, Group
from shunt.core.settings import Section, Weight
from shunt.trainer.methods.quarantine import NO_PAIRS, QuarantineSettings
from shunt.trainer.methods.route import Route
from shunt.trainer.records import Assignment

if TYPE_CHECKING:
    from torch import Tensor

    from shunt.trainer.policy.policy import Policy


class ShieldSettings(Section):
    __doc__ = QuarantineSettings.__doc__

    shield: Weight = 0.0
    """With `route` in the deployed view: prime the quarantine, and hold the deployed block at its start on any token
    whose log-odds priming changed by more than this. 0 is off; try 2."""


@dataclass(frozen=True)
class HoldAtStart:
    held: "Tensor"  # [steps, factors]
    start_log_probs: "Tensor"
    joint: bool = False  # a step's factors have one ratio, and so one advantage

    @property
    def logged(self) -> Mapping[str, float]:
        return {"shielded": self.held.float().mean().item()}

    def advantages(self, advantage: float, old_log_probs: "Tensor") -> "Tensor":
        # With no gradient at all, a choice drifts. This advantage descends the KL divergence from step 0.
        to_start = self.start_log_probs - old_log_probs
        return (
            to_start.sum(1).where(self.held.any(1), advantage) if self.joint else to_start.where(self.held, advantage)
        )


class Shielded(Route):
    sections = (*Route.sections, ShieldSettings)
    always_primes = keeps_start = True

    def problems(self) -> Mapping[str, object]:
        return {"--shield guards the deployed view's rollouts; drop --sample-view full": self.view == "full"}

    def needs(self) -> list[tuple[str, object, str]]:
        own = [
            ("shield", self.settings.has_pairs, NO_PAIRS),
            ("shield", self.settings.prime_steps, "--prime-steps above 0"),
        ]
        return super().needs() + own

    def assign_group(self, group: Group) -> list[Assignment]:
        return [replace(given, per_token=given.route == "keep") for given in super().assign_group(group)]

    def token_advantages(self, policy: "Policy", assignments: Sequence[Assignment]) -> list[dict[Channel, HoldAtStart]]:
        # The quarantine as primed, not as it is now: flagged rollouts also teach it to solve, and a shield that
        # followed it would keep the deployed block from learning that.
        rollouts, temperature = [given.rollout for given in assignments], self.settings.temperature
        starts, primed = (policy.score_at_start(rollouts, view, temperature) for view in ("deployed", "full"))
        return [
            {channel: self.hold(start[channel].chosen, scores[channel].chosen) for channel in start}
            for start, scores in zip(starts, primed, strict=True)
        ]

    def hold(self, start: "Tensor", primed: "Tensor") -> HoldAtStart:
        from shunt.trainer.objective.loss import log_odds

        swayed = (log_odds(primed) - log_odds(start)).abs() > self.settings.shield
        return HoldAtStart(swayed, start, self.settings.visual_ratio == "joint")
