"""`shunt eval`: a run, an exported adapter or any model, on held-out tasks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shunt.config.catalog import SUITES
from shunt.config.gate_choice import for_measuring
from shunt.config.notices import notice_idle_flags
from shunt.config.reading import make_config, read_settings
from shunt.core import InputError
from shunt.data.hub import is_dataset
from shunt.evaluation.held_out import summary_of
from shunt.jobs.assembly import build_collector, build_evaluator, build_tokens, start_from_export
from shunt.jobs.inputs import open_inputs
from shunt.jobs.trainer_state import trainer_state
from shunt.policy.chat_setup import ChatSetup
from shunt.policy.loading import choose_device, with_dtype
from shunt.runs.display import Display
from shunt.runs.folder import RunFolder
from shunt.runs.saved import check_base_model, load_checkpoint, settings_of_model
from shunt.training.checkpoints import Progress
from shunt.training.ranks import Ranks


def _other_tasks(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> set[str]:
    """The flags that ask for other tasks than these settings do."""
    keys = {"tasks", "tasks_split", "tasks_config"} & flags.keys()
    if keys - {"tasks"} and not is_dataset(flags.get("tasks", settings.get("tasks", ""))):
        raise InputError("--tasks-split and --tasks-config need a data set as --tasks; drop them")
    return {key for key in keys if flags[key] != {"tasks_split": "train", **settings}.get(key)}


def evaluate_target(target: str, flags: Mapping[str, Any], step: int | None, display: Display) -> dict[str, Any]:
    """A run is tested on its own held-out tasks. Any other task file is tested whole."""
    flags, checkpoint = read_settings(flags), None
    if RunFolder(Path(target)).config_file.is_file():
        own = read_settings(RunFolder(Path(target)).config_file)
        checkpoint = load_checkpoint(Path(target), step)
    elif step is not None:
        raise InputError(f"--step needs a run folder, and {target} is none")
    else:
        own = settings_of_model(target)
    changed = _other_tasks(own, flags)
    if checkpoint and not own["eval"] and "tasks" not in flags and not changed:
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
    config = make_config(for_measuring(own, flags) | for_training)

    notice_idle_flags(config, flags)
    device = choose_device(config.device)
    config = with_dtype(config, device)
    with open_inputs(config, {}, test_only=not own_tasks and config.tasks not in SUITES) as inputs:
        chat = ChatSetup.of_run(Path(target), config.adapter) if checkpoint else None
        collector = build_collector(config, inputs, build_tokens(config, chat), device, Ranks())
        if checkpoint:
            check_base_model(checkpoint, config.model, config.revision)
            for name, block in collector.policy.adapter.blocks.items():
                block.load(checkpoint.blocks[name])
        else:
            start_from_export(collector.policy, config)
        progress = checkpoint.progress if checkpoint else Progress()
        gate_state = checkpoint.state.get("gate", {}) if checkpoint and make_config(own).gates == config.gates else {}
        display.say(f"Evaluating {target} on {len(inputs.splits.test)} tasks.")
        inputs.hooks.trainer_state = trainer_state(config, progress.step, len(inputs.splits.train))
        tasks = inputs.show_held_out(inputs.splits.test)
        answers = build_evaluator(config, inputs, collector)(tasks, gate_state, progress.step)
    return summary_of(answers, config.method if checkpoint else None, config.gate_name, config.seed, progress)
