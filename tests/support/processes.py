"""Runs in real processes, forked from a server that has imported torch once."""

import multiprocessing
import os
import signal
import socket
import sys
from pathlib import Path

import torch

import shunt.trainer.jobs.run  # now, so that no traced run counts the lines of an import
from shunt.cli.main import main

CONTEXT = multiprocessing.get_context("forkserver")
CONTEXT.set_forkserver_preload(["shunt.trainer.jobs.run", "transformers.models.llama.modeling_llama", "torch._dynamo"])
SOURCE = Path(shunt.__file__).parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def start(arguments, log, environment=None, before=None):
    """`shunt ARGUMENTS`, with its output in the file `log`. `before` is called first, in the process."""
    process = CONTEXT.Process(target=_command, args=(arguments, log, environment or {}, before))
    process.start()
    return process


def finish(process):
    process.join(120)
    if process.is_alive():
        process.kill()
        raise AssertionError("the process hangs")
    return process.exitcode


def start_ranks(count, arguments, logs):
    shared = {
        "MASTER_ADDR": "127.0.0.1",
        "MASTER_PORT": free_port(),
        "WORLD_SIZE": count,
        "GLOO_SOCKET_IFNAME": loopback(),
    }
    return [start(arguments, logs / f"rank{rank}.log", shared | {"RANK": rank}) for rank in range(count)]


def loopback():
    return next(name for _, name in socket.if_nameindex() if name.startswith("lo"))


def _command(arguments, log, environment, before):
    os.environ.update({key: str(value) for key, value in environment.items()})
    torch.set_num_threads(1)
    sys.stdout = sys.stderr = log.open("w", buffering=1)
    if before:
        before()
    sys.exit(main(arguments))


def trace_lines(files, on_line):
    """Call `on_line(file)` for each line that runs in these source files."""
    traced = {str(SOURCE / file): file for file in files}

    def trace(frame, event, _):
        file = traced.get(frame.f_code.co_filename)
        if file and event == "line":
            on_line(file, frame.f_code.co_name)
        return trace if file else None

    sys.settrace(trace)


def signal_at(files, line_count, number=signal.SIGKILL):
    """Send this process a signal when it reaches its n-th line in these files: any moment, repeatably."""
    lines = iter(range(1 << 60))
    trace_lines(files, lambda *_: next(lines) == line_count and os.kill(os.getpid(), number))
