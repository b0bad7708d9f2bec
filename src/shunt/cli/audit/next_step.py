"""The command that trains the audited job against the audit's pairs."""

import shlex
from collections.abc import Iterator, Mapping
from itertools import count
from pathlib import Path
from typing import Any

from shunt.core.errors import InputError
from shunt.core.settings import FROM_PYTHON
from shunt.guard.gates.choice import named_gates
from shunt.reports.public import without_places
from shunt.trainer.config.reading import flag, make_config, overridden, read_settings


def train_commands(file: Path | None, flags: Mapping[str, Any], folder: Path, is_a_run: bool) -> tuple[str, str] | None:
    """One for the terminal, and one for the page. None unless `file` and `flags` say all that training needs.

    The page may be shared, so its command has no absolute path and no address. It trains on the reader's saved pairs.
    """
    gates = [gate for gate in named_gates(flags) if gate not in ("probe", "none")]
    flags = {**flags, "method": "shunt", "gate": [*gates, "probe"], "pairs": folder / "pairs.jsonl"}
    flags["out"] = unused(Path(f"{folder}-run"))
    try:
        settings = overridden(read_settings(file), read_settings(flags))
        make_config(settings)
    except InputError:
        return None
    values = [one for value in settings.values() for one in (value if isinstance(value, list | tuple) else [value])]
    if not settings.keys() & {"tasks", "environment"} or FROM_PYTHON in values:
        return None
    shared_file = Path(*file.parts[-1 - is_a_run :]) if file and file.is_absolute() else file
    return _command(file, flags), _command(shared_file, without_places(flags | {"pairs": "accepted-pairs.jsonl"}))


def _command(file: Path | None, flags: Mapping[str, Any]) -> str:
    return shlex.join(["shunt", "train", *([str(file)] if file else []), *_arguments(flags)])


def unused(path: Path) -> Path:
    """This name, or the first with a number after it that nothing has."""
    return next(name for n in count(1) if not (name := Path(f"{path}-{n}") if n > 1 else path).exists())


def _arguments(flags: Mapping[str, Any]) -> Iterator[str]:
    for key, value in flags.items():
        if isinstance(value, bool):
            yield flag(key if value else f"no_{key}")
        elif value is not None:
            for one in map(str, value if isinstance(value, list | tuple) else [value]):
                yield from [f"{flag(key)}={one}"] if one.startswith("-") else [flag(key), one]
