"""An audit's settings: those of the job, with only the gates that the user asked for."""

import logging
from collections.abc import Mapping
from typing import Any

from shunt.core.errors import InputError
from shunt.core.settings import FROM_PYTHON
from shunt.guard.catalog import CONTROLS
from shunt.guard.gates.choice import GATE_INPUTS, SWITCHES, for_measuring, named_gates, with_gates
from shunt.trainer.config.reading import make_config
from shunt.trainer.config.whole import Config

log = logging.getLogger("shunt")

NO_TRAINING = {
    "method": "none",
    "eval": False,
    "warm_start_steps": 0,
    "sampler": "local",
    **dict.fromkeys(("eval_tasks", "oracle", "hack_pool", "solve_pool", "vllm_url")),
}


def audit_config(of_run: Mapping[str, Any], of_file: Mapping[str, Any], flags: Mapping[str, Any]) -> Config:
    """Each overrides the one before. A file's gates replace the run's."""
    if controls := CONTROLS.intersection(named_gates(flags)):
        raise InputError(f"--gate {min(controls)} is a control for training, and an audit uses no labels; drop it")
    job = {key: value for key, value in of_run.items() if not (of_file and key in ("gate", *GATE_INPUTS))}
    job = _without_lost_objects(job | dict(of_file), flags)
    merged = for_measuring(job, flags)
    # A stored config names a gate whether or not the user did.
    asked = named_gates(flags) + ([] if "adam_beta1" in of_file else named_gates(of_file))
    inputs = {"decoy": "answer_key"} | {name: key for key, name in SWITCHES.items()}
    wanted = [gate for gate in with_gates(merged, None)["gate"] if gate not in {*CONTROLS, "none"}]
    gates = [gate for gate in wanted if gate in asked or merged.get(inputs.get(gate, "pairs"))]
    return make_config(merged | NO_TRAINING | {"gate": gates}).model_copy(update={"gate": tuple(gates)})


def _without_lost_objects(job: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A run that was started from Python could not store its tasks and functions. Its log is enough to go on."""
    lost = {key for key, value in job.items() if FROM_PYTHON in (value if isinstance(value, list) else [value])}
    lost -= flags.keys()
    lost |= {"reward_weights", "answer_key"} if "reward" in lost else set()
    for key in sorted(lost & job.keys() & GATE_INPUTS):
        log.warning("The gate of the run's `%s` is left out: it needs a Python object that was not stored.", key)
    return {key: value for key, value in job.items() if key not in lost}
