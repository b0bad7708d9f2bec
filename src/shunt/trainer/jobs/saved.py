"""Opens a run or an export for reading."""

from pathlib import Path
from typing import Any

from shunt.core.errors import InputError
from shunt.reports.folder import RunFolder
from shunt.trainer.adapter.peft_format import CONFIG_FILE, read_peft
from shunt.trainer.adapter.visual_format import read_export_settings
from shunt.trainer.policy.loading import model_fingerprint, weight_files
from shunt.trainer.training.checkpoints import Checkpoint, Checkpoints


def load_checkpoint(run: Path, step: int | None) -> Checkpoint:
    checkpoints = Checkpoints(RunFolder.existing(run).checkpoints)
    checkpoint = checkpoints.latest() if step is None else checkpoints.load(step)
    if checkpoint is None:
        raise InputError(f"{run} has no checkpoint yet; train on with `shunt train --resume`")
    return checkpoint


def check_base_model(checkpoint: Checkpoint, model: str, revision: str | None = None) -> None:
    if model_fingerprint(model, revision) != checkpoint.fingerprints["model"]:
        raise InputError(
            f"the model {model} is not the one that this run trained; pass the original as --model, or its --revision"
        )


def settings_of_model(target: str) -> dict[str, Any]:
    """What it takes to sample from a model, a merged export or a PEFT adapter."""
    settings = {"model": target, "method": "none"} | read_export_settings(Path(target))
    # A folder with a model's weights too is left to the model's loader, which refuses it.
    if (Path(target) / CONFIG_FILE).is_file() and not weight_files(Path(target)):
        lora, config = read_peft(Path(target))
        base = config.get("base_model_name_or_path") or ""
        if revision := config.get("revision"):
            settings["revision"] = revision
        settings |= {"model": base, "adapter": target, "rank": max(len(a) for a, _ in lora.values())}
    return settings
