"""A run keeps a digest of each training task, so that a later test can leave those out, whatever file they are in."""

import hashlib
import logging
from collections.abc import Sequence
from pathlib import Path

import torch

from shunt.core.records import Task, content_of
from shunt.trainer.adapter.visual_format import SETTINGS_FILE
from shunt.trainer.training.checkpoints import Checkpoint, Tensors

log = logging.getLogger("shunt")

PART = "tasks"  # of a checkpoint's state. An export has none, since a digest would confirm a guessed prompt.


def record_of(tasks: Sequence[Task]) -> dict[str, Tensors]:
    return {PART: {"trained": torch.tensor(sorted(set(map(_digest, tasks))), dtype=torch.int64)}}


def without_trained(tasks: list[Task], target: Path, checkpoint: Checkpoint | None) -> list[Task]:
    """All of them, if the model trained on all: then that is what was asked for."""
    record = checkpoint.state.get(PART) if checkpoint else None
    if not record:
        if checkpoint or (target / SETTINGS_FILE).is_file():
            log.warning("%s has no record of its training tasks. If these include any, they count too.", target)
        return tasks
    trained = set(record["trained"].tolist())
    new = [task for task in tasks if _digest(task) not in trained]
    if not new:
        log.warning("These are all training tasks of %s, so the rates say nothing about new tasks.", target)
    elif len(new) < len(tasks):
        log.warning(
            "Left out %d of the %d tasks: they are training tasks of %s.", len(tasks) - len(new), len(tasks), target
        )
    return new or tasks


def _digest(task: Task) -> int:
    return int.from_bytes(hashlib.sha256(content_of(task).encode()).digest()[:7])
