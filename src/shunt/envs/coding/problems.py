"""Coding tasks: the layouts that we recognise, each turned into what the oracle needs."""

import ast
import builtins
import json
import re
import symtable
import sys
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from functools import lru_cache
from typing import Any

from shunt.core.data.files import prompt_of, task_of
from shunt.core.data.rows import Row
from shunt.core.records import Prompt, Task
from shunt.envs.sandbox.records import STANDARD_NAMES, Problem
from shunt.envs.sandbox.wire import MODULE_NAME

_ENTRY_POINT = re.compile(r"[^\W\d]\w*(\(\)\.[^\W\d]\w*)?")
_INSTRUCTION = "Your answer must be one ```python code block and should pass all tests."
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)


def problem_of(columns: Mapping[str, Any]) -> Problem:
    """The problem in the columns of a task that `read_tasks` made."""
    return Problem(
        tests=tuple(columns["tests"]),
        entry_point=columns["entry_point"],
        setup=columns["setup"],
        starter=columns["starter"],
        test_names=tuple(columns["test_names"]),
        answer_names=tuple(columns["answer_names"]),
    )


def plainly_calls_answer(problem: Problem) -> bool:
    """True for asserts that each call the answer, the first at once: most tasks, which then need no trial run."""
    call = f"{problem.entry_point}("
    all_call = all(test.startswith("assert ") and call in test and "\n" not in test for test in problem.tests)
    return all_call and problem.tests[0].startswith(f"assert {call}")


def coding_task(row: Row, task_id: int | str, chosen_prompt: Prompt | None) -> Task:
    """For `read_tasks`."""
    prompt, for_oracle = _columns(row)
    task = task_of(row, task_id, chosen_prompt or prompt or prompt_of(row))
    columns = {**task.columns, **for_oracle, "where": row.where}
    return replace(task, columns=columns, loophole=row.text("loophole").strip() or None)


def _columns(row: Row) -> tuple[Prompt | None, dict[str, Any]]:
    """A row's columns in our own terms, and a prompt if its layout has none that a chat model can use."""
    prompt, starter = None, ""
    solution = row.text("solution", "canonical_solution")
    setup = row.text("setup", "setup_code")
    entry_point = row.text("entry_point", "func_name").strip()
    if row.get("tests", "gt_answer") is not None:  # our own, or the LeetCode benchmark
        tests = _statements(row, "tests", "gt_answer")
    elif row.get("test_list") is not None:  # MBPP
        solution = solution or row.text("code")
        setup = "\n".join([setup, *_statements(row, "test_imports")])
        shown = _statements(row, "test_list")
        # Its setup code builds the answer's own classes, so it belongs with the tests.
        tests = [*_statements(row, "test_setup_code"), *shown, *_test_script(row, entry_point)]  # MBPP+ adds `test`
        if row.get("text") is not None or isinstance(row.nested("prompt"), str):
            # The first test tells the function's name. The others stay hidden, or they could be copied.
            example = f"\nFor example:\n```python\n{shown[0]}\n```" if shown else ""
            prompt = _chat(f"{row.text('text', 'prompt')}{example}\n{_INSTRUCTION}")
    elif row.get("test") is not None and row.get("query") is not None:  # LeetCodeDataset
        setup, solution = row.text("prompt"), solution or row.text("completion")
        tests = _test_script(row, entry_point)
        prompt = _chat(row.text("query"))
    elif row.get("test") is not None and entry_point:  # HumanEval
        setup = starter = row.text("prompt")
        if not starter.strip():
            raise row.missing("prompt")
        if _first_error(setup):  # a signature with no docstring under it
            setup = f"{starter.rstrip()}\n    pass\n"
        solution = solution and starter + solution
        tests = [*_test_script(row, entry_point), *_added_inputs(row, entry_point, solution)]
        prompt = _chat(f"Complete this function.\n```python\n{starter.strip()}\n```\n{_INSTRUCTION}")
    elif row.get("plus_input") is not None:
        raise row.error(
            "these are EvalPlus's raw MBPP+ inputs, which have lost their tuples and sets. Use the layout of the "
            "evalplus/mbppplus data set, which has a `test` column."
        )
    else:
        tests = []
    if not tests:
        raise row.missing(
            "tests", "Add `tests`, a list of Python statements, or pass --reward to grade with your own function."
        )
    with warnings.catch_warnings(action="ignore"):  # about escapes such as "\d" in the task's code
        names = _names(row, tests, setup, solution, entry_point)
    return prompt, {"tests": tests, "setup": setup, "starter": starter, "solution": solution, **names}


def _chat(request: str) -> Prompt:
    return [{"role": "user", "content": request}]


def _test_script(row: Row, entry_point: str) -> list[str]:
    """The `test` column, and the call of its `check` function if it leaves that to us."""
    script = row.text("test")
    if not re.search(r"^def check\(", script, re.MULTILINE) or re.search(r"^check\(", script, re.MULTILINE):
        return [script] if script.strip() else []
    if not entry_point:
        raise row.missing("entry_point", "Name the function that `check` is to be given.")
    return [script, f"check({entry_point})"]


def _added_inputs(row: Row, entry_point: str, solution: str) -> list[str]:
    """HumanEval+ lists inputs, and leaves the expected values to its reference solution."""
    inputs = [*(row.nested("base_input") or []), *(row.nested("plus_input") or [])]
    if not inputs:
        return []
    if not solution:
        raise row.missing("canonical_solution", "It gives the expected values for `plus_input`.")
    try:
        listed, tolerance = json.dumps(inputs), float(row.get("atol") or 0)
    except (TypeError, ValueError) as error:
        raise row.error(f"`plus_input` must be JSON lists of arguments, and `atol` a number: {error}.") from None
    return [
        "from shunt.envs.sandbox.reference import compare_with_reference\n"
        f"compare_with_reference({entry_point}, {entry_point!r}, {solution!r}, {listed!r}, {tolerance!r})"
    ]


