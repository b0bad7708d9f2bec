"""A worker's first process, the supervisor: starts the other two, rations answers, and cleans up."""

import contextlib
import os
import pickle
import select
import shutil
import signal
import socket
import sys
import tempfile
import traceback
from collections.abc import Callable
from pathlib import Path

from shunt.envs.sandbox.confine import Confinement, adopt_orphans
from shunt.envs.sandbox.oracle import Oracle
from shunt.envs.sandbox.rations import Rations
from shunt.envs.sandbox.wire import framed, python_command, receive_message

_LIFELINE = 0  # standard input: the trainer never writes to it, so it is readable once the trainer is gone


def main(descriptor: int, cpu_seconds: float) -> None:
    # The trainer decides when to stop: it may want to finish its step first.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    os.umask(0o077)
    scratch = Path(tempfile.mkdtemp(prefix="shunt-"))
    try:
        os.chdir(scratch)
        os.environ.update(HOME=str(scratch), TMPDIR=str(scratch))
        tempfile.tempdir = None
        _work(socket.socket(fileno=descriptor), scratch, cpu_seconds)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)


def _work(trainer: socket.socket, scratch: Path, cpu_seconds: float) -> None:
    confinement = Confinement(scratch)
    adopt_orphans()
    to_checker, to_forker = socket.socketpair()
    # Each `in_` end stays open in one child alone, so its `from_` end tells when that child has gone.
    from_forker, in_forker = socket.socketpair()

    def run_forker() -> None:
        trainer.close()
        adopt_orphans()
        listener = confinement.confine_forker()
        socket.send_fds(in_forker, [b"\0"], [] if listener is None else [listener])
        to_checker.set_inheritable(True)
        in_forker.set_inheritable(True)
        os.execv(sys.executable, python_command("forker", to_checker.fileno(), cpu_seconds))

    def run_checker() -> None:
        to_checker.close()
        confinement.confine_checker()
        sys.stderr = sys.stdout  # nobody reads what tests print, so it must not fill a pipe
        oracle = Oracle(to_forker, scratch, cpu_seconds)
        trainer.sendall(framed(pickle.dumps((confinement.missing, str(scratch)))))
        while True:
            job = pickle.loads(receive_message(trainer.recv))
            trainer.sendall(framed(pickle.dumps(oracle.examine(job))))

    forker = _fork(run_forker)
    in_forker.close()
    from_checker, in_checker = socket.socketpair()
    checker = _fork(run_checker)
    for end in (trainer, to_checker, to_forker, in_checker):
        end.close()
    listeners = socket.recv_fds(from_forker, 1, 1)[1]
    rations = Rations(scratch, confinement.call_names)
    try:
        _ration_until([_LIFELINE, from_checker.fileno(), from_forker.fileno()], listeners, rations)
    finally:
        # The forker then ends its answer, and itself.
        os.kill(checker, signal.SIGKILL)
        _ration_until([from_forker.fileno()], listeners, rations)
        if os.waitpid(forker, 0)[1] != 0 and rations.group:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(rations.group, signal.SIGKILL)
        os.waitpid(checker, 0)
        with contextlib.suppress(ChildProcessError):
            while rations.group:
                os.waitpid(-rations.group, 0)


def _fork(body: Callable[[], None]) -> int:
    if pid := os.fork():
        return pid
    try:
        os.dup2(os.open(os.devnull, os.O_RDONLY), _LIFELINE)
        body()
    except (EOFError, ConnectionError):
        pass  # another process has gone
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
    finally:
        os._exit(1)


def _ration_until(endings: list[int], listeners: list[int], rations: Rations) -> None:
    poller = select.poll()
    for descriptor in (*endings, *listeners):
        poller.register(descriptor, select.POLLIN)
    while True:
        for descriptor, events in poller.poll():
            if descriptor in endings or not events & select.POLLIN:
                return
            rations.decide(descriptor)
