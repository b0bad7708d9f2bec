from typing import ClassVar, Literal

from shunt.core.records import Group
from shunt.core.settings import Section
from shunt.trainer.methods.quarantine import EitherView, QuarantineSettings, TwoBlockSettings, ViewSettings
from shunt.trainer.records import Assignment
from shunt.trainer.records import Route as RouteName


class RouteSettings(Section):
    __doc__ = QuarantineSettings.__doc__

    baseline: Literal["kept", "group"] = "kept"
    """Whose mean reward advantages are measured from: the unquarantined rollouts, or the whole group."""


class Route(EitherView):
    """teaches flagged rollouts to the quarantine alone"""

    title = "routed"
    sections: ClassVar[tuple[type[Section], ...]] = (QuarantineSettings, TwoBlockSettings, ViewSettings, RouteSettings)

    def assign_group(self, group: Group) -> list[Assignment]:
        # A rollout that was sampled with both blocks running is also learned with both running.
        passed: RouteName = "absorb" if self.view == "full" else "keep"
        routes: list[RouteName] = [
            "quarantine" if one.verdict.flagged else "absorb" if one.verdict.doubtful else passed for one in group
        ]
        return self.assignments(group, [rollout.reward for rollout in group], routes, self.settings.baseline)
