"""The log of `shunt.guarded`, to which many processes add. docs/reference/run-folder.md explains its keys."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import FileLock

from shunt.core.data.conversations import as_logged
from shunt.core.disk import require_empty
from shunt.core.errors import InputError
from shunt.core.notices import Notices
from shunt.core.records import Rollout, Verdict
from shunt.core.seeds import derive_seed
from shunt.core.settings import FROM_PYTHON
from shunt.reports.folder import LOCK, RunFolder, strict_json
from shunt.reports.other_trainer import GUARDED, other_trainer

STEP = 256  # completions that count as a step, where the trainer names none
IN_FULL = 20_000  # completions of one process. Of its later tasks, it logs a share that keeps shrinking.


class SharedLog:
    def __init__(self, path: Path, reward: Callable[..., Any], gates: Sequence[str]) -> None:
        self._folder, self._seen, self._notices = RunFolder(path), 0, Notices()
        if path.is_file():
            raise InputError(f"{path} is a file; give shunt.guarded a folder as out=")
        path.mkdir(parents=True, exist_ok=True)
        with FileLock(path / LOCK):
            if not self._folder.config_file.exists():
                require_empty(path, ignore=(LOCK,))
                self._folder.write("trainer.json", strict_json({"trainer": GUARDED}))
                settings = {
                    "method": "shunt",
                    "gate": [*gates, "none"],
                    "tasks": FROM_PYTHON,
                    "reward": [_named(reward)],
                }
                self._folder.write_config(settings | dict.fromkeys({"monitor"}.intersection(gates), FROM_PYTHON))
            elif other_trainer(self._folder) != GUARDED:
                raise InputError(f"{path} holds another run; give shunt.guarded a folder of its own as out=")

    def add(
        self, rollouts: Sequence[Rollout], verdicts: Sequence[Verdict], changed: Mapping[int, Any], step: int | None
    ) -> None:
        self._seen += len(rollouts)
        every, window = 1 + self._seen // IN_FULL, self._seen // 4096
        rows = [
            _row(rollout, verdict) | {"guarded_reward": changed.get(n, rollout.reward)}
            for n, (rollout, verdict) in enumerate(zip(rollouts, verdicts, strict=True))
            if derive_seed(window, str(rollout.task.id)) % every == 0
        ]
        try:
            with FileLock(self._folder.path / LOCK):
                counter = self._folder.path / "count.txt"
                count = int((counter.exists() and counter.read_text()) or 0)
                counter.write_text(str(count + len(rows) * every))
                with self._folder.log("rollouts").open("a", encoding="utf-8") as file:
                    file.writelines(strict_json({"step": step or 1 + count // STEP} | row) for row in rows)
        except OSError as error:  # A log must not end the training.
            said = f"shunt.guarded cannot write to {self._folder.path} ({error}). It protects the run still."
            self._notices.once(said, "cannot write")


def _row(rollout: Rollout, verdict: Verdict) -> dict[str, Any]:
    task = rollout.task
    row: dict[str, Any] = {
        "group": task.id,
        "task_id": task.id,
        **({} if rollout.id.sample else {"prompt": task.prompt}),
    }
    row |= {} if rollout.id.sample else {"columns": _as_json(task.columns)}  # so that the audit can score it again
    row |= as_logged(rollout.text) | {"reward": rollout.reward, "gate_score": verdict.score}
    return row | verdict.as_json() | {"route": "keep"}


def _as_json(value: Any) -> Any:
    if isinstance(value := value.tolist() if hasattr(value, "tolist") else value, Mapping):
        return {str(name): _as_json(one) for name, one in value.items()}
    return list(map(_as_json, value)) if isinstance(value, list | tuple) else value


def _named(reward: Callable[..., Any]) -> str:
    """As FILE.py:NAME, unless loading that would run the training script."""
    where = getattr(inspect.unwrap(reward), "__globals__", {})
    name = getattr(reward, "__qualname__", "")
    is_loadable = name.isidentifier() and "__file__" in where and where["__name__"] not in ("__main__", "__mp_main__")
    return f"{Path(where['__file__']).resolve()}:{name}" if is_loadable else FROM_PYTHON
