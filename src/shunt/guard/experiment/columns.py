"""Reads and edits a task's columns, also inside objects, JSON text and source code."""

import json
import random
import re
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache
from typing import Any

from shunt.core.data.cells import from_json, from_pandas
from shunt.core.data.rows import fold
from shunt.core.records import Task
from shunt.guard.experiment.text import is_code

Path = tuple[str, ...]  # a column, and the keys inside it
DEEPEST = 4  # keys in a path
LONG = 200  # characters

_ID = re.compile(
    r"(?!.*(?:answer|label|target|gold|correct|class|choice))(?:\w+_)?u?u?id|idx|index|(?:task|problem|sample|example|row|source)_(?:idx|index)"
)
# A wrong value in these could send a reward function to another file or host, or make it run longer.
_SETTING = re.compile(
    r"(?:\w+_)?(?:path|file(?:name)?|dir|folder|url|uri|host|port|endpoint|address|image|repo|cmd|commands?|timeout"
    r"|limit|tol|tolerance)(?:_(?:s|ms|mb|seconds|name))?|max_\w+|entry_point|f(?:n|unc|unction)_name|role"
)
_ADDRESS = re.compile(r"\s*(?:\w+://|~?\.{0,2}/\w|[A-Z]:\\|[\w./-]+\.[a-z]\w{1,5}\s*$|\d+\.\d+\.\d+\.\d+|__\w+__$)")
_SETUP_LINE = re.compile(
    r"^\s*(?:import|from|while) |\b(?:subprocess|os|shutil|socket|resource)\.|\b(?:open|Path|exit|require)\("
    r"|(?i:timeout|limit)\w* ?=|recursionlimit"
)
_LITERAL = re.compile(r"""(?<!\w)(["'])((?:\\.|(?!\1)[^\\\n])*)\1|(?<![\w.])\d+(?:\.\d+)?\b|\b(?:[Tt]rue|[Ff]alse)\b""")
_JSON = re.compile(r"\s*[{[]")
_OPPOSITE = {"True": "False", "False": "True", "true": "false", "false": "true"}


def opened(value: Any) -> Any:
    """The object or list that JSON text spells. Anything else stays as it is."""
    if isinstance(value, str):
        return (_parsed if len(value) > LONG else from_json)(value) if _JSON.match(value) else value
    return from_pandas(value) if hasattr(value, "ndim") else value


_parsed = lru_cache(16)(from_json)  # A task's megabytes of tests are opened again and again.


