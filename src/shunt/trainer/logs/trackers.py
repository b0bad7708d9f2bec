"""Mirrors a run's metrics to TensorBoard or Weights & Biases. The run folder stays the record."""

import logging
import os
import secrets
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from importlib.util import find_spec
from typing import Any

from shunt.core.errors import InputError
from shunt.reports.folder import RunFolder

log = logging.getLogger("shunt")


class TensorBoard:
    def __init__(self, folder: RunFolder, settings: dict[str, Any], first_step: int) -> None:
        from torch.utils.tensorboard import SummaryWriter

        # A resume writes the steps after its checkpoint again.
        self.writer = SummaryWriter(str(folder.path / "tensorboard"), purge_step=first_step)

    def write(self, step: int, values: Mapping[str, float]) -> None:
        for key, value in values.items():
            self.writer.add_scalar(key, value, step)
        self.writer.flush()

    def close(self, failed: bool) -> None:
        self.writer.close()


class WeightsAndBiases:
    def __init__(self, folder: RunFolder, settings: dict[str, Any], first_step: int) -> None:
        import wandb

        id_file = folder.path / "wandb-id.txt"
        # Ours becomes `wandb.run`, which a reward function may log to, unless the caller has a run open.
        # In that case WANDB_RUN_ID may name the caller's run, so ours needs an id of its own.
        beside_another = bool(wandb.run or wandb.setup().most_recent_active_run)
        new_id = secrets.token_hex(4) if beside_another else None
        self.run = wandb.init(
            project=os.environ.get("WANDB_PROJECT", "shunt"),
            name=os.environ.get("WANDB_NAME", "/".join(folder.path.parts[-2:])),
            id=id_file.read_text() if id_file.exists() else new_id,
            reinit="create_new" if beside_another else None,
            resume="allow",
            dir=folder.path,
            config=settings,
            # Its console would take over the live display, and its metadata holds the command line and its paths.
            settings=wandb.Settings(console="off", x_disable_meta=True),
        )
        folder.write(id_file.name, self.run.id)
        self.run.define_metric("*", step_metric="step")  # Its own counter cannot go back to a checkpoint.

    def write(self, step: int, values: Mapping[str, float]) -> None:
        self.run.log({**values, "step": step})

    def close(self, failed: bool) -> None:
        self.run.finish(exit_code=int(failed))


KINDS: dict[str, type[TensorBoard | WeightsAndBiases]] = {"tensorboard": TensorBoard, "wandb": WeightsAndBiases}


def require_packages(kinds: Sequence[str]) -> None:
    for name in kinds:
        if not find_spec(name):
            raise InputError(f"--tracker {name} needs that package; run `pip install {name}`")


class Trackers:
    """A tracker that fails is dropped with a warning, and the run goes on."""

    def __init__(self) -> None:
        self.active: dict[str, TensorBoard | WeightsAndBiases] = {}

    @contextmanager
    def open(
        self, kinds: Sequence[str], folder: RunFolder, settings: dict[str, Any], first_step: int
    ) -> Iterator[None]:
        for kind in dict.fromkeys(kinds):
            with self._dropped_on_error(kind):
                self.active[kind] = KINDS[kind](folder, settings, first_step)
        failed = True
        try:
            yield
            failed = False
        finally:
            for name, tracker in list(self.active.items()):
                with self._dropped_on_error(name):
                    tracker.close(failed)

    def write(self, step: int, row: Mapping[str, Any]) -> None:
        for name, tracker in list(self.active.items()):
            with self._dropped_on_error(name):
                tracker.write(step, dict(_numbers(row)))

    @contextmanager
    def _dropped_on_error(self, name: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self.active.pop(name, None)
            log.warning("Going on without %s, which failed: %s", name, error)


def _numbers(row: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in row.items():
        if isinstance(value, Mapping):
            yield from _numbers(value, f"{prefix}{key}/")
        elif isinstance(value, int | float) and key != "step":
            yield prefix + key, float(value)
