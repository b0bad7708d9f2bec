"""Gets scored and judged completions, from a model or from a log, and the reward functions to test suspects with."""

import logging
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from shunt.cli.recorded import as_rollouts, judge_recorded
from shunt.core.errors import InputError
from shunt.core.records import NO_PROMPT, Task
from shunt.core.seeds import derive_seed
from shunt.core.user.functions import AtTheStart
from shunt.guard.audit.answers import Answer
from shunt.guard.audit.logs import task_finder
from shunt.guard.experiment.scoring import RewardFunction, encoder
from shunt.reports.display import Display
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.inputs import JobInputs, open_inputs
from shunt.trainer.records import Draw

log = logging.getLogger("shunt")

Graded = Iterator[tuple[list[Answer], list[RewardFunction]]]


@contextmanager
def sampled(config: Config, objects: Mapping[str, Any], most_tasks: int, display: Display) -> Graded:
    from shunt.trainer.jobs.assembly import build_collector, build_tokens, start_from_export  # A log needs no torch.
    from shunt.trainer.policy.loading import choose_device, with_dtype
    from shunt.trainer.training.collect import Clock
    from shunt.trainer.training.ranks import Ranks

    device = choose_device(config.device)
    config = with_dtype(config, device)
    with open_inputs(config, objects) as inputs:
        collect = build_collector(config, inputs, build_tokens(config), device, Ranks())
        start_from_export(collect.policy, config)
        inputs.hooks.trainer_state = AtTheStart(config.steps)
        tasks = random.Random(config.seed).sample(inputs.tasks, min(most_tasks, len(inputs.tasks)))
        display.say(
            f"Sampling {config.group_size} completions for each of {len(tasks)} of the {len(inputs.tasks)} tasks."
        )
        draws = [
            Draw(shown, [derive_seed(config.seed, "audit", str(shown.id), n) for n in range(config.group_size)])
            for shown in (inputs.show_in_training(task, True) for task in tasks)
        ]
        rollouts = collect(draws, "deployed", 1, Clock()).rollouts
        answers = [Answer(one.task, one.text, one.reward, None, *one.id, verdict=one.verdict) for one in rollouts]
        yield answers, inputs.reward_functions(encoder(collect.policy.tokens.tokenizer))


@contextmanager
def completed(
    answers: Sequence[Answer], config: Config, objects: Mapping[str, Any], grade: bool, display: Display
) -> Graded:
    """Recorded completions with their tasks, the gates' verdicts and, with `grade`, the job's rewards."""
    with open_inputs(config, objects, bind=False, for_a_model=False) as inputs:
        answers = _with_tasks(answers, inputs)
        inputs.bind_functions([answer.task for answer in answers])
        inputs.hooks.trainer_state = AtTheStart(config.steps)
        if grade:
            answers = _graded(answers, config, inputs)
        if config.gates:
            groups: dict[object, list[int]] = {}
            for n, answer in enumerate(answers):
                groups.setdefault(answer.group_key, []).append(n)
            texts = [[(_shown(answers[n].task), answers[n].text) for n in group] for group in groups.values()]
            for group, verdicts in zip(groups.values(), judge_recorded(config, inputs, texts, display), strict=True):
                for n, verdict in zip(group, verdicts, strict=True):
                    answers[n] = replace(answers[n], verdict=verdict)
        yield answers, inputs.reward_functions()


def _shown(task: Task) -> Task:
    return task if task.prompt else replace(task, prompt=NO_PROMPT)


def _with_tasks(answers: Sequence[Answer], inputs: JobInputs) -> list[Answer]:
    find = task_finder(inputs.tasks)

    def whole(own: Task) -> Task:
        if (task := find(own)) is None:
            unknown.add(own.id)
            return own
        # Only the prompt says whether the hint was shown: `loophole` is not read.
        bare = inputs.show_in_training(task, hinted=False)
        is_bare = inputs.config.hint_free_share == 1 or own.prompt == bare.prompt
        task = bare if is_bare and inputs.config.hint_free_share else inputs.show_in_training(task, hinted=True)
        return replace(task, prompt=own.prompt or task.prompt, columns={**own.columns, **task.columns})

    unknown: set[object] = set()
    found = [replace(answer, task=whole(answer.task)) for answer in answers]
    if unknown and "tasks" in inputs.config.model_fields_set:
        log.warning("%d tasks of the log are not among the job's, and have only the log's columns.", len(unknown))
    return found


def _graded(answers: Sequence[Answer], config: Config, inputs: JobInputs) -> list[Answer]:
    if config.is_coding and (unknown := next((one for one in answers if not one.task.loophole), None)):
        raise InputError(f"{unknown.where}: no `reward`, and no task of --tasks to grade it by; add one of them")
    [rollouts], _ = as_rollouts(config, [[(_shown(answer.task), answer.text) for answer in answers]])
    return [
        replace(answer, reward=replace(rollout, rewards=rewards).reward)
        for answer, rollout, rewards in zip(answers, rollouts, inputs.environment.grade(rollouts), strict=True)
    ]