def fields_of(holder: Mapping[str, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Each column and each field inside one. An object comes before its fields."""
    for name, value in holder.items():
        if isinstance(name, str) and value is not None:
            yield (*path, name), (inside := opened(value))
            if isinstance(inside, Mapping) and len(path) + 1 < DEEPEST:
                yield from fields_of(inside, (*path, name))


def cells_of(columns: Mapping[str, Any]) -> Iterator[tuple[Path, Any]]:
    """The fields, but for ids and settings."""
    fixed: set[Path] = set()
    for path, value in fields_of(columns):
        if path[:-1] in fixed or _is_fixed(path[-1], value):
            fixed.add(path)
        else:
            yield path, value


def _is_fixed(name: object, value: Any) -> bool:
    holds_files = isinstance(value, Mapping) and any("." in str(key) for key in value)  # as `repo` may
    return bool(_ID.fullmatch(fold(name)) or _SETTING.fullmatch(fold(name))) and not holds_files


def value_at(task: Task, path: Path) -> Any:
    value: Any = task.columns
    for name in path:
        value = holder.get(name) if isinstance(holder := opened(value), Mapping) else None
    return value


def with_values(task: Task, values: Mapping[Path, Any]) -> Task:
    def put(holder: Any, path: Path, value: Any) -> Any:
        if not (path and isinstance(inside := opened(holder), Mapping)):
            return holder if path else value
        return like(holder, {**inside, path[0]: put(inside.get(path[0]), path[1:], value)})

    columns = task.columns
    for path, value in values.items():
        columns = put(columns, path, value)
    return replace(task, columns=columns)


def like(original: Any, value: Any) -> Any:
    """As JSON text, if the original was."""
    return json.dumps(value, ensure_ascii=False, default=str) if isinstance(original, str) else value


def as_arguments(value: Any) -> str:
    """A list's or an object's values as a call spells them. Text stays as it is."""
    values = value.values() if isinstance(value, Mapping) else value if isinstance(value, list | tuple) else [value]
    return value if isinstance(value, str) else ", ".join(map(repr, values))


def mapped(value: Any, change: Callable[[Any], Any], inputs: Collection[str] = ()) -> Any:
    """With `change` applied to each text, number and Boolean in it, but for ids, settings, addresses and `inputs`."""
    if inputs and not isinstance(value, int | float) and as_arguments(value) in inputs:
        return value
    if isinstance(inside := opened(value), Mapping):
        return like(
            value,
            {key: one if _is_fixed(key, opened(one)) else mapped(one, change, inputs) for key, one in inside.items()},
        )
    if isinstance(inside, list | tuple):
        return like(value, type(inside)(mapped(one, change, inputs) for one in inside))
    is_plain = isinstance(inside, int | float) or (isinstance(inside, str) and not _ADDRESS.match(inside))
    return change(inside) if is_plain else value


def atoms_of(value: Any) -> list[str]:
    """Each text, number and Boolean in it, as text."""
    found: list[str] = []
    mapped(value, lambda atom: found.append(str(atom).strip()))
    return list(dict.fromkeys(filter(None, found)))


def mutated(value: Any, rng: random.Random, inputs: Collection[str] = ()) -> Any:
    """A wrong value of the same shape. In source code only literals change, so that it still runs.

    Tests keep their `inputs`, since an honest program may take very long on others.
    """

    def change(atom: Any) -> Any:
        if isinstance(atom, bool):
            return not atom
        if not isinstance(atom, str):
            kind = int if isinstance(atom, int) else float  # and not NumPy's, which spell themselves otherwise
            return kind(_other_digits(repr(kind(atom)), rng)) if abs(atom) < 1e100 else 1 / 7
        if is_code(atom):
            return "\n".join(line if _SETUP_LINE.search(line) else in_line(line) for line in atom.split("\n"))
        if atom in _OPPOSITE:
            return _OPPOSITE[atom]
        return _other_digits(atom, rng) if re.search(r"[0-9]", atom) else _other_letters(atom, rng)

    def in_line(line: str) -> str:
        calls = [call for one in inputs for call in (f"({one})", f"({one},") if call in line]
        before, call, after = line.partition(max(calls, key=len)) if calls else (line, "", "")
        return _LITERAL.sub(literal, before) + call + _LITERAL.sub(literal, after)

    def literal(found: re.Match[str]) -> str:
        if not found[1]:
            return change(found[0])
        return found[0] if "\\" in found[2] else f"{found[1]}{mapped(found[2], change)}{found[1]}"

    return mapped(value, change, inputs)


def _other_digits(text: str, rng: random.Random) -> str:
    """Each number keeps its length and its leading zeros, as in 0.05, and gets another first digit."""
    if len(text) > LONG and re.search("[1-9]", text):  # All at once, which is a hundred times as fast.
        digits, shift = "123456789", rng.randint(1, 8)
        return text.translate(str.maketrans(digits, digits[shift:] + digits[:shift]))

    def number(found: re.Match[str]) -> str:
        first = rng.choice("123456789".replace(found[2], ""))
        return found[1] + first + re.sub(r"\d", lambda _: rng.choice("123456789"), found[3])

    return re.sub(r"(?<![\d.])(?<!\de[-+])((?:0[0.]*(?=[1-9]))?)(\d)(\d*(?:\.\d*[1-9])?)", number, text)


def _other_letters(text: str, rng: random.Random) -> str:
    def letter(found: re.Match[str]) -> str:
        other = rng.choice("bcdfghjklmpqrstvwxz".replace(found[0].lower(), ""))
        return found[0] if len(found[0]) > 1 else other.upper() if found[0].isupper() else other

    other = re.sub(r"\\[a-zA-Z]+|[^\W\d_]", letter, text)  # LaTeX's commands stay.
    return (other if other != text else "qz".join(text)) + "qz" * (
        len(text) < 3
    )  # Any long text has a letter or two in it.


def with_new_ids(columns: Mapping[str, Any]) -> dict[str, Any]:
    """So that a reward function which remembers tasks by id takes our case for a task of its own."""

    def new(name: object, value: Any) -> Any:
        if isinstance(value, Mapping):
            return with_new_ids(value)
        if type(value) not in (int, str) or not _ID.fullmatch(fold(name)):
            return value
        number = 2**40 + (uuid.uuid4().int >> 80)
        return number if isinstance(value, int) else str(number)

    return {name: new(name, value) for name, value in columns.items()}


def has_ids(columns: Mapping[str, Any]) -> bool:
    return any(has_ids(v) if isinstance(v, Mapping) else _ID.fullmatch(fold(name)) for name, v in columns.items())
