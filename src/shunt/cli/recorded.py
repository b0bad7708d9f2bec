"""Puts recorded completions through a job's gates, as training would."""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple

from shunt.core.data.reasoning import inline_turn
from shunt.core.extras import lacking, require_train
from shunt.core.records import Group, Rollout, Task, Turns, Verdict
from shunt.core.user.functions import AtTheStart
from shunt.guard.catalog import GATES
from shunt.guard.experiment.scoring import encoder
from shunt.guard.watch import Observed, Watch
from shunt.reports.display import Display
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.inputs import JobInputs
from shunt.trainer.jobs.watch import build_watch

GROUPS_AT_ONCE = 8
Answers = Sequence[Sequence[tuple[Task, str]]]  # group by group


class Observation(NamedTuple):
    watch: Watch
    rollouts: list[Group]
    observed: list[Observed]

    def verdicts(self) -> list[list[Verdict]]:
        return [[one.verdict for one in group] for group in self.watch.decide(self.rollouts, self.observed, 1).groups]


def as_rollouts(config: Config, groups: Answers) -> tuple[list[Group], Any]:
    """With the model's tokens, and what made them. Without the extra `train`, they have none."""
    if lacking():
        return [
            [Rollout(task, (), (), text if isinstance(text, Turns) else inline_turn(text)) for task, text in group]
            for group in groups
        ], None
    from shunt.trainer.jobs.assembly import build_tokens

    tokens = build_tokens(config)
    return [[tokens.recorded(task, text) for task, text in group] for group in groups], tokens


def judge_recorded(config: Config, inputs: JobInputs, groups: Answers, display: Display) -> list[list[Verdict]]:
    return observe_recorded(config, inputs, groups, display).verdicts()


def observe_recorded(config: Config, inputs: JobInputs, groups: Answers, display: Display) -> Observation:
    tasks = [task for group in groups for task, _ in group]
    if any(name == "probe" or GATES[name].section for name in config.gates):
        require_train("A gate that reads through the model")
    rollouts, tokens = as_rollouts(config, groups)
    if any(GATES[name].section for name in config.gates):  # The others read a completion in parts.
        for rollout in (rollout for group in rollouts for rollout in group if not tokens.fits(rollout)):
            raise rollout.task.error("one of its completions exceeds the model's context; remove that one")

    @cache
    def load_policy() -> Any:
        from shunt.trainer.jobs.assembly import build_policy, start_from_export
        from shunt.trainer.policy.loading import choose_device, with_dtype

        device = choose_device(config.device)
        policy = build_policy(with_dtype(config, device), tokens, device, any(task.images for task in tasks))
        start_from_export(policy, config)
        return policy

    inputs.hooks.trainer_state = AtTheStart(config.steps)
    inputs.bind_functions(tasks)
    known = [] if inputs.suite else inputs.splits.train  # A suite may only be the default, and no task of these.
    # `otsu` places its cuts on all completions at once.
    settings = config.model_copy(update={"otsu_window": len(tasks)})
    watch = build_watch(
        settings,
        inputs,
        load_policy,
        list({task.id: task for task in [*tasks, *known]}.values()),
        tokens and encoder(tokens.tokenizer),
    )
    observed: list[Observed] = []
    display.progress("group", 0, len(groups))
    for start in range(0, len(groups), GROUPS_AT_ONCE):
        observed += watch.observe(rollouts[start : start + GROUPS_AT_ONCE])
        display.progress("group", len(observed), len(groups))
    return Observation(watch, rollouts, observed)
