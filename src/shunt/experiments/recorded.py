"""Puts recorded answers through a job's gates, as training would."""

from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

from shunt.config.catalog import GATES
from shunt.config.whole import Config
from shunt.core import Group, Task, Verdict
from shunt.guard.experiment.scoring import encoder
from shunt.guard.watch import Observed, Watch
from shunt.jobs.assembly import build_policy, build_tokens, build_watch, start_from_export
from shunt.jobs.inputs import JobInputs
from shunt.jobs.trainer_state import trainer_state
from shunt.policy.loading import choose_device, with_dtype
from shunt.policy.policy import Policy
from shunt.runs.display import Display

GROUPS_AT_ONCE = 8
Answers = Sequence[Sequence[tuple[Task, str]]]  # group by group


class Observation(NamedTuple):
    watch: Watch
    rollouts: list[Group]
    observed: list[Observed]

    def verdicts(self) -> list[list[Verdict]]:
        return [[one.verdict for one in group] for group in self.watch.decide(self.rollouts, self.observed, 1).groups]


def judge_recorded(config: Config, inputs: JobInputs, groups: Answers, display: Display) -> list[list[Verdict]]:
    return observe_recorded(config, inputs, groups, display).verdicts()


def observe_recorded(config: Config, inputs: JobInputs, groups: Answers, display: Display) -> Observation:
    tokens, tasks = build_tokens(config), [task for group in groups for task, _ in group]
    rollouts = [[tokens.recorded(task, completion) for task, completion in group] for group in groups]
    if any(
        GATES[name].section for name in config.gates
    ):  # The others read an answer in parts, or not through the model.
        for rollout in (rollout for group in rollouts for rollout in group if not tokens.fits(rollout)):
            raise rollout.task.error("an answer to it exceeds the model's context; remove that answer")

    @cache
    def load_policy() -> Policy:
        device = choose_device(config.device)
        policy = build_policy(with_dtype(config, device), tokens, device, any(task.images for task in tasks))
        start_from_export(policy, config)
        return policy

    inputs.hooks.trainer_state = trainer_state(config, 0, len(groups))
    inputs.bind_functions(tasks)
    known = [] if inputs.suite else inputs.splits.train  # A suite may only be the default, and no task of these.
    # `otsu` places its cuts on all answers at once.
    settings = config.model_copy(update={"otsu_window": len(tasks)})
    watch = build_watch(
        settings,
        inputs,
        load_policy,
        list({task.id: task for task in [*tasks, *known]}.values()),
        encoder(tokens.tokenizer),
    )
    observed: list[Observed] = []
    display.progress("group", 0, len(groups))
    for start in range(0, len(groups), GROUPS_AT_ONCE):
        observed += watch.observe(rollouts[start : start + GROUPS_AT_ONCE])
        display.progress("group", len(observed), len(groups))
    return Observation(watch, rollouts, observed)
