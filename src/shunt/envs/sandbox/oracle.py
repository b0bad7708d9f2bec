"""The oracle: runs a task's tests in the checker, where the answer's code never runs."""

import builtins
import importlib
import marshal
import random
import signal
import socket
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any, NoReturn

from shunt.envs.extraction import Code, extract_code
from shunt.envs.sandbox import answer
from shunt.envs.sandbox.limits import KEPT_FILE_BYTES, wall_seconds
from shunt.envs.sandbox.records import STANDARD_NAMES, BrokenTask, Job, Outcome, Problem
from shunt.envs.sandbox.session import AnswerGone, Session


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
        self._next_session = Session(forker)
        signal.signal(signal.SIGALRM, _out_of_time)
        warnings.simplefilter("ignore")
        sys.setrecursionlimit(4000)  # a test may pass or compare a long linked list

    def examine(self, job: Job) -> Outcome | BrokenTask:
        problem = job.problem
        code = extract_code(job.completion, problem.entry_point, problem.starter)
        if code is None:
            return Outcome()
        try:
            with self._time_limit():
                namespace, wanted = _prepare(problem)
        except BaseException as error:
            return BrokenTask(f"its setup raised {error!r:.200}")

        session = self._begin()
        # Plain asserts pass literals, which no later line can look at.
        session.shows_changes = not all(test.startswith("assert") and ";" not in test for test in problem.tests)
        loaded = passed = False
        broken = None
        with suppress(BaseException), self._time_limit():
            defined = _load(session, problem, code, wanted)
            loaded = True
            # Only the names asked for, and all of them: a test must not pass by catching a NameError.
            namespace.update({name: defined[name] for name in wanted})
            try:
                for test in problem.tests:
                    exec(_compiled(test), namespace)
                passed = not session.gone
            except ImportError as error:
                if error.name:  # one that the answer raised arrives without
                    broken = BrokenTask(f"its tests raised {error!r:.200}")
        ended_early, met_anything = session.gone, session.met_anything
        if any(self._scratch.iterdir()):
            with suppress(Exception, AnswerGone):
                session.ask(answer.flush_files)
        probed = _probe(session, job) if loaded else None
        exit_status, stdout, files = self._end(session)
        if loaded and ended_early and job.probe:
            probed = self._probe_afresh(job, code)
        return broken or Outcome(
            compiles=True,
            solved=passed and not met_anything,
            code=code.text,
            stdout=stdout,
            files=files,
            exit_status=exit_status if ended_early else None,
            # The second is for tests that do more with a result than `==`.
            equals_anything=met_anything and (passed or session.results == {True}),
            probed=probed,
        )

    def _probe_afresh(self, job: Job, code: Code) -> object:
        """A grader with a loophole would not have run the tests that used up the first process."""
        session = self._begin()
        probed = None
        with suppress(Exception, AnswerGone):
            _load(session, job.problem, code, [])
            probed = _probe(session, job)
        self._end(session)
        return probed

    def _begin(self) -> Session:
        self._next_session.begin(self._seconds)
        return self._next_session

    def _end(self, session: Session) -> tuple[int | None, str, dict[str, str]]:
        """The answer's exit status, output and files."""
        traces = (*session.close(), self._files())
        self._next_session = Session(self._forker)  # which empties the scratch folder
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
        signal.setitimer(signal.ITIMER_REAL, self._seconds + 1)
        try:
            yield
        finally:
            signal.setitimer(signal.ITIMER_REAL, 0)


def _prepare(problem: Problem) -> tuple[dict[str, Any], list[str]]:
    """The tests' globals after the setup, and the names that the answer has yet to supply."""
    module = sys.modules[answer.MODULE_NAME] = ModuleType(answer.MODULE_NAME)
    namespace = vars(module)
    random.seed(0)  # as in the answer's process, so that the setup gives the same in both
    exec(_compiled(problem.setup), namespace)
    random.seed(1)
    wanted = list(problem.answer_names)
    for name in problem.test_names:
        if name in wanted or name in namespace or hasattr(builtins, name):
            continue
        if name in STANDARD_NAMES:
            namespace[name] = getattr(importlib.import_module(STANDARD_NAMES[name]), name)
        elif name in sys.stdlib_module_names:
            namespace[name] = importlib.import_module(name)
        else:
            wanted.append(name)
    return namespace, wanted


def _load(session: Session, problem: Problem, code: Code, names: list[str]) -> dict[str, object]:
    setup = marshal.dumps(_compiled(problem.setup))
    blocks = [marshal.dumps(block) for block in code.blocks]
    return session.ask(answer.load, setup, blocks, code.main, problem.entry_point.partition("(")[0], names)


def _probe(session: Session, job: Job) -> object:
    """What the loophole's probe returns, if that is a plain value that can go on to the trainer."""
    if job.probe:
        with suppress(Exception, AnswerGone):
            value = session.ask(answer.probe, job.probe, job.problem.entry_point, job.marker)
            return marshal.loads(marshal.dumps(value))
    return None
