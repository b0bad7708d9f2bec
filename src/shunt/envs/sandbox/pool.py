"""The trainer's side of the sandbox: warm workers, one for each core."""

import io
import logging
import math
import os
import pickle
import queue
import shutil
import socket
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, TypeVar

from shunt.core.errors import InputError, RunError
from shunt.envs.sandbox.limits import wall_seconds
from shunt.envs.sandbox.records import BrokenTask, Job, Outcome
from shunt.envs.sandbox.wire import framed, python_command, receive_message

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_CPU_SECONDS = 3600
FAILURES_IN_A_ROW = 8  # answers that may go unscored before the sandbox counts as broken
_START_SECONDS = 60
_ENVIRONMENT = {
    "PATH": "/usr/bin:/bin",
    "LANG": "C.UTF-8",
    "PYTHONUTF8": "1",
    "PYTHONHASHSEED": "0",
    "PYTHONDONTWRITEBYTECODE": "1",
    # Each thread's arena and buffers would count against the memory limit.
    "MALLOC_ARENA_MAX": "1",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}

log = logging.getLogger(__name__)


class _ReplyUnpickler(pickle.Unpickler):
    """A checker runs a task's tests, and they must not run anything here through its reply."""

    def find_class(self, module: str, name: str) -> type:
        for allowed in (Outcome, BrokenTask, complex):
            if (module, name) == (allowed.__module__, allowed.__name__):
                return allowed
        raise ConnectionError(f"the worker sent a {module}.{name}")


class _Worker:
    """Started by exec, as a fork of the trainer would hold its tasks, its threads and its memory."""

    def __init__(self, cpu_seconds: float) -> None:
        environment = _ENVIRONMENT | {"TMPDIR": tempfile.gettempdir()}
        # Some builds of Python cannot start without these.
        environment |= {key: os.environ[key] for key in ("LD_LIBRARY_PATH", "PYTHONHOME") if key in os.environ}
        self._scratch: str | None = None
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._process = subprocess.Popen(
                python_command("worker", theirs.fileno(), cpu_seconds),
                stdin=subprocess.PIPE,  # closes when we die, however we die
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                pass_fds=[theirs.fileno()],
                env=environment,
                start_new_session=True,  # out of reach of the terminal's Ctrl-C
            )
        self._channel.settimeout(_START_SECONDS)
        try:
            self.missing_layers, self._scratch = self._receive()
        except (EOFError, OSError):
            raise RunError(f"The sandbox did not start: {self.close()}") from None
        # The worker keeps its own, shorter limits. An answer can run twice: for the tests, then the probe.
        self._channel.settimeout(2 * wall_seconds(cpu_seconds) + _START_SECONDS)

    def run(self, job: Job) -> Outcome | BrokenTask:
        self._channel.sendall(framed(pickle.dumps(job)))
        return self._receive()

    def _receive(self) -> Any:
        return _ReplyUnpickler(io.BytesIO(receive_message(self._channel.recv))).load()

    def interrupt(self) -> None:
        assert self._process.stdin is not None
        self._process.stdin.close()

    def close(self) -> str:
        """Returns the worker's last words, for an error message."""
        assert self._process.stderr is not None
        self.interrupt()
        self._channel.close()
        try:
            self._process.wait(timeout=10)
        except subprocess.TimeoutExpired:
            self._process.kill()
            self._process.wait()
        if self._scratch and self._process.returncode < 0:  # killed before it could clean up
            shutil.rmtree(self._scratch, ignore_errors=True)
        with self._process.stderr as stderr:
            os.set_blocking(stderr.fileno(), False)
            lines = (stderr.read() or b"").decode(errors="replace").splitlines()
        return repr(lines[-1]) if lines else f"its worker ended with status {self._process.returncode}"


class Sandbox:
    def __init__(self, cpu_seconds: float = 10, workers: int | None = None, unsafe: bool = False) -> None:
        if os.name != "posix":
            raise InputError("The sandbox needs Linux. On Windows, run Shunt under WSL 2.")
        if not (math.isfinite(cpu_seconds) and 0 < cpu_seconds <= MAX_CPU_SECONDS):
            raise InputError(f"An answer's CPU seconds must be above 0 and at most {MAX_CPU_SECONDS}.")
        if workers is not None and workers < 1:
            raise InputError("The sandbox needs at least 1 worker.")
        self._cpu_seconds, self._unsafe = cpu_seconds, unsafe
        self._workers: set[_Worker] = set()
        self._idle: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._failures = 0
        self._closed = False
        first = self._start_worker()  # now, to report a missing layer early; the others when needed
        self._idle.put(first)
        if first.missing_layers:
            log.warning("Running model-written code without %s.", " and ".join(first.missing_layers))
        cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
        self._threads = ThreadPoolExecutor(workers or cores, thread_name_prefix="sandbox")

    def map(self, function: Callable[[Item], Result], items: Iterable[Item]) -> list[Result]:
        """Applies a function that calls `run` to the items, with a thread for each worker."""
        if self._closed:
            raise RunError("The sandbox is closed.")
        return list(self._threads.map(function, items))

    def run(self, job: Job) -> Outcome | BrokenTask | None:
        """None if the sandbox failed on this job twice."""
        for _ in range(2):
            if self._closed:
                raise RunError("The sandbox is closed.")
            try:
                worker = self._idle.get_nowait()
            except queue.Empty:
                worker = self._start_worker()
            try:
                outcome = worker.run(job)
            except (EOFError, OSError):
                self._workers.discard(worker)
                cause = worker.close()
                continue
            self._idle.put(worker)
            self._failures = 0
            return outcome
        self._failures += 1
        if self._failures >= FAILURES_IN_A_ROW:
            raise RunError(f"The sandbox failed on {self._failures} answers in a row: {cause}.")
        log.warning("An answer is not scored, as the sandbox failed on it twice: %s.", cause)
        return None

    def close(self) -> None:
        self._closed = True
        for worker in list(self._workers):
            worker.interrupt()
        self._threads.shutdown(cancel_futures=True)
        while self._workers:
            self._workers.pop().close()

    def _start_worker(self) -> _Worker:
        try:
            worker = _Worker(self._cpu_seconds)
        except OSError as error:
            raise RunError(f"The sandbox did not start: {error}") from error
        if worker.missing_layers and not self._unsafe:
            worker.close()
            raise InputError(
                f"This system lacks {' and '.join(worker.missing_layers)}, so model-written code cannot be "
                "confined. Use Linux 5.13 or later with Landlock and libseccomp, or pass --unsafe-sandbox "
                "to run without."
            )
        self._workers.add(worker)
        return worker
