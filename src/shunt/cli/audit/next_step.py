"""The audited job, set up to train against the audit's pairs."""

import shlex
from collections.abc import Mapping
from itertools import count
from pathlib import Path
from typing import Any

import tomli_w

from shunt.core.errors import InputError
from shunt.core.settings import FROM_PYTHON
from shunt.guard.gates.choice import named_gates
from shunt.reports.folder import FORMAT
from shunt.trainer.config.reading import make_config, overridden, read_settings

JOB_FILE = "job.toml"


def protected_job(file: Path | None, flags: Mapping[str, Any]) -> str | None:
    """As TOML, without its pairs. None unless the job's file and flags say all that training needs."""
    gates = [gate for gate in named_gates(flags) if gate not in ("probe", "none")]
    try:
        settings = overridden(
            read_settings(file), read_settings({**flags, "method": "shunt", "gate": [*gates, "probe"]})
        )
        make_config(settings | {"pairs": "to come"})
    except InputError:
        return None
    values = [one for value in settings.values() for one in (value if isinstance(value, list | tuple) else [value])]
    if not settings.keys() & {"tasks", "environment"} or FROM_PYTHON in values:
        return None
    kept = {key: value for key, value in settings.items() if value is not None and key not in ("pairs", "out")}
    return tomli_w.dumps({"format": FORMAT, **kept})


def train_command(job: Path, pairs: Path, out: Path) -> str:
    return shlex.join(map(str, ["shunt", "train", job, "--pairs", pairs, "--out", out]))


def unused(path: Path) -> Path:
    """This name, or the first with a number after it that nothing has."""
    return next(name for n in count(1) if not (name := Path(f"{path}-{n}") if n > 1 else path).exists())
