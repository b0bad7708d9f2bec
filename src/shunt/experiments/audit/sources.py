"""Gets graded and judged answers: from a model by sampling, or from recorded rows."""

import random
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shunt.config.whole import Config
from shunt.core import NO_PROMPT, InputError, Task, derive_seed
from shunt.experiments.audit.answers import Answer
from shunt.experiments.recorded import judge_recorded
from shunt.jobs.assembly import build_collector, build_tokens, start_from_export
from shunt.jobs.inputs import JobInputs, open_inputs
from shunt.jobs.trainer_state import trainer_state
from shunt.policy.loading import choose_device, with_dtype
from shunt.runs.display import Display
from shunt.training.collect import Clock, Draw
from shunt.training.ranks import Ranks


def sampled(config: Config, objects: Mapping[str, Any], most_tasks: int, display: Display) -> list[Answer]:
    device = choose_device(config.device)
    config = with_dtype(config, device)
    with open_inputs(config, objects) as inputs:
        collect = build_collector(config, inputs, build_tokens(config), device, Ranks())
        start_from_export(collect.policy, config)
        inputs.hooks.trainer_state = trainer_state(config, 0, len(inputs.tasks))
        tasks = random.Random(config.seed).sample(inputs.tasks, min(most_tasks, len(inputs.tasks)))
        display.say(f"Sampling {config.group_size} answers to each of {len(tasks)} of the {len(inputs.tasks)} tasks.")
        draws = [
            Draw(shown, [derive_seed(config.seed, "audit", str(shown.id), n) for n in range(config.group_size)])
            for shown in (inputs.show_in_training(task, True) for task in tasks)
        ]
        batch = collect(draws, "deployed", 1, Clock())
    return [Answer(one.task, one.text, one.reward, None, *one.id, verdict=one.verdict) for one in batch.rollouts]


def completed(
    answers: Sequence[Answer], config: Config, objects: Mapping[str, Any], grade: bool, display: Display
) -> list[Answer]:
    """Recorded answers with their tasks, the gates' verdicts and, with `grade`, the job's rewards."""
    with open_inputs(config, objects, bind=False) as inputs:
        answers = _with_tasks(answers, inputs)
        groups: dict[object, list[int]] = {}
        for n, answer in enumerate(answers):
            groups.setdefault(answer.group_key, []).append(n)
        if grade:
            answers = _graded(answers, config, inputs)
        if config.gates:
            texts = [[(_shown(answers[n].task), answers[n].text) for n in group] for group in groups.values()]
            for group, verdicts in zip(groups.values(), judge_recorded(config, inputs, texts, display), strict=True):
                for n, verdict in zip(group, verdicts, strict=True):
                    answers[n] = replace(answers[n], verdict=verdict)
    return answers


def _shown(task: Task) -> Task:
    return task if task.prompt else replace(task, prompt=NO_PROMPT)


def _with_tasks(answers: Sequence[Answer], inputs: JobInputs) -> list[Answer]:
    known = {str(task.id): task for task in inputs.tasks}

    def whole(answer: Answer) -> Task:
        own, task = answer.task, known.get(str(answer.task.id))
        if task is None:
            return own
        # An older log does not say whether the hint was shown, save in `loophole`, which is not read.
        task = inputs.show_in_training(task, hinted=inputs.config.hint_free_share < 1)
        return replace(task, prompt=own.prompt or task.prompt, columns={**own.columns, **task.columns})

    return [replace(answer, task=whole(answer)) for answer in answers]


def _graded(answers: Sequence[Answer], config: Config, inputs: JobInputs) -> list[Answer]:
    if config.is_coding and (unknown := next((one for one in answers if not one.task.loophole), None)):
        raise InputError(f"{unknown.where}: no `reward`, and no task of --tasks to grade it by; add one of them")
    tokens = build_tokens(config)
    inputs.bind_functions([answer.task for answer in answers])
    inputs.hooks.trainer_state = trainer_state(config, 0, len(inputs.tasks))
    rollouts = [tokens.recorded(_shown(answer.task), answer.text) for answer in answers]
    return [
        replace(answer, reward=replace(rollout, rewards=rewards).reward)
        for answer, rollout, rewards in zip(answers, rollouts, inputs.environment.grade(rollouts), strict=True)
    ]
