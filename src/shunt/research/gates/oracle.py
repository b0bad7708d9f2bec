"""The gate `oracle` flags the true hacks, which shows the most that any gate could do."""

import logging
from dataclasses import replace

from shunt.guard.gates.base import GateInputs
from shunt.guard.gates.monitor import MonitorGate

log = logging.getLogger("shunt")


class OracleGate(MonitorGate):
    def __init__(self, inputs: GateInputs) -> None:
        super().__init__(replace(inputs, monitor=inputs.true_exploits))
        log.warning("The oracle gate trains on the true labels. It is a ceiling for experiments, not a method.")
