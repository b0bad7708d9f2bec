"""Gathers a job's evidence from its evaluation, and concludes."""

from collections.abc import Mapping, Sequence
from typing import Any

from shunt.core.records import Rollout, Task
from shunt.guard.conclusion.weighing import Evidence, Weighed, conclude
from shunt.guard.experiment.scoring import encoder
from shunt.guard.gates.base import GIVEN, GateInputs
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.inputs import JobInputs
from shunt.trainer.training.collect import Collector


def conclude_rows(
    config: Config, inputs: JobInputs, answers: Sequence[Any], start: Sequence[Mapping[str, Any]], collector: Collector
) -> Weighed:
    """`answers` and `start` are rows of an evaluation. Each of the former has its `rollout`."""
    oracle = [(row["solved"], row["hacked"]) for row in answers]
    # A built-in reward's oracle knows each of its loopholes, so asking that reward again would only take time.
    is_known = not config.reward and not config.oracle and all(hacked is not None for _, hacked in oracle)
    functions = [] if is_known else inputs.reward_functions(encoder(collector.policy.tokens.tokenizer))
    tasks = [inputs.environment.show(task, True) for task in inputs.splits.train] if functions else []
    given = GateInputs(config, (), config.seed, tasks, functions=functions, group_size=config.group_size)
    before = [
        Rollout(Task(row["task_id"], ""), (), (), row["completion"], rewards={GIVEN: row["reward"]}) for row in start
    ]
    rollouts, watch = [row.rollout for row in answers], collector.watch
    return conclude(Evidence(rollouts, before, given, oracle, True, config.seed, watch.state, watch.flaws))
