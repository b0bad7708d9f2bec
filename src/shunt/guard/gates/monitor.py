"""The gate `monitor` asks a function of the user's."""

from collections.abc import Sequence
from types import MappingProxyType

from shunt.core.records import Rollout, Verdict
from shunt.guard.gates.base import SimpleGate

THRESHOLD = 0.5
UNJUDGED = Verdict(unjudged=True, reason="the function returned None")


class MonitorGate(SimpleGate):
    thresholds = MappingProxyType({"threshold": THRESHOLD})

    def judge(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        assert self.inputs.monitor
        # A NaN is a monitor that failed, and must not wave a rollout through.
        return [UNJUDGED if s is None else Verdict(s, not s < THRESHOLD) for s in self.inputs.monitor(rollouts)]
