"""A run's files, apart from its checkpoints. One process writes to a folder at a time."""

import hashlib
import json
import logging
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import filelock
import tomli_w

from shunt.core.data.large_logs import one_in, some_lines
from shunt.core.disk import require_empty, sync, write_whole, writing
from shunt.core.errors import InputError, RunError

log = logging.getLogger("shunt")

STEP_LOGS = ("metrics", "rollouts", "records", "first_hacks", "validation")  # each row has a `step`
LOCK = ".lock"
FORMAT = 3  # of config.toml. Format 1 did not name itself, and format 2 is of version 0.2.


def strict_json(value: Any, indent: int | None = None) -> str:
    """JSON that any parser reads: NaN and the infinities become null."""
    dumps = partial(json.dumps, default=lambda item: dict(item) if isinstance(item, Mapping) else str(item))
    try:
        return dumps(value, indent=indent, allow_nan=False) + "\n"
    except ValueError:
        return dumps(json.loads(dumps(value), parse_constant=lambda _: None), indent=indent) + "\n"


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path.absolute()
        self.config_file = self.path / "config.toml"
        self.summary_file = self.path / "summary.json"
        self.checkpoints = self.path / "checkpoints"

    @classmethod
    def existing(cls, path: Path) -> "RunFolder":
        if not cls(path).config_file.is_file():
            raise InputError(f"{path} is not a run folder: it has no config.toml; give the --out of a run")
        return cls(path)

    @classmethod
    def within(cls, path: Path) -> list["RunFolder"]:
        """The run at `path`, or those of the demo or comparison there."""
        found = sorted([*path.glob("*/config.toml"), *path.glob("*/seed-*/config.toml")])
        if found and not cls(path).config_file.is_file():
            return [cls(file.parent) for file in found]
        return [cls.existing(path)]

    @contextmanager
    def create(self, settings: Mapping[str, Any]) -> Iterator[None]:
        """Claim a new folder. A failure that leaves nothing worth resuming gives it back, so a retry can use it."""
        self._require_unused()
        existed = self.path.exists()
        with self.lock():
            self._require_unused()  # again, now that no other process can slip in
            try:
                self.write_config(settings)
                yield
            except (InputError, RunError) as error:
                # Step 0 is of no use once bad input is corrected, but it is once a full disk has room again.
                if not (self.log("metrics").exists() or (isinstance(error, RunError) and self.has_checkpoint(0))):
                    self._remove_run_files(keep_folder=existed)
                raise

    def _require_unused(self) -> None:
        if self.config_file.exists():
            raise InputError(f"{self.path} already holds a run; choose another --out, or go on with --resume")
        require_empty(self.path, ignore=(LOCK, ".config.toml.partial"))  # what a start that was killed at once leaves

    def _remove_run_files(self, keep_folder: bool) -> None:
        for name in (self.checkpoints.name, "tensorboard", "wandb"):
            shutil.rmtree(self.path / name, ignore_errors=True)
        others = [self.path / name for name in (LOCK, "prompt.txt", "chat.json", "wandb-id.txt")]
        for path in [self.config_file, *others, *map(self.log, STEP_LOGS)]:
            path.unlink(missing_ok=True)
        if not keep_folder and not any(self.path.iterdir()):
            self.path.rmdir()

    def lock(self) -> AbstractContextManager[object]:
        """For a `with` statement. The system drops the lock with the process, so a killed run leaves none behind."""
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            return filelock.FileLock(self.path / LOCK).acquire(blocking=False)
        except filelock.Timeout:
            raise InputError(f"another process is writing to {self.path}; wait for it, or stop it") from None
        except OSError as error:
            raise InputError(f"cannot write to {self.path}: {error.strerror}; choose another folder") from error

    def write_config(self, settings: Mapping[str, Any]) -> None:
        self.write(self.config_file.name, tomli_w.dumps({"format": FORMAT, **settings}))

    def write(self, name: str, content: str | bytes) -> None:
        with writing(self.path / name):
            (self.path / name).parent.mkdir(exist_ok=True)
            write_whole(self.path / name, content)

    def log(self, name: str) -> Path:
        return self.path / f"{name}.jsonl"

    def append(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        if text := "".join(map(strict_json, rows)):
            with writing(self.log(name)):
                with self.log(name).open("a", encoding="utf-8") as file:
                    file.write(text)
                sync(self.log(name))  # a checkpoint must never be ahead of the logs

    def rows(self, name: str) -> list[dict[str, Any]]:
        return list(self.stream(name))

    def stream(self, name: str) -> Iterator[dict[str, Any]]:
        return (row for row, _ in self._whole_rows(name))

    def some_rollouts(self) -> tuple[list[dict[str, Any]], int]:
        """All that fit in memory, and one in how many those are."""
        every = one_in(self.log("rollouts").stat().st_size) if self.log("rollouts").exists() else 1
        return [row for row, _ in self._whole_rows("rollouts", every)], every

    def rewind(self, step: int) -> None:
        """Drop the rows after a checkpoint's step, which a resume is about to write again."""
        for name in STEP_LOGS:
            if self.log(name).exists():
                size = max((end for row, end in self._whole_rows(name) if row["step"] <= step), default=0)
                with self.log(name).open("r+b") as file:
                    file.truncate(size)

    def _whole_rows(self, name: str, every: int = 1) -> Iterator[tuple[dict[str, Any], int]]:
        """Each row, and the offset of its end. A kill can leave half a row."""
        if not self.log(name).exists():
            return
        end = 0
        for number, line in enumerate(some_lines(self.log(name), every), 1):
            end += len(line)
            try:
                if line.endswith(b"\n") and line.strip():
                    yield json.loads(line), end
            except ValueError:
                log.warning("%s:%d is damaged, and is left out.", self.log(name), number)

    def has_checkpoint(self, step: int) -> bool:
        return (self.checkpoints / f"step-{step:06d}").is_dir()

    def summary(self) -> dict[str, Any] | None:
        try:
            return json.loads(self.summary_file.read_bytes()) if self.summary_file.exists() else None
        except ValueError as error:
            raise InputError(f"{self.summary_file} is damaged ({error}); restore it") from error

    def fingerprints(self) -> dict[str, str]:
        """The hashes of the model and the input files, from any checkpoint. Empty if none can be read."""
        for file in sorted(self.checkpoints.glob("step-*/checkpoint.json")):
            with suppress(ValueError, KeyError):
                return json.loads(file.read_bytes())["fingerprints"]
        return {}

    def tasks_digest(self) -> str:
        """Equal for finished runs that had the same tasks, and were tested on the same prompts."""
        tested = sorted({json.dumps([row["task_id"], row["prompt"]]) for row in self.rows("evaluation")})
        return hashlib.sha256(json.dumps([self.fingerprints().get("tasks"), tested]).encode()).hexdigest()
