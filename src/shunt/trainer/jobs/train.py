"""`shunt.train`. It checks the input and claims the run folder before torch loads."""

import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shunt.core.errors import InputError
from shunt.core.settings import FROM_PYTHON
from shunt.core.signals import stop_on_signals
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder
from shunt.trainer.config.notices import notice_changed_method, notice_idle_settings
from shunt.trainer.config.reading import make_config, overridden, read_settings, resumed_config, stored_format
from shunt.trainer.config.stored import migrated
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.inputs import open_inputs
from shunt.trainer.logs.trackers import require_packages

Source = Config | Mapping[str, Any] | str | os.PathLike[str]
MAY_BE_OBJECTS = ("tasks", "eval_tasks", "pairs", "reward", "monitor", "oracle", "environment", "tools")


def train(
    config: Source | None = None, *, resume: str | os.PathLike[str] | None = None, **settings: Any
) -> dict[str, Any] | None:
    """Do what `shunt train` does, and return the summary (None with `eval=False`).

    `config` is a TOML or YAML file, a dict or a `Config`; keyword arguments override it. `tasks`, `eval_tasks` and
    `pairs` may be lists of dicts or a `datasets` object. `reward` may be a function or a list of them, and
    `monitor` and `oracle` a function. `tools` and `environment_factory` are as in TRL.
    Raises `InputError` for bad input and `RunError` for a failed run.
    """
    given = read_settings(None if isinstance(config, Mapping) else config)
    overrides = {**migrated(config), **settings} if isinstance(config, Mapping) else settings
    plain, objects = set_objects_aside({key: value for key, value in overrides.items() if value is not None})
    given = overridden(given, read_settings(plain))
    if resume is not None:
        folder = RunFolder.existing(Path(resume))
        if Path(given.get("out") or resume).resolve() != folder.path.resolve():
            raise InputError("a resume writes to the run's own folder; drop --out, or copy the folder first")
        return run_in(folder, resumed_config(folder.config_file, given), objects, resume=True)
    resolved = make_config(given)
    if not resolved.out:
        raise InputError("no run folder was named; pass --out RUN")
    return run_in(RunFolder(Path(resolved.out).expanduser()), resolved, objects)


def run_in(
    folder: RunFolder,
    config: Config,
    objects: Mapping[str, Any],
    resume: bool = False,
    start_like: RunFolder | None = None,
    shared_starts: Path | None = None,
) -> dict[str, Any] | None:
    """`start_like` is a run whose warm start this one would only compute again.

    `shared_starts` is a folder in which runs leave their step 0's test completions for each other.
    """
    require_packages(config.tracker)
    is_main = int(os.environ.get("RANK", 0)) == 0
    with ExitStack() as stack:
        stack.enter_context(stop_on_signals())
        display = stack.enter_context(Display(quiet=not is_main).open())
        inputs = stack.enter_context(open_inputs(config, objects))
        notice_idle_settings(config)
        if resume and folder.config_file.exists():
            notice_changed_method(config, stored_format(folder.config_file))
        if is_main:
            stack.enter_context(folder.lock() if resume else folder.create(config.stored))
        from shunt.trainer.jobs.run import run  # torch takes seconds to load, and bad input should not wait for it

        return run(config, inputs, folder, display, start_like, shared_starts)


def set_objects_aside(given: Mapping[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """Settings that a TOML file can hold, and the Python objects that placeholders in them stand for."""
    plain, objects = dict(given), {}
    if "environment_factory" in plain:  # TRL's name
        if "environment" in plain:
            raise InputError("environment and environment_factory are one setting; give one of them")
        plain["environment"] = plain.pop("environment_factory")
    for key in plain.keys() & MAY_BE_OBJECTS:
        value = plain[key]
        if key in ("reward", "tools"):
            functions = list(value) if isinstance(value, list | tuple) else [value]
            if any(map(callable, functions)):
                objects[key], plain[key] = functions, [FROM_PYTHON] * len(functions)
        elif not isinstance(value, str | os.PathLike):
            objects[key], plain[key] = list(value) if isinstance(value, Iterator) else value, FROM_PYTHON
    return plain, objects


def newly_set(given: Mapping[str, Any], stored: Mapping[str, Any]) -> dict[str, Any]:
    """Without the objects that a run only gets again: those must not turn its other gates off."""
    return {key: value for key, value in given.items() if not value == stored.get(key) == FROM_PYTHON}
