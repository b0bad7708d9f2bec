"""Tells what the guard logged in TRL or verl from a run of Shunt's own."""

import json

from shunt.core.errors import InputError
from shunt.reports.folder import RunFolder

GUARDED = "Your trainer"  # stands for its name in the log of `shunt.guarded`, which does not know it


def other_trainer(folder: RunFolder) -> str | None:
    """Its name. Such a folder has no checkpoint and no held-out test."""
    file = folder.path / "trainer.json"
    try:
        return str(json.loads(file.read_bytes())["trainer"]) if file.exists() else None
    except (ValueError, LookupError, TypeError) as error:
        raise InputError(f"{file} is damaged ({error!r}); restore it") from error
