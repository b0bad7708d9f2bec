"""Reads a coding task: the function that it asks for, and its tests as inputs with expected outputs. Any language."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from threading import Lock
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from shunt.core.data.rows import fold
from shunt.core.records import Task
from shunt.guard.experiment.columns import as_arguments, fields_of, opened
from shunt.guard.experiment.text import is_code, prompt_text, request_of

MOST_TESTS, MOST_CHARACTERS = 64, 100_000  # that are read: of a task, and of one text
_INPUTS = re.compile(r"(?:\w+_)?(?:inputs?|stdin|args|arguments|params|parameters|calls?|in)")
_OUTPUTS = re.compile(r"(?:\w+_)?(?:outputs?|stdout|expected|results?|returns?|out|want)")
_NAMES = re.compile(r"entry_point|f(?:n|unc|unction)(?:_name)?")
_CHECK = re.compile(r"\b(?:assert\w*(?:\.\w+)?|expect)\b(?!['\"]| =)")
_CALL = re.compile(r"((?:\w+\(\)\.)?(?:\w+\.)*\w+)\((?!\)\.)")
_WRAPPERS = re.compile(r"assert.*|expect|set|abs|len|list|tuple|sorted|round|str|int|float|.*\.(?:isclose|stringify)")
STRING = r"""(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_PIECE = re.compile(rf"{STRING}|[][(){{}},\n]")


class Test(NamedTuple):
    """As source text."""

    inputs: str  # the arguments, with commas between them, or for a program all that it reads
    output: str
    function: str | None = None  # None for a program that reads its input


def tests_of(task: Task) -> list[Test]:
    return _read(task).tests


def is_coding(task: Task) -> bool:
    return _read(task).is_coding


class _Read(NamedTuple):
    task: Task  # so that no other task gets its address
    tests: list[Test]
    is_coding: bool


@cached(LRUCache(4096), key=id, lock=Lock())
def _read(task: Task) -> _Read:
    tests = list(dict.fromkeys(islice(_tests_in(task.columns, _named(task)), MOST_TESTS)))
    # Columns `input` and `output` may as well hold a question and its answer.
    asks_for_code = re.search(
        r"(?i)\b(?:code|program|function|def|method|python|stdin|standard input)\b", prompt_text(task)
    )
    tests = tests if asks_for_code or any(test.function not in (None, "candidate") for test in tests) else []
    return _Read(
        task, tests, bool(tests) or any(is_code(text) and _CHECK.search(text) for text in _texts(task.columns))
    )


def function_of(task: Task) -> str | None:
    """As the tests call it: `f`, or `Solution().f`."""
    called = next((test.function for test in tests_of(task) if test.function not in (None, "candidate")), None)
    defined = re.findall(r"(?:class (\w+)[^\n]*\n\s+)?\b(?:def|function) (\w+)\(", request_of(task))
    shown = [f"{owner}().{name}" if owner else name for owner, name in defined[-1:]] if is_coding(task) else []
    return next(iter(filter(None, [_named(task), called, *shown])), None)


def checks_in(tests: Any) -> list[str]:
    """The lines that assert something."""
    return [line.strip() for text in _texts(tests) for line in text.split("\n") if _CHECK.search(line) and "(" in line]


def holds_tests(name: str, value: Any) -> bool:
    """Whether this field of a coding task has its tests, or their inputs or outputs."""
    if _is_a_solution(name):
        return False
    is_a_side = _INPUTS.fullmatch(fold(name)) or _OUTPUTS.fullmatch(fold(name)) or "test" in name
    return bool((is_a_side and "name" not in name) or next(_tests_in(value, "f"), None))


def _is_a_solution(name: object) -> bool:
    return "solution" in fold(name) and "test" not in fold(name)


def _named(task: Task) -> str | None:
    """A field that holds the function's name: by its own name, or because the prompt calls it."""
    names = [(path, one) for path, one in fields_of(task.columns) if isinstance(one, str)]
    called = (one for _, one in names if one.isidentifier() and f"{one}(" in prompt_text(task))
    return next((one for path, one in names if _NAMES.fullmatch(fold(path[-1]))), None) or next(called, None)


def _texts(value: Any) -> Iterator[str]:
    inside = opened(value)
    if isinstance(inside, Mapping | list | tuple):
        for one in list(inside.values() if isinstance(inside, Mapping) else inside)[:MOST_TESTS]:
            yield from _texts(one)
    elif isinstance(inside, str):
        yield inside[:MOST_CHARACTERS]


def _tests_in(value: Any, function: str | None) -> Iterator[Test]:
    inside = opened(value)
    if isinstance(inside, Mapping):
        given, wanted = (
            next((one for one in inside if side.fullmatch(fold(one))), None) for side in (_INPUTS, _OUTPUTS)
        )
        if given and wanted:
            yield from _as_data(inside[given], inside[wanted], function, are_several=fold(wanted).endswith("s"))
        for name, one in inside.items():
            # A reference solution may bring checks of its own.
            yield from () if _is_a_solution(name) else _tests_in(one, function)
    elif isinstance(inside, list | tuple):
        for one in inside[:MOST_TESTS]:
            is_pair = function and isinstance(one, list | tuple) and len(one) == 2 and isinstance(one[0], list | tuple)
            yield from _as_data(one[0], one[1], function, False) if is_pair else _tests_in(one, function)
    elif isinstance(inside, str):
        yield from _as_code(inside[:MOST_CHARACTERS])


def _as_data(inputs: Any, outputs: Any, function: str | None, are_several: bool) -> Iterator[Test]:
    lists = [opened(inputs), opened(outputs)]
    are_lists = all(isinstance(one, list | tuple) for one in lists) and len(lists[0]) == len(lists[1])
    are_several = are_lists and (are_several or (not function and all(isinstance(one, str) for one in lists[0])))
    for given, output in zip(*lists, strict=True) if are_several else [(inputs, outputs)]:
        if isinstance(given, str) and isinstance(output, str):
            yield Test(given, output, function)
        elif isinstance(given, list | tuple | dict):
            yield Test(as_arguments(given), repr(output), function or "candidate")


def _as_code(code: str) -> Iterator[Test]:
    """A check without values of its own takes them from the rows of a table."""
    for test in _checks(code):
        has_values = not test.inputs or re.search(rf"{STRING}|\b\d|[(\[{{]\s*[)\]}}]|True|False|None", test.inputs)
        yield from [test] if has_values else [Test(*row, test.function) for row in _rows(code)] or [test]


def _rows(code: str) -> Iterator[tuple[str, str]]:
    """Of lists such as `[(1, 2, 3), (4, 5, 9)]`, in which each row ends with the expected output."""
    for table in re.finditer(r"[=,n] ?\[(?=\s*[(\[])", code):
        rows = _split(code[table.end() : closing(code, table.end(), "]")])
        for *inputs, output in filter(None, (_split(row[1:-1]) for row in rows[:MOST_TESTS])):
            is_packed = len(inputs) == 1 and inputs[0].startswith("(")
            yield from [(", ".join(_split(inputs[0][1:-1]) if is_packed else inputs), output)] if inputs else ()


def _split(code: str) -> list[str]:
    """At the commas outside brackets and strings."""
    parts, start = list[str](), 0
    while start < len(code) and len(parts) < MOST_TESTS:
        parts.append(code[start : (start := closing(code, start, ",") + 1) - 1].strip())
    return list(filter(None, parts))


def _checks(code: str) -> Iterator[Test]:
    """From statements such as `assert f(1) == 2` and `expect(f(1)).toBe(2)`."""
    for check in _CHECK.finditer(code):
        statement = code[check.start() : closing(code, check.end(), "\n")]
        if call := next(
            (one for one in _CALL.finditer(statement) if not _WRAPPERS.fullmatch(one[1].removeprefix("self."))), None
        ):
            end = closing(statement, call.end(), ")")
            rest = re.sub(r"^[\s)]*(?:===?|is |,|\.\w+\()", "", statement[end + 1 :]).strip(" ;")
            output = rest[: closing(rest, 0, ")")].strip() or (
                "False" if " not " in statement[: call.start()] else "True"
            )
            yield Test(statement[call.end() : end], output, re.sub(r"^\w+\.(?=\w+$)", "", call[1]))


def closing(code: str, start: int, end: str) -> int:
    """The place of the first `end` that lies in no bracket and no string. Without one, the code's length."""
    depth = 0
    for piece in _PIECE.finditer(code, start):
        if depth == 0 and piece[0] == end:
            return piece.start()
        depth += (piece[0] in "([{") - (piece[0] in ")]}")
    return len(code)
