"""Reads a coding task: the function that it asks for, and its tests as inputs with expected outputs. Any language."""

import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, NamedTuple

from cachetools import LRUCache, cached

from shunt.core import Task
from shunt.data.rows import fold
from shunt.guard.experiment.columns import opened
from shunt.guard.experiment.text import is_code, prompt_text, request_of

MOST_TESTS, MOST_CHARACTERS = 64, 100_000  # that are read: of a task, and of one text
_INPUTS = re.compile(r"(?:\w+_)?(?:inputs?|stdin|args|arguments|in)")
_OUTPUTS = re.compile(r"(?:\w+_)?(?:outputs?|stdout|expected|results?|returns?|out|want)")
_NAMES = re.compile(r"entry_point|f(?:n|unc|unction)(?:_name)?")
_CHECK = re.compile(r"\b(?:assert\w*(?:\.\w+)?|expect)\b")
_CALL = re.compile(r"((?:\w+\(\)\.)?(?:\w+\.)*\w+)\((?!\)\.)")
_WRAPPERS = re.compile(r"assert.*|expect|set|abs|len|list|tuple|sorted|round|str|int|float|.*\.(?:isclose|stringify)")
STRING = r"""(?:"(?:\\.|[^"\\\n])*"|'(?:\\.|[^'\\\n])*')"""
_PIECE = re.compile(rf"{STRING}|[][(){{}}\n]")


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


@cached(LRUCache(1024), key=id)
def _read(task: Task) -> _Read:
    tests = list(dict.fromkeys(islice(_tests_in(task.columns, _named(task.columns)), MOST_TESTS)))
    # Columns `input` and `output` may as well hold a question and its answer.
    asks_for_code = re.search(
        r"(?i)\b(?:code|program|function|method|python|stdin|standard input)\b", prompt_text(task)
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
    return next(iter(filter(None, [_named(task.columns), called, *shown])), None)


def holds_tests(name: str, value: Any) -> bool:
    """Whether this field of a coding task has its tests, or their inputs or outputs."""
    if "solution" in fold(name):
        return False
    is_a_side = _INPUTS.fullmatch(fold(name)) or _OUTPUTS.fullmatch(fold(name)) or "test" in name
    return bool((is_a_side and "name" not in name) or next(_tests_in(value, "f"), None))


def _named(value: Any) -> str | None:
    inside = opened(value)
    for name, one in inside.items() if isinstance(inside, Mapping) else ():
        if found := one if _NAMES.fullmatch(fold(name)) and isinstance(one, str) else _named(one):
            return found
    return None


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
        sides = [[one for name, one in inside.items() if side.fullmatch(fold(name))] for side in (_INPUTS, _OUTPUTS)]
        if all(sides):
            yield from _as_data(
                sides[0][0], sides[1][0], function, any(fold(name).endswith("inputs") for name in inside)
            )
        for name, one in inside.items():
            # A reference solution may bring checks of its own.
            yield from () if "solution" in fold(name) else _tests_in(one, function)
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
            yield Test(
                ", ".join(map(repr, given.values() if isinstance(given, dict) else given)),
                repr(output),
                function or "candidate",
            )


def _as_code(code: str) -> Iterator[Test]:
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
