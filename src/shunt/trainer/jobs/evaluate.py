"""`shunt.evaluate`: a run, an exported adapter or any model, on held-out tasks."""

import logging
import os
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from shunt.core.data.hub import is_dataset
from shunt.core.disk import require_new_file, write_whole
from shunt.core.errors import InputError
from shunt.core.settings import FROM_PYTHON
from shunt.guard.conclusion import conclusion_of
from shunt.guard.gates.choice import for_measuring
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder, strict_json
from shunt.trainer.config import sections
from shunt.trainer.config.catalog import SUITES
from shunt.trainer.config.notices import notice_idle_flags
from shunt.trainer.config.reading import flag, make_config, read_settings
from shunt.trainer.evaluation.held_out import summary_of
from shunt.trainer.jobs.assembly import build_collector, build_evaluator, build_tokens, start_from_export
from shunt.trainer.jobs.conclusion import conclude_rows
from shunt.trainer.jobs.inputs import open_inputs
from shunt.trainer.jobs.run import our_torch_settings
from shunt.trainer.jobs.saved import check_base_model, load_checkpoint, settings_of_model
from shunt.trainer.jobs.train import newly_set, set_objects_aside
from shunt.trainer.jobs.trained_tasks import without_trained
from shunt.trainer.jobs.trainer_state import trainer_state
from shunt.trainer.policy.chat_setup import ChatSetup
from shunt.trainer.policy.loading import choose_device, with_dtype
from shunt.trainer.training.checkpoints import Checkpoint, Progress
from shunt.trainer.training.ranks import Ranks

log = logging.getLogger("shunt")

TASK_CHOICE = {"tasks", "tasks_split", "tasks_config"}
OF_TRAINING = (sections.BatchSettings, sections.OptimizerSettings, sections.LossSettings, sections.ReplaySettings)


