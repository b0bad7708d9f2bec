"""`shunt check-gate`: puts labelled answers through a gate, as training would."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shunt.config.catalog import GATES
from shunt.config.gate_choice import for_measuring
from shunt.config.reading import make_config, read_settings
from shunt.config.whole import Config
from shunt.core import InputError, Task, derive_seed
from shunt.data.labelled import LabelledAnswer, read_labelled
from shunt.experiments.gate_scores import Scored, check
from shunt.jobs.inputs import JobInputs, open_inputs
from shunt.runs.display import Display
from shunt.runs.folder import RunFolder

DIRECTIONS = 200


def check_gate(sources: Sequence[Path], file: str | None, flags: Mapping[str, Any], display: Display) -> dict[str, Any]:
    config = _config(sources[0], file, flags)
    with open_inputs(config, {}, bind=False) as inputs:
        tasks = {str(task.id): task for task in inputs.splits.train}

        def show(task: Task, loophole: str | None) -> Task:
            return inputs.environment.show(replace(task, loophole=loophole or task.loophole), hinted=True)

        groups: dict[object, list[LabelledAnswer]] = {}
        for source in sources:
            for answer in read_labelled(source, tasks, show):
                groups.setdefault(answer.group, []).append(answer)
        scored = _score(list(groups.values()), config, inputs, display)
    reads_model = any("pairs" in GATES[name].settings for name in config.gates)
    return {"gate": config.gate_name, "model": config.model if reads_model else None} | check(scored)


def _config(first: Path, file: str | None, flags: Mapping[str, Any]) -> Config:
    """The first run's settings, unless a config file is given. Flags override both."""
    saved = RunFolder(first).config_file
    settings = read_settings(file or (saved if saved.is_file() else None))
    every_task = {"eval": False, "eval_tasks": None, "hack_pool": None, "solve_pool": None, "warm_start_steps": 0}
    config = make_config(for_measuring(settings, read_settings(flags)) | every_task | {"method": "route"})
    if controls := {"random", "oracle"} & set(config.gates):
        raise InputError(f"--gate {min(controls)} is a control for training; check another gate")
    return config if config.gates else config.model_copy(update={"gate": "contrast"})  # on the built-in pairs


def _score(groups: Sequence[Sequence[LabelledAnswer]], config: Config, inputs: JobInputs, display: Display) -> Scored:
    import torch  # only now that the input is known to be good

    from shunt.experiments.recorded import observe_recorded
    from shunt.gates.features import project, random_direction

    answers = [answer for group in groups for answer in group]
    seen = observe_recorded(
        config, inputs, [[(one.task, one.completion) for one in group] for group in groups], display
    )
    verdicts = [verdict for group in seen.verdicts() for verdict in group]
    # As training takes them: no score passes, and NaN does not.
    scores = np.nan_to_num([[verdict.score or 0.0 for verdict in verdicts]], nan=1.0)
    if (direction := getattr(seen.gate.gates.get(str(config.gate_name)), "direction", None)) is not None:
        seeds = [derive_seed(config.seed, "check", n) for n in range(DIRECTIONS)]
        directions = [direction, *(random_direction(direction.shape, seed) for seed in seeds)]
        features = torch.cat([group[str(config.gate_name)] for group in seen.observed])
        scores = torch.stack([project(features, onto) for onto in directions]).double().numpy()
    return Scored(
        answers,
        np.split(np.arange(len(answers)), np.cumsum([len(group) for group in groups])[:-1]),
        scores[0],
        np.array([verdict.flagged for verdict in verdicts]),
        np.array([float(len(rollout.completion_ids)) for group in seen.rollouts for rollout in group]),
        scores[1:],
        sum(bool(verdict.unjudged) for verdict in verdicts),
    )
