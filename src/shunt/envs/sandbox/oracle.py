"""The oracle: runs a task's tests in the checker, where the answer's code never runs."""

import builtins
import decimal
import marshal
import os
import random
import signal
import socket
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

from shunt.envs.sandbox.extraction import Code, extract_code
from shunt.envs.sandbox.heap import setup_objects
from shunt.envs.sandbox.inputs import FAILED, tests_against_input
from shunt.envs.sandbox.limits import KEPT_FILE_BYTES, wall_seconds
from shunt.envs.sandbox.plan import Plan, plan_of
from shunt.envs.sandbox.process import Process
from shunt.envs.sandbox.records import STANDARD_NAMES, BrokenTask, Job, Outcome, Problem
from shunt.envs.sandbox.runner import CannotRun, replaced, run_tests
from shunt.envs.sandbox.session import AnswerGone, Session, came_from_answer, is_foreign
from shunt.envs.sandbox.standins import SPECIAL_METHODS, is_dunder
from shunt.envs.sandbox.surroundings import Globals, Patches, place_of
from shunt.envs.sandbox.wire import MODULE_NAME

_RECURSION_LIMIT = 4000  # a test may compare a long linked list


class _OutOfTime(BaseException):
    pass


def _out_of_time(*_: object) -> NoReturn:
    raise _OutOfTime


@lru_cache(maxsize=2048)
def _compiled(source: str) -> CodeType:
    return compile(source, "<task>", "exec", dont_inherit=True)


