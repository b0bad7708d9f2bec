"""Data sets by their name on the Hugging Face hub, or from a folder, through the library `datasets`."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from shunt.core.data.rows import MAX_ROWS
from shunt.core.errors import InputError

_FILE_NAME = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|parquet|gz|xlsx?|zip)$", re.IGNORECASE)


def is_dataset(name: str) -> bool:
    """A folder, or OWNER/NAME. A mistyped path is neither, and is never sent to the hub."""
    path = Path(name)
    if not name or path.exists():
        return bool(name) and path.is_dir()
    return bool(re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", name)) and not (_FILE_NAME.search(name) or path.parent.exists())


def load_split(name: str, split: str, configuration: str | None) -> Iterable[Mapping[str, Any]]:
    try:
        import datasets
    except ImportError:
        raise InputError(
            f"{name} is no file. To read it as a data set, Shunt needs `datasets`: pip install 'shunt-rl[datasets]'"
        ) from None
    try:
        if any((Path(name) / marker).is_file() for marker in ("dataset_dict.json", "state.json")):
            rows = datasets.load_from_disk(name)  # what `save_to_disk` wrote
            if isinstance(rows, Mapping) and split not in rows:
                raise ValueError(f"its splits are {list(rows)}")
            rows = rows[split] if isinstance(rows, Mapping) else rows
        else:
            rows = datasets.load_dataset(name, configuration, split=split)
    except Exception as error:  # The hub, the network and each file format have errors of their own.
        raise InputError(
            f"cannot load the split {split!r} of the data set {name}: {' '.join(str(error).split()):.400} "
            "(check the name or path, the split and the configuration: --tasks-split, --tasks-config)"
        ) from error
    if len(rows) > MAX_ROWS:
        raise InputError(f"{name} has more than {MAX_ROWS:,} rows, the limit. Use a part: --tasks-split 'train[:9000]'")
    return rows
