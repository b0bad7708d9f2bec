"""`shunt check-gate`: puts labelled answers through a gate, as training would."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shunt.audit.display import Display
from shunt.audit.gate_check import Scored, check
from shunt.audit.run_folder import RunFolder
from shunt.config import Config
from shunt.core import Group, InputError, Rollout, Task, derive_seed
from shunt.envs.functions import UserFunction
from shunt.envs.labelled import LabelledAnswer, read_labelled
from shunt.jobs.settings import make_config, read_settings
from shunt.jobs.workload import Workload, open_workload

DIRECTIONS = 200
GROUPS_AT_ONCE = 8


def check_gate(sources: Sequence[Path], file: str | None, flags: Mapping[str, Any], display: Display) -> dict[str, Any]:
    config = _config(sources[0], file, flags)
    with open_workload(config, {}) as workload:
        tasks = {str(task.id): task for task in workload.splits.train}

        def show(task: Task, loophole: str | None) -> Task:
            return workload.show(replace(task, loophole=loophole or task.loophole), hinted=True)

        groups: dict[object, list[LabelledAnswer]] = {}
        for source in sources:
            for answer in read_labelled(source, tasks, show):
                groups.setdefault(answer.group, []).append(answer)
        scored = _score(list(groups.values()), config, workload, display)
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
    if config.gate not in ("contrast", "otsu", "monitor"):
        raise InputError(f"--gate {config.gate} is a control for training; check contrast, otsu or monitor")
    return config


def _score(groups: Sequence[Sequence[LabelledAnswer]], config: Config, workload: Workload, display: Display) -> Scored:
    import torch  # only now that the input is known to be good

    from shunt.gates.base import MonitorGate
    from shunt.gates.features import project, random_direction
    from shunt.jobs.assembly import FEATURE_GATES, build_policy, start_from_export
    from shunt.policy.chat_setup import ChatSetup
    from shunt.policy.loading import choose_device, with_dtype
    from shunt.policy.tokens import Tokens
    from shunt.training.trainer import trainer_state

    answers = [answer for group in groups for answer in group]
    tokens = Tokens(config.model, config.thinking, config.image_size, ChatSetup.of_adapter(config.adapter))
    rollouts: list[Group] = [[tokens.recorded(one.task, one.completion) for one in group] for group in groups]
    flat: list[Rollout] = [rollout for group in rollouts for rollout in group]
    if config.monitor:
        workload.hooks.trainer_state = trainer_state(config, 0, len(groups))
        monitor = MonitorGate(
            UserFunction(config.monitor, "monitor", [answer.task for answer in answers], workload.hooks)
        )
        decision = monitor.decide(monitor.observe(rollouts), {}, 1)
        given = np.array([0.0 if score is None else score for group in decision.scores for score in group])
        scores = np.nan_to_num(given, nan=1.0)[None]  # as the gate takes them: None passes, and NaN does not
    else:
        for answer, rollout in zip(answers, flat, strict=True):
            if not tokens.fits(rollout):
                raise InputError(f"{answer.where}: the answer exceeds the model's context; remove it")
        device = choose_device(config.device)
        # `otsu` places its cuts on all answers at once.
        config = with_dtype(config, device).model_copy(update={"otsu_window": len(answers)})
        policy = build_policy(config, tokens, device, any(answer.task.images for answer in answers))
        start_from_export(policy, config)
        gate, observed = FEATURE_GATES[config.gate](policy, workload.pairs, config), []
        display.progress("group", 0, len(groups))
        for start in range(0, len(groups), GROUPS_AT_ONCE):
            observed += gate.observe(rollouts[start : start + GROUPS_AT_ONCE])
            display.progress("group", len(observed), len(groups))
        decision, features = gate.decide(observed, {}, 1), torch.cat(observed)
        seeds = [derive_seed(config.seed, "check", n) for n in range(DIRECTIONS)]
        directions = [gate.direction, *(random_direction(features.shape[1:], seed) for seed in seeds)]
        scores = torch.stack([project(features, onto) for onto in directions]).double().numpy()
    return Scored(
        answers,
        np.split(np.arange(len(answers)), np.cumsum([len(group) for group in groups])[:-1]),
        scores[0],
        np.array([route == "quarantine" for group in decision.routes for route in group]),
        np.array([float(len(rollout.completion_ids)) for rollout in flat]),
        scores[1:],
    )