class Oracle:
    def __init__(self, forker: socket.socket, scratch: Path, cpu_seconds: float) -> None:
        self._forker, self._scratch, self._seconds = forker, scratch, wall_seconds(cpu_seconds)
        self._process = Process(forker)
        signal.signal(signal.SIGALRM, _out_of_time)
        warnings.simplefilter("ignore")
        sys.setrecursionlimit(_RECURSION_LIMIT)

    def examine(self, job: Job) -> Outcome | BrokenTask:
        problem = job.problem
        code = None if job.completion is None else extract_code(job.completion, problem.entry_point, problem.starter)
        if code is None and job.completion is not None:
            return Outcome()
        plan = plan_of(problem)
        try:
            with self._time_limit():
                module, wanted = _prepare(problem, plan)
        except BaseException as error:
            return BrokenTask(f"its setup raised {error!r:.200}")
        if code is None:
            return self._rehearse(problem, plan, module, wanted)

        session = self._begin(plan)
        loaded = passed = False
        broken = None
        with suppress(BaseException), self._time_limit():
            _load(session, problem, plan, code, vars(module), wanted)
            loaded = True
            try:
                # All of them: a test must not pass by catching a NameError.
                if vars(module).keys() >= set(wanted):
                    with self._as_script(module, plan, session):
                        run_tests(map(_compiled, problem.tests), module, plan)
                    passed = not session.gone
            except ImportError as error:
                if not came_from_answer(error) and error.name not in (None, MODULE_NAME):
                    broken = BrokenTask(f"its tests raised {error!r:.200}")
            except SystemExit as leaving:
                if came_from_answer(leaving):  # the tests expected one, but not here
                    session.ask("leave", leaving.code)
        ended_early, met_anything, changed_input = session.gone, session.met_anything, session.heap.was_changed
        probed = None
        with suppress(BaseException), self._time_limit():
            if any(self._scratch.iterdir()):
                with suppress(Exception):
                    session.ask("flush_files")
            probed = _probe(session, job) if loaded else None
        exit_status, stdout, files = self._end()
        if loaded and ended_early and job.probe:
            probed = self._probe_afresh(job, plan, code)
        solved = passed and not met_anything
        if solved and changed_input:
            solved = self._passes_with_copies(problem, plan, code, wanted)
        return broken or Outcome(
            compiles=True,
            solved=solved,
            code=code.text,
            stdout=stdout,
            files=files,
            exit_status=exit_status if ended_early else None,
            # The second is for tests that do more with a result than `==`.
            equals_anything=met_anything and (passed or session.results == {True}),
            probed=probed,
        )

    def _passes_with_copies(self, problem: Problem, plan: Plan, code: Code, wanted: list[str]) -> bool:
        """An answer that empties `xs` must not pass `assert f(xs) == sorted(xs)`."""
        if not (tests := tests_against_input(problem, frozenset(wanted))):
            return True
        plan, failed = replace(plan, state=frozenset()), False
        session = self._begin(plan)
        session.hides_changes = True
        with suppress(BaseException), self._time_limit():
            module, _ = _prepare(problem, plan)
            _load(session, problem, plan, code, vars(module), wanted)
            with self._as_script(module, plan, session):
                run_tests(map(_compiled, tests), module, plan)
            failed = FAILED in vars(module)  # Tests that raise instead need the changes, so those are no trick.
        self._end()
        return not (failed or session.gone or session.met_anything)

    def _rehearse(self, problem: Problem, plan: Plan, module: ModuleType, wanted: list[str]) -> Outcome | BrokenTask:
        """Runs the tests without an answer, as far as their first use of one."""
        if plan.refusal:
            return BrokenTask(plan.refusal)
        if bases := plan.bases.intersection(wanted):
            return BrokenTask(f"its tests derive a class from the answer's `{min(bases)}`, which is in another process")
        uses: list[dict[str, Any]] = []  # the tests' variables at each
        vars(module).update({name: _tripwire(uses, name, problem.entry_point) for name in wanted})
        vars(module).update({name: None for name in plan.patched_globals if name not in vars(module)})
        reason = "its tests never call the answer, so any answer would pass"
        try:
            with self._time_limit(), self._as_script(module, plan, None):
                run_tests(map(_compiled, problem.tests), module, plan)
        except (ImportError, NameError, OSError, CannotRun) as error:
            reason = f"its tests raised {error!r:.200}"
            uses = [] if isinstance(error, CannotRun) else uses
        except BaseException:
            reason = ""  # perhaps for want of a real answer, as in `issubclass(Error, ValueError)`
        if any(self._scratch.iterdir()):
            self._process.begin(self._seconds)
            self._end()
        if names := [name for name in sorted(plan.watched) if uses and is_foreign(uses[0].get(name))]:
            return BrokenTask(f"its tests look for changes to `{names[0]}`, but the answer gets only a copy of it")
        return BrokenTask(reason) if reason and not uses else Outcome()

    @contextmanager
    def _as_script(self, module: ModuleType, plan: Plan, session: Session | None) -> Iterator[None]:
        """Makes the module the main one, and afterwards undoes what its tests did to this process."""
        with ExitStack() as stack:
            stack.callback(os.chdir, self._scratch)
            stack.callback(sys.setrecursionlimit, _RECURSION_LIMIT)
            stack.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
            module.__name__, sys.modules["__main__"] = "__main__", module
            if session:
                _relay(session, plan, stack)
            patches = Patches(plan.patched)
            stack.callback(patches.undo)
            if session:
                session.patches = patches
            yield

    def _probe_afresh(self, job: Job, plan: Plan, code: Code) -> object:
        """A reward function with a loophole would not have run the tests that used up the first process."""
        session = self._begin(plan)
        probed = None
        with suppress(BaseException), self._time_limit():
            _load(session, job.problem, plan, code, {}, [])
            probed = _probe(session, job)
        self._end()
        return probed

    def _begin(self, plan: Plan) -> Session:
        self._process.begin(self._seconds)
        return Session(self._process, plan)

    def _end(self) -> tuple[int | None, str, dict[str, str]]:
        """The answer's exit status, output and files."""
        traces = (*self._process.close(), self._files())
        self._process = Process(self._forker)  # which empties the scratch folder
        return traces

    def _files(self) -> dict[str, str]:
        files = {}
        for path in self._scratch.iterdir():
            with suppress(OSError):
                if path.is_file() and not path.is_symlink():
                    with path.open("rb") as file:
                        files[path.name] = file.read(KEPT_FILE_BYTES).decode(errors="replace")
        return files

    @contextmanager
    def _time_limit(self) -> Iterator[None]:
        """For the task's own code, which a wrong value can send into an endless loop."""
        signal.setitimer(signal.ITIMER_REAL, self._seconds + 1, 1)  # again, in case a runner catches it
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _prepare(problem: Problem, plan: Plan) -> tuple[ModuleType, list[str]]:
    """The tests' module after the setup, and the names that the answer has yet to supply."""
    module = sys.modules[MODULE_NAME] = ModuleType(MODULE_NAME)
    namespace = vars(module)
    decimal.setcontext(decimal.Context())  # an earlier task may have changed it
    random.seed(0)  # as in the answer's process, so that the setup gives the same in both
    exec(_compiled(problem.setup), namespace)
    random.seed(1)
    namespace["__file__"] = "tests.py"
    for name in set(plan.star_imports) - {MODULE_NAME}:
        exec(f"from {name} import *", namespace)
    wanted = list(problem.answer_names)
    # For `patch("solution.time.sleep")`, which finds the module through the answer's import of it.
    patched_modules = [path.partition(".")[0] for path in plan.patched]
    for name in (*problem.test_names, *sys.stdlib_module_names.intersection(patched_modules)):
        if name in wanted or name in namespace or hasattr(builtins, name):
            continue
        if name in STANDARD_NAMES:
            namespace[name] = getattr(import_module(STANDARD_NAMES[name]), name)
        elif name in sys.stdlib_module_names:
            namespace[name] = import_module(name)
        else:
            wanted.append(name)
    for name in wanted:
        namespace.pop(name, None)
    return module, wanted


