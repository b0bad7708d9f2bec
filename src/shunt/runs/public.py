"""Settings as they may be shown to strangers: in a report, a model card or a tracker."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shunt.config.reading import PATHS


def without_places(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A file keeps only its name, and a server's address goes."""

    def shown(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(shown(key, member) for member in value)
        if value and key.endswith("_url"):
            return "a server"
        return Path(value).name if key in {*PATHS, "out"} and value and Path(value).is_absolute() else value

    return {key: shown(key, value) for key, value in settings.items()}
