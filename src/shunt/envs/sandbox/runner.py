"""Runs a task's tests as a script, and then those that the script only defines, as `unittest` or `pytest` would."""

import inspect
import os
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from shunt.envs.sandbox.plan import Plan
from shunt.envs.sandbox.session import came_from_answer

_PYTEST_FEATURES = {"mark", "fixture", "skip", "xfail", "importorskip", "setup_function", "setup_module"}
_NEEDLESS_PLUGINS = """cacheprovider faulthandler tmpdir legacypath unraisableexception threadexception junitxml
    pastebin doctest stepwise setuponly setupplan unittest terminal terminalprogress"""
_PYTEST_OPTIONS = [
    *("-x", "-s", "--assert=plain", "--noconftest", "-c", "/dev/null", "--rootdir", "."),
    *(f"-pno:{name}" for name in _NEEDLESS_PLUGINS.split()),
]


class CannotRun(Exception):
    """The fault is the task's, whatever the answer."""


@contextmanager
def replaced(owner: object, name: str, replacement: object) -> Iterator[None]:
    original = getattr(owner, name)
    setattr(owner, name, replacement)
    try:
        yield
    finally:
        setattr(owner, name, original)


def run_tests(
    tests: Iterable[CodeType],
    module: ModuleType,
    plan: Plan,
    is_answers: Callable[[BaseException], bool] = came_from_answer,
) -> None:
    """Raises if a test fails, also where a runner would only print that. An exit that `is_answers` is a failure."""
    failures: list[object] = []
    cases_run: set[type] = set()

    def watch(owner: type, has_failed: Callable[[Any, Any], object]) -> None:
        original = owner.run  # type: ignore[attr-defined]

        def run(self: Any, *args: Any, **kwargs: Any) -> Any:
            result = original(self, *args, **kwargs)
            cases_run.add(type(self))
            failures.extend([self] if has_failed(self, result) else [])
            return result

        stack.enter_context(replaced(owner, "run", run))

    with ExitStack() as stack:
        if plan.words & {"unittest", "TestCase", "IsolatedAsyncioTestCase"}:
            unittest = import_module("unittest")
            watch(
                unittest.TestCase,
                lambda _, result: isinstance(result, unittest.TestResult) and not result.wasSuccessful(),
            )
        if "doctest" in plan.words:
            watch(import_module("doctest").DocTestRunner, lambda _, result: result.failed)
        with ExitStack() as during_script:
            if "pytest" in plan.words:  # it would look for a file; the tests run below
                during_script.enter_context(replaced(import_module("pytest"), "main", lambda *_, **__: 0))
            for test in tests:
                try:
                    exec(test, vars(module))
                except SystemExit as leaving:
                    if leaving.code or is_answers(leaving):
                        raise
        _run_uncalled(module, plan, cases_run)
    if failures:
        raise AssertionError(failures)


def _run_uncalled(module: ModuleType, plan: Plan, cases_run: set[type]) -> None:
    namespace, unittest = vars(module), sys.modules.get("unittest")
    cases = {
        name: value
        for name, value in namespace.items()
        if unittest and type(value) is type and issubclass(value, unittest.TestCase) and value.__module__ == "__main__"
    }
    for case in cases.values():
        if unittest and case not in cases_run:
            result = unittest.TestLoader().loadTestsFromTestCase(case).run(unittest.TestResult())
            if not result.wasSuccessful():
                raise AssertionError(case)
    others = [name for name in plan.uncalled if name not in cases and name in namespace]
    # Starting pytest costs many times more than most tests do.
    wants_pytest = (plan.words | namespace.keys()) & _PYTEST_FEATURES
    if others and (wants_pytest or not all(_is_plain(namespace[name]) for name in others)):
        _run_pytest(module, others)
    else:
        for name in others:
            _finish(namespace[name]())


def _is_plain(test: object) -> bool:
    return inspect.isfunction(test) and not inspect.signature(test).parameters


def _finish(result: object) -> None:
    if inspect.iscoroutine(result):
        import_module("asyncio").run(result)
    elif inspect.isgenerator(result):
        list(result)


def _run_pytest(module: ModuleType, names: list[str]) -> None:
    import pytest

    os.environ["PYTEST_DISABLE_PLUGIN_AUTOLOAD"] = "1"
    problems: list[str] = []

    class Tests(pytest.Module):
        def _getobj(self) -> ModuleType:
            return module

    class Plugin:
        def pytest_collection(self, session: Any) -> bool:
            tests = Tests.from_parent(session, path=Path.cwd() / "tests.py")
            session.items = [
                item for item in session.genitems(tests) if item.listchain()[2].name.split("[")[0] in names
            ]
            session.testscollected = len(session.items)
            return True

        def pytest_collectreport(self, report: Any) -> None:
            problems.extend([report.longreprtext] if report.failed else [])

        def pytest_exception_interact(self, call: Any) -> None:
            if isinstance(call.excinfo.value, pytest.FixtureLookupError):
                problems.append(f"there is no fixture {call.excinfo.value.argname!r}")

        @pytest.hookimpl(tryfirst=True)
        def pytest_runtest_makereport(self, item: Any) -> None:
            item.repr_failure = lambda *_: ""  # nobody reads it, and it is slow to make

        def pytest_pyfunc_call(self, pyfuncitem: Any) -> bool:
            """Also runs async tests, for which pytest would want a plugin."""
            _finish(pyfuncitem.obj(**{name: pyfuncitem.funcargs[name] for name in pyfuncitem._fixtureinfo.argnames}))
            return True

        @pytest.fixture
        def tmp_path(self) -> Path:
            """pytest's own needs links and modes, which the sandbox forbids."""
            return Path(import_module("tempfile").mkdtemp())

    status = pytest.main(_PYTEST_OPTIONS, plugins=[Plugin()])
    if problems:
        raise CannotRun(problems[0].strip().splitlines()[-1])
    if status in (pytest.ExitCode.USAGE_ERROR, pytest.ExitCode.INTERNAL_ERROR):
        raise CannotRun(f"pytest did not start ({status!r})")
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.NO_TESTS_COLLECTED):
        raise AssertionError(status)
