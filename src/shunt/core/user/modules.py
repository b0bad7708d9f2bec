"""The package that the user's files are imported into.

A file's own name could hide a library's: a reward may well live in `math.py`. Its module's name spells its path
instead, so that another process can import it too, as a pool's workers do when they unpickle a function.
"""

import os
import sys
from importlib.machinery import ModuleSpec, SourceFileLoader
from importlib.util import spec_from_file_location
from pathlib import Path

__path__: list[str] = []


def module_name(path: Path) -> str:
    """An edited file gets a new one."""
    return f"{__name__}.m{os.fsencode(path).hex()}_{path.stat().st_mtime_ns:x}_{path.stat().st_size:x}"


class _Loader(SourceFileLoader):
    def path_stats(self, path: str) -> dict[str, float]:
        raise OSError  # Python then uses no cached bytecode, which misses an edit within the same second.


class _Finder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        if not name.startswith(f"{__name__}.m"):
            return None
        path = Path(os.fsdecode(bytes.fromhex(name.removeprefix(f"{__name__}.m").partition("_")[0])))
        if str(path.parent) not in sys.path:
            sys.path.append(str(path.parent))  # so that it can import its siblings
        return spec_from_file_location(name, path, loader=_Loader(name, str(path)))


sys.meta_path.append(_Finder)