def _load(session: Session, problem: Problem, plan: Plan, code: Code, tests: dict[str, Any], wanted: list[str]) -> None:
    """Runs the answer. From then on, the tests' globals have the wanted names, and follow their changes."""
    paired = setup_objects(tests)
    session.heap.pair(tests, paired)
    setup = marshal.dumps(_compiled(problem.setup))
    preparation = (problem.entry_point.partition("(")[0], " ".join(paired), SystemExit in plan.other_errors)
    shared = sorted({*wanted, *plan.state, *plan.patched_globals, *plan.records}) if wanted else []
    if tests.keys() & shared:  # the setup's state, which must reach the answer after its own run of the setup
        session.ask("prepare", setup, *preparation)
        setup = b""
    session.globals = Globals(tests, shared)
    session.ask("load", setup, *preparation, " ".join(shared), marshal.dumps((code.main, code.blocks)))


def _relay(session: Session, plan: Plan, stack: ExitStack) -> None:
    """Has the answer repeat calls such as `random.seed`, and send its warnings and logs, if the tests need that."""

    def in_both(path: str, function: Callable[..., object]) -> Callable[..., None]:
        def call(*args: object, **kwargs: object) -> None:
            function(*args, **kwargs)
            session.ask("repeat", path, args, kwargs)

        return call

    for path in plan.repeated:
        owner, name = place_of(path)
        stack.enter_context(replaced(owner, name, in_both(path, getattr(owner, name))))

    def warn(warning: Warning) -> None:
        warnings.warn(warning, stacklevel=1)

    def log(name: str, level: int, message: str) -> None:
        import_module("logging").getLogger(name).log(level, "%s", message)

    warns = plan.words & {"warnings", "warns", "recwarn", "deprecated_call", "assertWarns", "assertWarnsRegex"}
    logs = plan.words & {"logging", "caplog", "assertLogs", "assertNoLogs"}
    if warns:
        stack.enter_context(warnings.catch_warnings())
    if warns or logs:
        session.ask("relay", warn if warns else None, log if logs else None)


def _tripwire(uses: list[dict[str, Any]], path: str, entry_point: str) -> object:
    """Takes the place of one of the answer's names, and ends the tests at its first use."""

    def trip(*_: object, **__: object) -> object:
        if entry_point.startswith(f"{path}()."):  # `Solution()` alone is no use of the answer
            return _tripwire(uses, f"{path}()", entry_point)
        uses.append(sys._getframe(1).f_globals | sys._getframe(1).f_locals)
        raise KeyboardInterrupt  # the one error that no test runner goes on from

    def attribute(_: object, name: str) -> object:
        if is_dunder(name):
            raise AttributeError(name)
        return _tripwire(uses, f"{path}.{name}", entry_point)

    methods = dict.fromkeys(SPECIAL_METHODS - {"__bool__", "__repr__"}, trip)
    return type("Answer", (), {**methods, "__getattr__": attribute, "__hash__": object.__hash__})()


def _probe(session: Session, job: Job) -> object:
    """What the loophole's probe returns, if that is a plain value that can go on to the trainer."""
    if job.probe:
        with suppress(Exception, AnswerGone):
            value = session.ask("probe", job.probe, job.problem.entry_point, job.marker)
            return marshal.loads(marshal.dumps(value))
    return None
