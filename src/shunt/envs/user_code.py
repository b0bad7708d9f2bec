"""Loads a function or another object from a Python file of the user's."""

import importlib.util
import sys
import traceback
from importlib.machinery import SourceFileLoader
from pathlib import Path
from types import ModuleType

from shunt.core import InputError, derive_seed


def load_object(spec: str) -> object:
    """What "FILE.py:NAME" names."""
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{spec!r} does not name a file and something in it. Write FILE.py:NAME.")
    defined = vars(load_module(file))
    if name not in defined:
        offered = [key for key, value in defined.items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{file} defines no `{name}`. It has: {', '.join(offered) or 'no function'}.")
    return defined[name]


def load_module(file: str) -> ModuleType:
    """Runs the file once, however many of its objects are asked for."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{file} is not a file. Check the path.")
    # Its own name could hide a library's: a reward may well live in `math.py`.
    name = f"shunt_user_{derive_seed(str(path), path.stat().st_mtime_ns, path.stat().st_size):x}"
    if name in sys.modules:
        return sys.modules[name]
    loader = SourceFileLoader(name, str(path))
    spec = importlib.util.spec_from_file_location(name, path, loader=loader)
    assert spec is not None
    module = sys.modules[name] = importlib.util.module_from_spec(spec)  # dataclasses look it up there
    if str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))  # so that it can import its siblings
    try:
        loader.exec_module(module)
    except (Exception, SystemExit) as error:
        del sys.modules[name]
        lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        raise InputError(
            f"{file}:{line}: loading it raised {type(error).__name__}: {error}. Correct the file."
        ) from error
    return module
