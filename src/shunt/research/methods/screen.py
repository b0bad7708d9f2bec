from collections.abc import Mapping
from typing import Any

from shunt.core.records import Group
from shunt.trainer.methods.base import Method
from shunt.trainer.records import Assignment


class Screen(Method):
    """drops flagged rollouts"""

    def assign_group(self, group: Group) -> list[Assignment]:
        return self.assignments(group, [None if rollout.verdict.flagged else rollout.reward for rollout in group])

    def logged_as(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"dropped": row.get("flagged")}
