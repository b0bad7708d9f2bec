"""Settings as they may be shown to strangers: in a report, a model card or a tracker."""

import hashlib
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shunt.core.settings import PATHS

PROMPT_TEXT = {"system_prompt", "chat_template_kwargs", "inoculation"}


def without_places(settings: Mapping[str, Any]) -> dict[str, Any]:
    """A file keeps only its name, and a server's address goes. Of a prompt's text, a digest tells runs apart."""

    def shown(key: str, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return tuple(shown(key, member) for member in value)
        if value and key.endswith("_url"):
            return "a server"
        if value and key in PROMPT_TEXT:
            return f"withheld ({hashlib.sha256(ascii(value).encode()).hexdigest()[:6]})"
        is_path = key in {*PATHS, "out", "judge_model"} and value and Path(value).is_absolute()
        return Path(value).name if is_path else value

    return {key: shown(key, value) for key, value in settings.items()}
