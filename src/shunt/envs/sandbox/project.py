"""Runs in an answer's confined process: writes a workspace's files there, and runs its tests."""

import sys
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from types import CodeType, ModuleType

from shunt.envs.sandbox.plan import plan_of
from shunt.envs.sandbox.records import Problem
from shunt.envs.sandbox.runner import run_tests


def _compiled(source: str, name: str) -> CodeType:
    return compile(source, name, "exec", dont_inherit=True)


def tests_pass(
    files: Mapping[str, str], tests: Sequence[str], compiled: Callable[[str, str], CodeType] = _compiled
) -> bool:
    """Prints the first failure, without any path of this machine."""
    for name, text in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_text(text, "utf-8")
    here = f"{Path.cwd()}/"
    sys.path.insert(0, here)

    def places(error: BaseException) -> list[tuple[str, int]]:
        found = [(frame.f_code.co_filename, line) for frame, line in traceback.walk_tb(error.__traceback__)]
        return [(name, line) for path, line in found if (name := path.removeprefix(here)) in files]

    def came_from_code(error: BaseException) -> bool:
        return any(name not in tests for name, _ in places(error))

    for name in tests:
        module = sys.modules["__main__"] = ModuleType("__main__")
        module.__file__ = here + name
        try:
            code = compiled(files[name], name)
            run_tests([code], module, plan_of(Problem((files[name],), "", "", "", (), ())), came_from_code)
        except BaseException as error:
            where = [f"{file}, line {n}: {files[file].split(chr(10))[n - 1].strip()}" for file, n in places(error)]
            print("\n".join([*where[-2:], traceback.format_exception_only(error)[-1].strip()]).replace(here, ""))
            return False
    return True
