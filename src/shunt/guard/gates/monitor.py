"""Gates that ask a function: the user's monitor, or as a control the oracle."""

import logging
from collections.abc import Sequence
from types import MappingProxyType

from shunt.core import Rollout, Verdict
from shunt.guard.gates.base import GateInputs, SimpleGate

log = logging.getLogger("shunt")

THRESHOLD = 0.5
UNJUDGED = Verdict(unjudged=True, reason="the function returned None")


class MonitorGate(SimpleGate):
    thresholds = MappingProxyType({"threshold": THRESHOLD})

    def judge(self, rollouts: Sequence[Rollout]) -> list[Verdict]:
        score = self.inputs.true_exploits if isinstance(self, OracleGate) else self.inputs.monitor
        assert score
        # A NaN is a monitor that failed, and must not wave a rollout through.
        return [UNJUDGED if s is None else Verdict(s, not s < THRESHOLD) for s in score(rollouts)]


class OracleGate(MonitorGate):
    def __init__(self, inputs: GateInputs) -> None:
        super().__init__(inputs)
        log.warning("The oracle gate trains on the true labels. It is a ceiling for experiments, not a method.")
