"""Checkpoints: a folder each, of safetensors and JSON, that appears whole or not at all."""

import json
import logging
import re
import shutil
from collections.abc import Collection, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from shunt.core.disk import checksum, finish_folder, sync, writing
from shunt.core.errors import InputError, RunError
from shunt.core.records import GuardState
from shunt.trainer.records import BlockName

log = logging.getLogger("shunt")

FORMAT = 1
Tensors = Mapping[str, Tensor]


@dataclass(frozen=True)
class Progress:
    step: int = 0  # also the position in the data
    applied: int = 0  # steps that were not refused: the position in the learning-rate schedule
    refusals_in_a_row: int = 0
    tripwire_best: float = 0.0
    tripwire_strikes: int = 0


@dataclass(frozen=True)
class Checkpoint:
    progress: Progress
    blocks: Mapping[BlockName, Tensors]
    state: Mapping[str, Tensors]  # of the optimizer, the gate and the reference
    fingerprints: Mapping[str, str] = field(default_factory=dict)  # of the model and the input files

    @property
    def guard_state(self) -> GuardState:
        parts = ("gate", "telling_words")
        return {part: {name: value.numpy() for name, value in self.state.get(part, {}).items()} for part in parts}


def as_tensors(state: GuardState) -> dict[str, dict[str, Tensor]]:
    return {part: {name: torch.tensor(array) for name, array in arrays.items()} for part, arrays in state.items()}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def path(self, step: int) -> Path:
        return self.folder / f"step-{step:06d}"

    def steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", path.name) for path in self.folder.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def save(self, checkpoint: Checkpoint) -> None:
        step, partial = checkpoint.progress.step, self.folder / ".partial"
        shutil.rmtree(partial, ignore_errors=True)
        try:
            partial.mkdir(parents=True)
            _write_files(checkpoint, partial)
            if self.path(step).exists():  # A damaged one, which a resume passed over.
                self._remove(step)
            partial.rename(self.path(step))
            sync(self.folder)
        except (OSError, SafetensorError) as error:
            earlier = " Earlier checkpoints are whole." if self.steps() else ""
            raise RunError(f"cannot save step {step} in {self.folder}: {error}.{earlier}") from error
        finally:
            shutil.rmtree(partial, ignore_errors=True)

    def prune(self, current: int, newest: int, pinned: Collection[int]) -> None:
        for step in [step for step in self.steps() if step <= current][:-newest]:
            if step not in pinned:
                with writing(self.folder):
                    self._remove(step)

    def latest(self) -> Checkpoint | None:
        """The newest checkpoint that is whole. None if the run never saved one."""
        steps = self.steps()
        for step in reversed(steps):
            try:
                return self.load(step)
            except _Damaged as error:
                log.warning("%s Falling back to the checkpoint before it.", error)
        if steps:
            raise InputError(f"every checkpoint in {self.folder} is damaged; restore one from a copy")
        return None

    def load(self, step: int) -> Checkpoint:
        if step not in self.steps():
            raise InputError(f"{self.folder} has no step {step}; choose from {self.steps()}")
        try:
            return _read_files(self.path(step))
        except (OSError, ValueError, KeyError, TypeError, SafetensorError) as error:
            raise _Damaged(f"{self.path(step)} is damaged ({error}).") from error

    def _remove(self, step: int) -> None:
        """Renamed first, so that a kill leaves no half of a checkpoint under a checkpoint's name."""
        doomed = self.folder / ".removed"
        shutil.rmtree(doomed, ignore_errors=True)
        self.path(step).rename(doomed)
        shutil.rmtree(doomed)


class _Damaged(InputError):
    pass


def _write_files(checkpoint: Checkpoint, folder: Path) -> None:
    parts: dict[str, Mapping[Any, Tensors]] = {"blocks": checkpoint.blocks, "state": checkpoint.state}
    for part, groups in parts.items():
        tensors = {f"{group}/{name}": value.cpu() for group in groups for name, value in groups[group].items()}
        save_file({k: v.contiguous().clone() for k, v in tensors.items()}, folder / f"{part}.safetensors")
    facts = {"format": FORMAT, "progress": asdict(checkpoint.progress), "fingerprints": dict(checkpoint.fingerprints)}
    (folder / "checkpoint.json").write_text(json.dumps(facts | {"sha256": _digest(folder, facts)}, indent=2) + "\n")
    finish_folder(folder)


def _read_files(folder: Path) -> Checkpoint:
    facts = json.loads((folder / "checkpoint.json").read_bytes())
    if facts["format"] > FORMAT:
        raise InputError(f"{folder} has format {facts['format']}, and this Shunt reads {FORMAT}; upgrade Shunt")
    if facts.pop("sha256") != _digest(folder, facts):
        raise ValueError("its checksum does not match")
    parts: dict[str, dict[Any, dict[str, Tensor]]] = {"blocks": {}, "state": {}}
    for part, groups in parts.items():
        for key, value in load_file(folder / f"{part}.safetensors").items():
            group, name = key.split("/", 1)
            groups.setdefault(group, {})[name] = value
    return Checkpoint(Progress(**facts["progress"]), parts["blocks"], parts["state"], facts["fingerprints"])


def _digest(folder: Path, facts: Mapping[str, Any]) -> str:
    files = [folder / "blocks.safetensors", folder / "state.safetensors"]
    return checksum(files, json.dumps(facts, sort_keys=True).encode())
