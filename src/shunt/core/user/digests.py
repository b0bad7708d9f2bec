"""Digests of the user's code, so that a resume notices an edit. Comments, layout and a file's place do not count."""

import ast
import dis
import hashlib
import inspect
import os
import re
import sys
import sysconfig
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from types import CodeType
from typing import Any

from shunt.core.user.loading import module_of

# Objects are told apart by their bytecode, which differs between versions of Python.
PYTHON = sys.implementation.cache_tag
_CONSTANTS = (bool, int, float, str, bytes, re.Pattern)
SHUNT = f"{Path(__file__).parents[2]}{os.sep}"
_LIBRARIES = [*(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")), SHUNT]


@dataclass
class Reach:
    """What a digest has come across."""

    files: set[str] = field(default_factory=set)  # of code
    modules: set[str] = field(default_factory=set)  # that the code imports or uses


def digest_of(code: Any, reach: Reach | None = None) -> str:
    """Of "FILE.py", "FILE.py:NAME" or "MODULE:NAME", or of a function, a class or a callable object."""
    reach = reach or Reach()
    if not isinstance(code, str):
        seen: dict[int, Any] = {}
        parts = list(_parts(code, seen))
        for one in seen.values():
            _note_object(one, reach)
        return hashlib.sha256(repr(parts).encode()).hexdigest()
    file, _, name = code.rpartition(":") if not Path(code).is_file() else (code, "", "")
    module = module_of(file)
    reach.modules.add(module.__name__)
    path = Path(getattr(module, "__file__", None) or "")
    depth = 0 if file.endswith(".py") else module.__name__.count(".") + (path.name == "__init__.py")
    sources = sorted(_sources(path, path.parents[depth], set(), reach)) if path.suffix == ".py" else []
    return hashlib.sha256(repr([name, sources]).encode()).hexdigest()


def _sources(file: Path, root: Path, seen: set[Path], reach: Reach) -> Iterator[str]:
    """A file, and the user's files under `root` that it imports."""
    seen.add(file)
    reach.files.add(str(file))
    try:
        tree = ast.parse(file.read_bytes())
    except SyntaxError:  # Then it is never imported.
        return
    yield ast.unparse(tree)
    for node in ast.walk(tree) if is_the_users(str(file)) else ():
        if isinstance(node, ast.Import | ast.ImportFrom):
            level, module = getattr(node, "level", 0), getattr(node, "module", None) or ""
            for alias in node.names:
                reach.modules.update([] if level else [module or alias.name])
                path = (file.parents[level - 1] if level else root).joinpath(*f"{module}.{alias.name}".split("."))
                for found in (path, path.parent):  # It names a module, or something in one.
                    for candidate in (found.with_name(f"{found.name}.py"), found / "__init__.py"):
                        if candidate.is_relative_to(root) and candidate not in seen and candidate.is_file():
                            yield from _sources(candidate, root, seen, reach)


def _note_object(code: Any, reach: Reach) -> None:
    code = inspect.unwrap(getattr(code, "__func__", code))
    if not (inspect.isfunction(code) and is_the_users(code.__code__.co_filename)):
        reach.modules.add(str(getattr(code, "__module__", "")))
        return
    reach.files.add(code.__code__.co_filename)
    named = map(code.__globals__.get, _names(code.__code__))
    reach.modules.update(value.__name__ for value in named if inspect.ismodule(value))
    reach.modules.update(step.argval for step in dis.get_instructions(code) if step.opname == "IMPORT_NAME")


def _parts(value: Any, seen: dict[int, Any]) -> Iterator[Any]:
    """Code, with the functions, classes and CONSTANTS that it names. Other values may be state, and are left out."""
    if isinstance(value, _CONSTANTS):
        yield value
    elif isinstance(value, tuple | list):
        yield [list(_parts(member, seen)) for member in value]
    elif isinstance(value, frozenset):
        yield sorted(map(repr, value))
    elif isinstance(value, dict):
        yield [(key, list(_parts(member, seen))) for key, member in value.items() if isinstance(key, str)]
    elif isinstance(value, partial):
        bound = [(key, given) for key, given in [*enumerate(value.args), *value.keywords.items()] if _is_fixed(given)]
        yield from _parts([value.func, *bound], seen)
    elif isinstance(value, CodeType):
        yield value.co_code, value.co_names, list(_parts(value.co_consts, seen))
    elif callable(value) and id(value) not in seen:
        seen[id(value)] = value
        yield from _parts(_held_by(value), seen)


def _held_by(code: Any) -> list[Any]:
    code = inspect.unwrap(getattr(code, "__func__", code))
    if inspect.isclass(code):
        file = getattr(sys.modules.get(code.__module__), "__file__", "" if code.__module__ == "__main__" else None)
        if file is None or not is_the_users(file):
            return [code.__qualname__]
        named = {name: value for name, value in vars(code).items() if callable(value) or name.isupper()}
        return [*code.__bases__, *filter(_is_fixed, named.values())]
    if not inspect.isfunction(code):
        return [type(code)]
    if not is_the_users(code.__code__.co_filename):
        return [code.__qualname__]
    named = {name: code.__globals__[name] for name in _names(code.__code__) if name in code.__globals__}
    for name, cell in zip(code.__code__.co_freevars, code.__closure__ or (), strict=True):
        with suppress(ValueError):  # It has no value yet.
            named[name] = cell.cell_contents
    used = [value for name, value in named.items() if callable(value) or name.isupper()]
    return [
        code.__code__,
        *filter(_is_fixed, [*(code.__defaults__ or ()), *(code.__kwdefaults__ or {}).values(), *used]),
    ]


def _is_fixed(value: Any) -> bool:
    return callable(value) or isinstance(value, (*_CONSTANTS, tuple, frozenset))


def _names(code: CodeType) -> list[str]:
    return [
        *code.co_names,
        *(name for inner in code.co_consts if isinstance(inner, CodeType) for name in _names(inner)),
    ]


def is_the_users(file: str) -> bool:
    return not any(Path(file).is_relative_to(library) for library in _LIBRARIES)
