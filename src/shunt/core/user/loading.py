"""Loads a function or another object from a Python file of the user's, or from a module."""

import importlib
import os
import sys
import traceback
from pathlib import Path
from types import ModuleType

from shunt.core.errors import InputError
from shunt.core.user import modules as user_files


def load_object(spec: str) -> object:
    """What "FILE.py:NAME" or "MODULE:NAME" names."""
    file, _, name = spec.rpartition(":")
    if not file or not name.isidentifier():
        raise InputError(f"{spec!r} does not name a file and something in it. Write FILE.py:NAME or MODULE:NAME.")
    module = module_of(file)
    if not hasattr(module, name):  # A package may load its members only when asked.
        offered = [key for key, value in vars(module).items() if callable(value) and not key.startswith("_")]
        raise InputError(f"{file} defines no `{name}`. It has: {', '.join(offered) or 'no function'}.")
    return getattr(module, name)


def module_of(file: str) -> ModuleType:
    return _import(Path(file)) if _names_module(file) else load_module(file)


def anchored_module(spec: str, folder: Path) -> str:
    """A "MODULE:NAME" whose code is in `folder`, written so that a resume from elsewhere finds it. Others stay."""
    module, _, name = spec.rpartition(":")
    if not _is_dotted_name(module) or not _holds(folder, module):
        return spec
    is_file = "." not in module and not (folder / module).is_dir()
    return f"{os.path.abspath(folder / module)}{'.py' * is_file}:{name}"  # noqa: PTH100


def _is_dotted_name(text: str) -> bool:
    return all(part.isidentifier() for part in text.split("."))


def _holds(folder: Path, module: str) -> bool:
    path = folder.joinpath(*module.split("."))
    return path.with_suffix(".py").is_file() or (path / "__init__.py").is_file()


def _names_module(file: str) -> bool:
    """It is `package.module`, perhaps after the folder that holds the package."""
    path = Path(file).expanduser()
    if path.is_file() or path.suffix == ".py" or not _is_dotted_name(path.name):
        return False
    return file == path.name or (path.parent / path.name.partition(".")[0]).is_dir()


def _import(path: Path) -> ModuleType:
    is_local = path.is_absolute() and _holds(path.parent, path.name)
    if is_local and str(path.parent) not in sys.path:
        sys.path.append(str(path.parent))
    try:
        module = importlib.import_module(path.name)
    except (Exception, SystemExit) as error:
        raise InputError(
            f"importing {path.name} raised {type(error).__name__}: {error}. Install or fix it, or write FILE.py:NAME."
        ) from error
    if is_local and not Path(module.__file__ or "").resolve().is_relative_to(path.parent.resolve()):
        raise InputError(f"{path.name} in {path.parent} is hidden by {module.__file__}. Rename your package.")
    return module


def load_module(file: str) -> ModuleType:
    """Runs the file once, however many of its objects are asked for."""
    path = Path(file).expanduser().resolve()
    if not path.is_file():
        raise InputError(f"{file} is not a file. Check the path.")
    name = user_files.module_name(path)
    try:
        return importlib.import_module(name)
    except (Exception, SystemExit) as error:
        lines = [at.lineno for at in traceback.extract_tb(error.__traceback__) if at.filename == str(path)]
        line = lines[-1] if lines else getattr(error, "lineno", None) or 1
        raise InputError(
            f"{file}:{line}: loading it raised {type(error).__name__}: {error}. Correct the file."
        ) from error