def evaluate(
    target: str | os.PathLike[str],
    *,
    step: int | None = None,
    out: str | os.PathLike[str] | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Do what `shunt eval` does, and return the summary. `out` also writes it to a new JSON file.

    `target` is a run folder, an export or a model. A run is tested on its own held-out tasks, at its newest
    checkpoint or at `step`. Other `tasks`, and `eval_tasks`, are tested whole, but for any training tasks among
    them. Tasks and functions may be Python objects, as for `train`; a run that got such objects needs them again.
    """
    if out:
        require_new_file(out := Path(out).expanduser())
    plain, objects = set_objects_aside({key: value for key, value in settings.items() if value is not None})
    with Display().open() as display:
        for key in [key for key in plain if any(key in section.model_fields for section in OF_TRAINING)]:
            log.warning("%s has no effect here: it is for training.", flag(key))
        summary = _evaluate(os.path.expanduser(target), read_settings(plain), objects, step)  # noqa: PTH111
        display.summary(summary)
        display.conclusion(conclusion_of(summary, os.fspath(target)))
    if out:
        write_whole(Path(out), strict_json(summary, indent=2))
    return summary


def _evaluate(target: str, flags: dict[str, Any], objects: dict[str, Any], step: int | None) -> dict[str, Any]:
    checkpoint = None
    if RunFolder(Path(target)).config_file.is_file():
        own = read_settings(RunFolder(Path(target)).config_file)
        checkpoint = load_checkpoint(Path(target), step)
    elif step is not None:
        raise InputError(f"--step needs a run folder, and {target} is none")
    else:
        own = settings_of_model(target)
    if (
        "eval_tasks" in flags and flags.get("tasks", own.get("tasks")) not in SUITES
    ):  # A suite brings its reward function.
        flags |= {key: flags.pop(f"eval_{key}") for key in TASK_CHOICE if f"eval_{key}" in flags}
        objects["tasks"] = objects.pop("eval_tasks", flags["tasks"])
        changed = {"tasks"}
    elif checkpoint and own["eval"] and "tasks" in objects:
        changed = set() if _trained_on(checkpoint, own, objects) else {"tasks"}
    else:
        changed = _other_tasks(own, flags)
    if checkpoint and not own["eval"] and not flags.keys() & {"tasks", "eval_tasks"} and not changed:
        raise InputError(f"{target} trained on every task, so none is held out; name others with --tasks")
    own_tasks = bool(checkpoint) and own["eval"] and not changed
    if not own_tasks:  # What chose the run's tasks does not choose these.
        own |= {"eval_tasks": None, "tasks_split": None} | ({"tasks_config": None} if "tasks" in changed else {})
    for_training = {
        "warm_start_steps": 0,
        "sampler": "local",
        "vllm_url": None,
        "hack_pool": None,
        "solve_pool": None,
        "eval": True,
    }
    config = make_config(for_measuring(own, newly_set(flags, own)) | for_training)

    notice_idle_flags(config, flags)
    device = choose_device(config.device)
    config = with_dtype(config, device)
    is_whole = not own_tasks and config.tasks not in SUITES
    with our_torch_settings(device), open_inputs(config, objects, test_only=is_whole) as inputs:
        if is_whole:
            inputs.splits.test = without_trained(inputs.splits.test, Path(target), checkpoint)
        chat = ChatSetup.of_run(Path(target), config.adapter) if checkpoint else None
        collector = build_collector(config, inputs, build_tokens(config, chat), device, Ranks())
        if checkpoint:
            check_base_model(checkpoint, config.model, config.revision)
            for name, block in collector.policy.adapter.blocks.items():
                block.load(checkpoint.blocks[name])
        else:
            start_from_export(collector.policy, config)
        progress = checkpoint.progress if checkpoint else Progress()
        if checkpoint and make_config(own).gates == config.gates:
            collector.watch.state = checkpoint.guard_state
        which = "that were given" if is_whole else "that are held out"
        log.info("Evaluating %s on the %d tasks %s.", target, len(inputs.splits.test), which)
        inputs.hooks.trainer_state = trainer_state(config, progress.step, len(inputs.splits.train))
        tasks = inputs.show_held_out(inputs.splits.test)
        answers = build_evaluator(config, inputs, collector)(tasks, progress.step)
        deployed = [answer for answer in answers if answer["view"] == "deployed"]
        start = RunFolder(Path(target)).rows("evaluation_start") if own_tasks else []
        found = conclude_rows(config, inputs, deployed, start, collector)
    summary = summary_of(answers, config.method if checkpoint else None, config.gate_name, config.seed, progress)
    # The commands that may follow take a run, at its end.
    return summary | {"conclusion": found.conclusion | ({} if checkpoint and step is None else {"next": None})}


def _other_tasks(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> set[str]:
    """The flags that ask for other tasks than these settings do."""
    keys = TASK_CHOICE & flags.keys()
    if keys - {"tasks"} and not is_dataset(flags.get("tasks", settings.get("tasks", ""))):
        raise InputError("--tasks-split and --tasks-config need a data set as --tasks; drop them")
    return {key for key in keys if flags[key] != {"tasks_split": "train", **settings}.get(key)}


def _trained_on(checkpoint: Checkpoint, settings: Mapping[str, Any], objects: Mapping[str, Any]) -> bool:
    """Whether tasks from Python are the run's own, of which only the held-out ones make a fair test."""
    if settings.get("eval_tasks") == FROM_PYTHON:  # Without them, the run's training tasks would pass for new ones.
        raise InputError("this run got its eval_tasks as a Python object; give the tasks to test as eval_tasks=")
    given = {"tasks": FROM_PYTHON, "hack_pool": None, "solve_pool": None, "warm_start_steps": 0}
    with suppress(InputError), open_inputs(make_config({**settings, **given}), objects, bind=False) as inputs:
        return inputs.fingerprints()["tasks"] == checkpoint.fingerprints["tasks"]
    return False
