"""Confined once, forks a process for each answer, and leaves no survivor. It never sees a task."""

import contextlib
import gc
import importlib
import math
import os
import resource
import select
import signal
import site
import socket
import sys
from typing import NoReturn

from shunt.envs.sandbox import answer
from shunt.envs.sandbox.limits import OPEN_FILES, fixed_limit
from shunt.envs.sandbox.wire import START, STATUS

# Imported once here, instead of by each answer.
_COMMON_MODULES = ("bisect", "collections", "copy", "heapq", "math", "re", "string", "typing")


def main(descriptor: int, cpu_seconds: float) -> None:
    for name in _COMMON_MODULES:
        importlib.import_module(name)
    _seed_random()
    answer.warm_up()
    site.setquit()  # exit() and quit()
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    forker = Forker(socket.socket(fileno=descriptor), cpu_seconds)
    gc.freeze()  # or each child's first collection would copy every page
    with contextlib.suppress(ConnectionError):
        forker.serve()


def _seed_random() -> None:
    """Every answer starts from the same state, so `random` must not register its reseeding after a fork."""
    register, os.register_at_fork = os.register_at_fork, lambda **_: None
    importlib.import_module("random").seed(0)
    os.register_at_fork = register


def _empty(folder: str) -> None:
    for entry in list(os.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            _empty(entry.path)
            os.rmdir(entry)  # noqa: PTH106 (pathlib would make every fork dearer)
        else:
            os.unlink(entry)  # noqa: PTH108


class Forker:
    def __init__(self, checker: socket.socket, cpu_seconds: float) -> None:
        self._checker = checker
        self._cpu_limit = fixed_limit(resource.RLIMIT_CPU, math.ceil(cpu_seconds))
        # A child's death must wake `select`. Its socket would not tell: a grandchild may hold that open.
        self._child_died, wake = os.pipe()
        os.set_blocking(wake, False)
        # Answers inherit this, so a scheduler's SIGTERM to the whole job does not change a verdict.
        for number in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda *_: None)
            signal.siginterrupt(number, False)  # or a call that waits for the supervisor would fail
        signal.set_wakeup_fd(wake, warn_on_full_buffer=False)

    def serve(self) -> None:
        """Until the checker is gone."""
        while True:
            order, descriptors, _, _ = socket.recv_fds(self._checker, 1, 2)
            if not order:
                return
            if order == START:  # a STOP finds its answer already gone
                _empty(os.curdir)
                self._checker.sendall(STATUS.pack(self._run(*descriptors)))

    def _run(self, channel: int, stdout: int) -> int:
        if (pid := os.fork()) == 0:
            self._become_answer(channel, stdout)
        os.close(channel)
        os.close(stdout)
        status = self._watch(pid)
        try:
            os.killpg(pid, signal.SIGKILL)
        except (ProcessLookupError, PermissionError):  # the second is macOS's word for only zombies
            if status is None:  # it has not yet made its group
                os.kill(pid, signal.SIGKILL)
        if status is None:
            status = os.waitpid(pid, 0)[1]
        with contextlib.suppress(ChildProcessError):
            while True:
                os.waitpid(-pid, 0)
        return os.waitstatus_to_exitcode(status)

    def _watch(self, pid: int) -> int | None:
        """The wait status if the answer ends by itself; None if the checker stops it first."""
        sources = [self._checker.fileno(), self._child_died]
        while select.select(sources, [], [])[0] == [self._child_died]:
            os.read(self._child_died, 4096)
            ended, status = os.waitpid(pid, os.WNOHANG)
            if ended:
                return status
        return None

    def _become_answer(self, channel: int, stdout: int) -> NoReturn:
        try:
            os.setpgid(0, 0)  # from here on, the supervisor rations it
            signal.set_wakeup_fd(-1)
            resource.setrlimit(resource.RLIMIT_CPU, self._cpu_limit)
            os.dup2(1, 2)  # still the null device
            os.dup2(stdout, 1)
            os.closerange(3, channel)
            os.closerange(channel + 1, OPEN_FILES)
            answer.AnswerLink(channel).serve()
        finally:
            os._exit(1)
