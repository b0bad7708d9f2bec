"""TRL's `eval_` metrics: the deployed model's rollouts on a dataset, through the same collect as training."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from shunt.core.data.files import read_tasks
from shunt.core.data.images import with_images
from shunt.core.records import Group, Task, content_of
from shunt.core.seeds import derive_seed
from shunt.core.statistics import mean
from shunt.core.user.tools import setup_of
from shunt.reports.folder import RunFolder
from shunt.trainer.config.sections import LossSettings
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.assembly import build_collector, build_tokens, start_from_export
from shunt.trainer.jobs.inputs import JobInputs
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.methods.plain import Plain
from shunt.trainer.objective.loss import LogProbs, channel_loss, loss_weights
from shunt.trainer.policy.chat_setup import ChatSetup
from shunt.trainer.policy.policy import Policy
from shunt.trainer.records import Draw
from shunt.trainer.training.collect import Clock, Collector
from shunt.trainer.training.ranks import Ranks
from shunt.trl.logs import Metrics, of_the_rollouts


def share_a_task(train: Any, held_out: Any, has_environment: bool) -> bool:
    def read(source: Any) -> list[Task]:
        tasks = read_tasks(source, ids_may_repeat=True, needs_prompt=not has_environment)
        return [replace(task, setup=setup_of(task)) for task in tasks] if has_environment else tasks

    def contents(tasks: Sequence[Task]) -> set[str]:
        return {content_of(with_images(task, Path.cwd())) for task in tasks}

    tested = read(held_out)
    prompts = set(map(content_of, tested))  # so as to open few images
    alike = [task for task in read(train) if content_of(task) in prompts]
    return bool(alike and contents(alike) & contents(tested))


def load_collector(
    config: Config, inputs: JobInputs, device: torch.device, trained: tuple[RunFolder, int] | None
) -> Collector:
    """For a run's step, or else for the model that a run would start from."""
    chat = ChatSetup.of_run(trained[0].path, config.adapter) if trained else None
    collect = build_collector(config, inputs, build_tokens(config, chat), device, Ranks())
    if not trained:
        start_from_export(collect.policy, config)
        return collect
    checkpoint = load_checkpoint(trained[0].path, trained[1])
    for name, block in collect.policy.adapter.blocks.items():
        block.load(checkpoint.blocks[name])
        if start := checkpoint.state.get(f"{name}_reference"):
            collect.policy.start[name] = block.flatten(start)
    collect.watch.state = checkpoint.guard_state
    return collect


def measure(config: Config, inputs: JobInputs, collect: Collector, step: int, samples: int) -> Metrics:
    """On the test tasks of `inputs`, with the same seeds at every step."""
    tasks = inputs.show_held_out(inputs.splits.test)
    collect.policy.tokens.check_prompts(tasks, config.max_prompt_tokens, config.max_new_tokens)
    draws = [Draw(task, [derive_seed(config.seed, "eval", str(task.id), n) for n in range(samples)]) for task in tasks]
    groups = replace(collect, environment=inputs.environment)(draws, "deployed", step, Clock()).groups
    logged: Mapping[str, list[float]] = inputs.hooks.take_logged().metrics
    metrics = {"loss": _loss(config, collect.policy, groups)} | of_the_rollouts(groups)
    return {name: mean(values) for name, values in logged.items()} | metrics


@torch.no_grad()
def _loss(config: Config, policy: Policy, groups: Sequence[Group]) -> float:
    """Of plain GRPO, before any update."""
    assigned = Plain(config).assign(groups)
    rollouts = [one.rollout for one in assigned]
    counted = [len(r.completion_ids) if r.finished or not config.mask_cut_off else 0 for r in rollouts]
    losses = [-one.advantage * length for one, length in zip(assigned, counted, strict=True)]
    if config.beta and policy.start:
        now = policy.score(rollouts, "deployed", config.temperature)
        start = policy.score_at_start(rollouts, "deployed", config.temperature)
        for n in (n for n, length in enumerate(counted) if length):
            current = now[n]["text"].chosen
            log_probs = LogProbs(current, current, current, reference=start[n]["text"].chosen)
            losses[n] += channel_loss(log_probs, 0.0, LossSettings.of(config)).loss.item()
    weights, divisor = loss_weights(counted, config.loss, config.max_new_tokens)
    return sum(weight * loss for weight, loss in zip(weights, losses, strict=True)) / divisor
