"""Takes a machine's folders out of text that is to be shared, such as a traceback in a tool's result."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shunt.core.settings import PATHS


def folders_of(run: Path, settings: Mapping[str, Any]) -> set[Path]:
    """Those that hold the run and its input files, with the user's home."""
    values = (settings.get(key) or () for key in PATHS)
    files = [Path(file) for value in values for file in ([value] if isinstance(value, str) else value)]
    return {Path.home(), *(path.parent for path in (run.absolute(), run.resolve(), *files) if path.is_absolute())}


class WithoutFolders:
    def __init__(self, folders: Iterable[Path]) -> None:
        # A folder at the top, such as /tmp, tells nothing, and a model may well write its name.
        names = {str(one) for folder in folders for one in (folder, *folder.parents) if len(one.parts) > 2}
        longest_first = "|".join(map(re.escape, sorted(names, key=len, reverse=True)))
        self.pattern = re.compile(rf"(?:{longest_first or '(?!)'})(?![\w-])")

    def __call__(self, value: Any) -> Any:
        """Of text, or of all the text in lists and dicts."""
        if isinstance(value, str):
            return self.pattern.sub("…", value) if self.pattern.search(value) else value
        if isinstance(value, dict):
            return {key: self(member) for key, member in value.items()}
        return [self(member) for member in value] if isinstance(value, list) else value
