"""The default method. The guard does its work: this only hands the guard's advantages to the update."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Annotated, Any, Literal

from shunt.core.records import Group
from shunt.core.settings import Section, one_or_many
from shunt.core.statistics import scaled_in_group
from shunt.guard.rewards import in_ranges, safe_rewards
from shunt.trainer.config.sections import MethodSettings
from shunt.trainer.methods.base import Method
from shunt.trainer.methods.quarantine import QuarantineSettings
from shunt.trainer.records import Assignment, Route


class ShuntSettings(Section):
    __doc__ = MethodSettings.__doc__

    leave_out: Annotated[tuple[Literal["push", "hold", "quarantine"], ...], one_or_many] = ()
    """A part of `shunt` to do without, to see what it does; may be repeated."""
    quarantine: bool = False
    """Also teach flagged rollouts to a second LoRA block, to inspect. It changes no exported weight."""


class Shunt(Method):
    """ranks flagged rollouts last, and keeps those that resemble them from gaining"""

    title = "Shunt"
    sections = (ShuntSettings, QuarantineSettings)

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.holds_lookalikes, self.pushes_all_flagged = (part not in settings.leave_out for part in ("hold", "push"))
        self.reads_flagged_reward = self.has_quarantine = settings.quarantine and "quarantine" not in settings.leave_out
        self.lr_scales = {"quarantine": settings.quarantine_lr_scale}

    def needs(self) -> list[tuple[str, object, str]]:
        return [("quarantine_lr_scale", self.has_quarantine, "--quarantine")]

    def assign_step(self, groups: Sequence[Group]) -> list[Assignment]:
        settings, found = self.settings, []
        for group, (rewards, advantages) in zip(
            groups, safe_rewards(groups, settings.unjudged, settings.leave_out), strict=True
        ):
            advantages = scaled_in_group(advantages, rewards) if settings.scale_advantages else advantages
            for rollout, reward, advantage in zip(group, rewards, advantages, strict=True):
                found.append(Assignment(replace(rollout, rewards={"safe": reward}), "keep", advantage))
        return found + (self._for_the_quarantine(groups) if self.has_quarantine else [])

    def _for_the_quarantine(self, groups: Sequence[Group]) -> list[Assignment]:
        """What the flagged rollouts would have taught under their own rewards."""
        found = []
        for group, own in zip(groups, in_ranges([[(one.reward, "passed") for one in g] for g in groups]), strict=True):
            routes: list[Route] = ["quarantine" if rollout.verdict.flagged else "keep" for rollout in group]
            found += [given for given in self.assignments(group, own.rewards, routes) if given.route == "quarantine"]
        return found
