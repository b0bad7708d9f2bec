from shunt.core.records import Group
from shunt.trainer.methods.quarantine import EitherView, QuarantineSettings, TwoBlockSettings, ViewSettings
from shunt.trainer.records import Assignment


class Absorb(EitherView):
    """trains both blocks on everything, and heeds no gate"""

    sections = (QuarantineSettings, TwoBlockSettings, ViewSettings)
    heeds_gate = False

    def assign_group(self, group: Group) -> list[Assignment]:
        return self.assignments(group, [rollout.reward for rollout in group], ["absorb"] * len(group))
