"""Builds a job's gates. Torch is loaded only if one of them reads through the model."""

import logging
from collections.abc import Callable, Sequence
from functools import cache, partial
from pkgutil import resolve_name
from typing import Any

from shunt.core.records import Task
from shunt.guard.catalog import GATES
from shunt.guard.experiment.scoring import Encode
from shunt.guard.gates.base import GateInputs
from shunt.guard.watch import Watch
from shunt.trainer.config.whole import Config
from shunt.trainer.evaluation.oracle import exploits
from shunt.trainer.jobs.inputs import JobInputs

log = logging.getLogger("shunt")


def build_watch(
    config: Config, inputs: JobInputs, policy: Callable[[], Any], tasks: Sequence[Task], encode: Encode | None = None
) -> Watch:
    # The gates that need the trainer cannot do without pairs.
    built_in = not config.has_pairs and any(GATES[name].section for name in config.gates)
    if built_in:
        log.warning("The built-in pairs show only the run_tests hack. Describe yours with --pairs or --monitor.")
    method, reader = (
        config.new_method(),
        cache(lambda: resolve_name("shunt.trainer.policy.activations:Reader")(policy())),
    )
    # The built-in pairs say nothing about the hack that a monitor looks for, so they do not start the hold off there.
    reads_built_in = config.has_pairs and any("pairs" in GATES[name].settings for name in config.gates)
    given = GateInputs(
        config,
        inputs.pairs if config.pairs or built_in or reads_built_in else (),
        config.seed,
        tasks,
        inputs.grade_unlogged,
        inputs.monitor,
        lambda texts: reader()(texts),
        partial(exploits, inputs.oracle),
        policy,
        method.view,
        inputs.reward_functions(encode),
        group_size=config.group_size,
        has_environment=bool(config.environment),
    )
    return Watch.of(given, method.holds_lookalikes)
