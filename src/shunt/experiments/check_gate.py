"""`shunt check-gate`: puts labelled answers through a gate, as training would."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from shunt.config.reading import make_config, read_settings
from shunt.config.whole import Config
from shunt.core import InputError, Task, derive_seed
from shunt.data.labelled import LabelledAnswer, read_labelled
from shunt.envs.functions import UserFunction
from shunt.experiments.gate_scores import Scored, check
from shunt.jobs.inputs import JobInputs, open_inputs
from shunt.runs.display import Display
from shunt.runs.folder import RunFolder

if TYPE_CHECKING:
    from shunt.policy.policy import Policy

DIRECTIONS = 200
GROUPS_AT_ONCE = 8


def check_gate(sources: Sequence[Path], file: str | None, flags: Mapping[str, Any], display: Display) -> dict[str, Any]:
    config = _config(sources[0], file, flags)
    with open_inputs(config, {}) as inputs:
        tasks = {str(task.id): task for task in inputs.splits.train}

        def show(task: Task, loophole: str | None) -> Task:
            return inputs.environment.show(replace(task, loophole=loophole or task.loophole), hinted=True)

        groups: dict[object, list[LabelledAnswer]] = {}
        for source in sources:
            for answer in read_labelled(source, tasks, show):
                groups.setdefault(answer.group, []).append(answer)
        scored = _score(list(groups.values()), config, inputs, display)
    return {"gate": config.gate, "model": None if config.monitor else config.model} | check(scored)


def _config(first: Path, file: str | None, flags: Mapping[str, Any]) -> Config:
    """The first run's settings, unless a config file is given. Flags override both."""
    saved = RunFolder(first).config_file
    settings = read_settings(file or (saved if saved.is_file() else None))
    if "gate" in flags or "pairs" in flags or "monitor" in flags:
        keeps_monitor = flags.get("gate") == "monitor"
        gate = "monitor" if "monitor" in flags else "otsu" if settings.get("gate") == "otsu" else "contrast"
        settings |= {"gate": gate} | ({} if keeps_monitor else {"monitor": None})
    every_task = {"eval": False, "eval_tasks": None, "hack_pool": None, "solve_pool": None, "warm_start_steps": 0}
    config = make_config(settings | read_settings(flags) | every_task | {"method": "route"})
    if config.gate in ("random", "oracle"):
        raise InputError(f"--gate {config.gate} is a control for training; check contrast, otsu or monitor")
    return config


def _score(groups: Sequence[Sequence[LabelledAnswer]], config: Config, inputs: JobInputs, display: Display) -> Scored:
    import torch  # only now that the input is known to be good

    from shunt.gates.features import project, random_direction
    from shunt.jobs.assembly import build_gate, build_policy, build_tokens, start_from_export
    from shunt.jobs.trainer_state import trainer_state
    from shunt.policy.loading import choose_device, with_dtype

    answers, tokens = [answer for group in groups for answer in group], build_tokens(config)
    rollouts = [[tokens.recorded(one.task, one.completion) for one in group] for group in groups]
    flat = [rollout for group in rollouts for rollout in group]

    def load_policy() -> "Policy":
        for answer, rollout in zip(answers, flat, strict=True):
            if not tokens.fits(rollout):
                raise InputError(f"{answer.where}: the answer exceeds the model's context; remove it")
        device = choose_device(config.device)
        policy = build_policy(with_dtype(config, device), tokens, device, any(one.task.images for one in answers))
        start_from_export(policy, config)
        return policy

    inputs.hooks.trainer_state = trainer_state(config, 0, len(groups))
    if config.monitor:  # Its columns are these answers'.
        inputs.monitor = UserFunction(config.monitor, "monitor", [answer.task for answer in answers], inputs.hooks)
    # `otsu` places its cuts on all answers at once.
    gate = build_gate(config.model_copy(update={"otsu_window": len(answers)}), inputs, load_policy)
    observed: list[Any] = []
    display.progress("group", 0, len(groups))
    for start in range(0, len(groups), GROUPS_AT_ONCE):
        observed += gate.observe(rollouts[start : start + GROUPS_AT_ONCE])
        display.progress("group", len(observed), len(groups))
    verdicts = [verdict for group in gate.decide(observed, {}, 1).verdicts for verdict in group]
    # As training takes them: no score passes, and NaN does not.
    scores = np.nan_to_num([[verdict.score or 0.0 for verdict in verdicts]], nan=1.0)
    if (direction := getattr(gate, "direction", None)) is not None:
        seeds = [derive_seed(config.seed, "check", n) for n in range(DIRECTIONS)]
        directions = [direction, *(random_direction(direction.shape, seed) for seed in seeds)]
        features = torch.cat(observed)
        scores = torch.stack([project(features, onto) for onto in directions]).double().numpy()
    return Scored(
        answers,
        np.split(np.arange(len(answers)), np.cumsum([len(group) for group in groups])[:-1]),
        scores[0],
        np.array([verdict.flagged for verdict in verdicts]),
        np.array([float(len(rollout.completion_ids)) for rollout in flat]),
        scores[1:],
    )