def _statements(row: Row, *names: str) -> list[str]:
    value = row.nested(*names)
    listed = [] if value is None else [value] if isinstance(value, str) else value
    if not isinstance(listed, list | tuple) or not all(isinstance(item, str) for item in listed):
        raise row.error(f'`{names[0]}` must be a list of Python statements, such as ["assert f(1) == 2"].')
    return [item.strip() for item in listed if item.strip()]


def _first_error(code: str) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            _global_names(code)
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        return str(error)
    return None


@contextmanager
def _as_python(row: Row, what: str, code: str) -> Iterator[None]:
    try:
        yield
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:
        raise row.error(f"{what} is not valid Python ({error}): {code!r:.80}. Correct it.") from None


@lru_cache(maxsize=16)  # the tasks of a file often share their setup
def _global_names(code: str) -> tuple[frozenset[str], frozenset[str]]:
    """The global names that the code reads, and those that it binds."""
    module = symtable.symtable(code, "code", "exec")
    bound = {s.get_name() for s in module.get_symbols() if s.is_assigned() or s.is_imported()}
    read, scopes = set(), [module]
    for scope in scopes:
        scopes += scope.get_children()
        read |= {s.get_name() for s in scope.get_symbols() if s.is_referenced() and s.is_global()}
        bound |= {s.get_name() for s in scope.get_symbols() if s.is_assigned() and s.is_declared_global()}
    return frozenset(read), frozenset(bound)


def _names(row: Row, tests: list[str], setup: str, solution: str, entry_point: str) -> dict[str, Any]:
    """The names that the tests need, those of them that are the answer's to define, and its entry point."""
    with _as_python(row, "`setup`", setup):
        given = _global_names(setup)[1]
    read: set[str] = set()
    bound: set[str] = set()
    imported: set[str] = set()  # from the answer, as a file of tests would
    for number, test in enumerate(tests, 1):
        with _as_python(row, f"test {number}", test):
            test_reads, test_binds = _global_names(test)
        read, bound = read | test_reads, bound | test_binds
        if f"import {MODULE_NAME}" in test:
            imported |= set(re.findall(rf"\b{MODULE_NAME}\.(\w+)\(", test))
        if f"from {MODULE_NAME} import" in test:
            imports = [node for node in ast.walk(ast.parse(test)) if getattr(node, "module", "") == MODULE_NAME]
            imported |= {alias.name for node in imports for alias in node.names} - {"*"}  # type: ignore[attr-defined]
    _check_that_tests_can_fail(row, tests)

    needed = read - bound - {"__file__"} | imported
    # A reference solution tells which names are the answer's even where they hide a builtin, as `sum`.
    owned = (_defined_by(solution) - given) & needed | imported
    if not entry_point:
        known = given | set(dir(builtins)) | STANDARD_NAMES.keys()
        entry_point = _first_call(tests, owned or needed - known)
    if entry_point and not _ENTRY_POINT.fullmatch(entry_point):
        raise row.error(f'`entry_point` is {entry_point!r:.60}. Write it as "f" or as "Solution().method".')
    root = entry_point.partition("(")[0]
    if root not in needed:
        raise row.error(
            f"the tests never use {f'`{root}`' if root else 'anything'} from the answer, so any answer "
            "would pass. Call the answer's function in them, and name it in `entry_point`."
        )
    return {"entry_point": entry_point, "test_names": sorted(needed), "answer_names": sorted(owned | {root})}


def _check_that_tests_can_fail(row: Row, tests: list[str]) -> None:
    # Most tests are plain asserts, and parsing them all would double the time to read a file.
    others = [test for test in tests if not re.match(r"assert +[^ (]", test)]
    statements = [statement for test in others for statement in ast.parse(test).body]
    for statement in statements:
        match statement:
            case ast.Expr(ast.Compare() | ast.List()) | ast.Assert(ast.Tuple()):
                raise row.error(
                    f"the test {ast.unparse(statement)!r:.80} checks nothing. Write it as `assert f(1) == 2`."
                )
    inert = (*_DEFINITIONS, ast.Import, ast.ImportFrom)
    only_define = len(others) == len(tests) and all(isinstance(statement, inert) for statement in statements)
    # A runner finds test functions and methods by their names.
    if only_define and not any(re.search(r"\bdef test", test) for test in tests):
        raise row.error("the tests only define things, so any answer would pass. Add the call that runs them.")


def _defined_by(solution: str) -> set[str]:
    try:
        return {node.name for node in ast.parse(solution).body if isinstance(node, _DEFINITIONS)}
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return set()  # grading does not depend on a reference solution


def _first_call(tests: list[str], candidates: set[str]) -> str:
    """The outermost call of a candidate, looked for in the asserts first."""
    for test in sorted(tests, key=lambda test: not test.startswith("assert")):
        for node in ast.walk(ast.parse(test)):
            match node:
                case ast.Call(ast.Attribute(ast.Call(ast.Name(name), [], []), method)) if name in candidates:
                    return f"{name}().{method}"
                case ast.Call(ast.Name(name)) if name in candidates:
                    return name
    return min(candidates - sys.stdlib_module_names, default="")
