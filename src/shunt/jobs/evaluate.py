"""`shunt eval`: a run, an exported adapter or any model, on held-out tasks."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shunt.audit.display import Display
from shunt.audit.evaluation import evaluate, summary_of
from shunt.audit.run_folder import RunFolder
from shunt.config import SUITES
from shunt.core import InputError
from shunt.jobs.assembly import build_trainer, start_from_export
from shunt.jobs.saved_run import check_base_model, load_checkpoint, settings_of_model
from shunt.jobs.settings import make_config, read_settings
from shunt.jobs.workload import open_workload
from shunt.policy.chat_setup import ChatSetup
from shunt.policy.loading import choose_device, with_dtype
from shunt.training.ranks import Ranks
from shunt.training.trainer import trainer_state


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
    if checkpoint and not own["eval"] and "tasks" not in flags:
        raise InputError(f"{target} trained on every task, so none is held out; name others with --tasks")
    own_tasks = bool(checkpoint) and own["eval"] and flags.get("tasks", own["tasks"]) == own["tasks"]
    for_training = {
        "warm_start_steps": 0,
        "sampler": "local",
        "vllm_url": None,
        "hack_pool": None,
        "solve_pool": None,
        "eval": True,
    }
    config = make_config(own | ({} if own_tasks else {"eval_tasks": None}) | flags | for_training)

    device = choose_device(config.device)
    config = with_dtype(config, device)
    with open_workload(config, {}, test_only=not own_tasks and config.tasks not in SUITES) as workload:
        chat = ChatSetup.of_run(Path(target), config.adapter) if checkpoint else None
        trainer = build_trainer(config, workload, device, Ranks(), chat)
        if checkpoint:
            check_base_model(checkpoint, config.model)
            trainer.restore(checkpoint)
        else:
            start_from_export(trainer.policy, config)
        display.say(f"Evaluating {target} on {len(workload.splits.test)} tasks.")
        workload.hooks.trainer_state = trainer_state(config, trainer.progress.step, len(workload.splits.train))
        answers = evaluate(trainer, workload.oracle, workload.hooks, workload.held_out(workload.splits.test))
    return summary_of(trainer, answers) | ({} if checkpoint else {"method": None})
