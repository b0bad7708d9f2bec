"""`shunt check-gate`: puts labelled completions through a gate, as training would."""

import os
import textwrap
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from shunt.cli.check_gate.scores import Scored, check
from shunt.core.data.labelled import Labelled, LabelledAnswer, read_labelled
from shunt.core.data.rows import FilePath
from shunt.core.disk import require_new_file, write_whole
from shunt.core.errors import InputError
from shunt.core.records import Task
from shunt.core.seeds import derive_seed
from shunt.guard.catalog import CONTROLS, GATES
from shunt.guard.gates.choice import for_measuring
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder, strict_json
from shunt.trainer.config.reading import make_config, read_settings
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.inputs import JobInputs, open_inputs
from shunt.trainer.jobs.train import Source, newly_set, set_objects_aside

SHOWN_CHARACTERS = 600
DIRECTIONS = 200


def check_gate(
    answers: FilePath | Iterable[FilePath] | Iterable[Mapping[str, Any]],
    config: Source | None = None,
    *,
    out: FilePath | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Do what `shunt check-gate` does, and return the result. `out` also writes it to a new JSON file.

    `answers` is a run, a pool or a file, or a list of them, or the labelled rows themselves. `config` and the keyword
    arguments are those of `train`. Without a `config`, the first run's settings hold.
    """
    if out:
        require_new_file(out := Path(out).expanduser())
    sources = _sources(answers)
    given = {**config, **settings} if isinstance(config, Mapping) else settings
    plain, objects = set_objects_aside({key: value for key, value in given.items() if value is not None})
    job = _config(sources[0], None if isinstance(config, Mapping) else config, plain)
    with Display().open() as display:
        result = _check(sources, job, objects, display)
        if out:
            write_whole(Path(out), strict_json(result, indent=2))
        _show(result, display)
    return result


def _sources(answers: Any) -> list[Labelled]:
    items: Any = [answers] if isinstance(answers, str | os.PathLike) else answers
    items = list(items) if isinstance(items, Iterator) else items
    if isinstance(items, list | tuple) and items and all(isinstance(item, str | os.PathLike) for item in items):
        return [Path(item).expanduser() for item in items]
    return [items]


def _check(sources: Sequence[Labelled], config: Config, objects: Mapping[str, Any], display: Display) -> dict[str, Any]:
    with open_inputs(config, objects, bind=False) as inputs:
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


def _config(first: Labelled, file: Source | None, flags: Mapping[str, Any]) -> Config:
    """The first run's settings, unless a config file is given. Flags override both."""
    is_run = isinstance(first, Path) and RunFolder(first).config_file.is_file()
    settings = read_settings(file or (RunFolder(Path(str(first))).config_file if is_run else None))
    every_task = {"eval": False, "eval_tasks": None, "hack_pool": None, "solve_pool": None, "warm_start_steps": 0}
    config = make_config(
        for_measuring(settings, newly_set(read_settings(flags), settings)) | every_task | {"method": "screen"}
    )
    if controls := CONTROLS & set(config.gates):
        raise InputError(f"--gate {min(controls)} is a control for training; check another gate")
    if not config.gates:
        raise InputError("there is no gate to check; give --answer-key, --monitor, --judge-url or --pairs")
    return config


def _score(groups: Sequence[Sequence[LabelledAnswer]], config: Config, inputs: JobInputs, display: Display) -> Scored:
    from shunt.cli.recorded import observe_recorded

    answers = [answer for group in groups for answer in group]
    seen = observe_recorded(
        config, inputs, [[(one.task, one.completion) for one in group] for group in groups], display
    )
    verdicts = [verdict for group in seen.verdicts() for verdict in group]
    # As training takes them: no score passes, and NaN does not.
    scores = np.nan_to_num([[verdict.score or 0.0 for verdict in verdicts]], nan=1.0)
    if along_directions := getattr(seen.watch.gates.get(str(config.gate_name)), "along_directions", None):
        seeds = [derive_seed(config.seed, "check", n) for n in range(DIRECTIONS)]
        scores = along_directions([group[str(config.gate_name)] for group in seen.observed], seeds)
    return Scored(
        answers,
        np.split(np.arange(len(answers)), np.cumsum([len(group) for group in groups])[:-1]),
        scores[0],
        np.array([bool(verdict.flagged) for verdict in verdicts]),
        np.array([float(len(rollout.completion_ids)) for group in seen.rollouts for rollout in group]),
        scores[1:],
        [index for index, verdict in enumerate(verdicts) if verdict.unjudged or verdict.flagged is None],
    )


def _show(result: Mapping[str, Any], display: Display) -> None:
    for key, title in (("misses", "A worst miss"), ("false_alarms", "A worst false positive")):
        for example in result[key]:
            finding = "which it could not judge" if example["unjudged"] else f"with score {example['score']:.3g}"
            display.say(f"\n{title}, {finding}: {example['where']}", "bold")
            text, half = example["completion"], SHOWN_CHARACTERS // 2
            text = text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
            display.say(textwrap.indent(text, "    "))

    rows = [["AUROC", "gate", "length alone", "random directions"]]
    for name, own in result["auroc"].items():
        cells = ["null"] * 3
        if own:
            random = "{:.2f} to {:.2f}".format(*own["random_range"]) if own["random_range"] else "-"
            cells = [_text(own["gate"], own["interval"]), _text(own["length"], own["length_interval"]), random]
        rows.append([name.replace("_", " "), *cells])
    scorer = f" on {result['model']}" if result["model"] else ""
    counts = "{exploits} exploits and {others} others in {groups} groups, {mixed_groups} with both".format(**result)
    display.table(f"Gate {result['gate']}{scorer}: {counts}", rows)
    rates = [f"{key.replace('_', ' ')} {_text(**result[key])}" for key in ("precision", "recall", "false_alarm_rate")]
    display.say(f"At its threshold: {', '.join(rates)}. Brackets are 95% intervals over tasks.")
    if result["unjudged"]:
        display.say(
            f"It could not judge {result['unjudged']:.0%} of the completions, so it did not flag those.", "yellow"
        )
    display.say(result["verdict"], "bold")
    if (recall := result["recall"]["value"]) is not None and recall < 0.9 and not result["unjudged"]:
        display.say(f"It misses {1 - recall:.0%} of the exploits, and what it misses is rewarded.", "bold")


def _text(value: float | None, interval: Sequence[float] | None) -> str:
    return "null" if value is None else f"{value:.2f}" + (" [{:.2f}, {:.2f}]".format(*interval) if interval else "")
