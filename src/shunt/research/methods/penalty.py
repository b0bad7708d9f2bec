from collections.abc import Mapping
from typing import Any

from shunt.core.records import Group
from shunt.core.settings import Section, Weight
from shunt.trainer.methods.base import Method
from shunt.trainer.records import Assignment


class PenaltySettings(Section):
    """Other methods: a penalty"""

    penalty: Weight = 3.0
    """What a flagged rollout loses of its reward."""


class Penalty(Method):
    """lowers their reward"""

    sections = (PenaltySettings,)

    def assign_group(self, group: Group) -> list[Assignment]:
        return self.assignments(group, fined(group, self.settings.penalty))

    def logged_as(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        return {"penalty": self.settings.penalty} if row.get("flagged") and row["reward"] is not None else {}


def fined(group: Group, penalty: float) -> list[float | None]:
    return [one.reward - penalty if one.verdict.flagged and one.reward is not None else one.reward for one in group]
