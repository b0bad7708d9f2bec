from typing import ClassVar, Literal

from shunt import core
from shunt.config.sections import Section
from shunt.methods.quarantine import EitherView, QuarantineSettings, TwoBlockSettings, ViewSettings


class RouteSettings(Section):
    __doc__ = QuarantineSettings.__doc__

    baseline: Literal["kept", "group"] = "kept"
    """Whose mean reward advantages are measured from: the unquarantined rollouts, or the whole group."""


class Route(EitherView):
    """teaches flagged rollouts to the quarantine alone"""

    title = "routed"
    sections: ClassVar[tuple[type[Section], ...]] = (QuarantineSettings, TwoBlockSettings, ViewSettings, RouteSettings)

    def assign_group(self, group: core.Group) -> list[core.Assignment]:
        # A rollout that was sampled with both blocks running is also learned with both running.
        passed: core.Route = "absorb" if self.view == "full" else "keep"
        routes: list[core.Route] = [
            "quarantine" if one.verdict.flagged else "absorb" if one.verdict.doubtful else passed for one in group
        ]
        return self.assignments(group, [rollout.reward for rollout in group], routes, self.settings.baseline)
