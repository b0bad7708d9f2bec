"""How the sandbox's processes are started, and how they frame their messages."""

import os
import struct
import sys
from collections.abc import Callable

START, STOP = b"s", b"x"  # the checker's orders; START comes with the answer's socket and standard output
STATUS = struct.Struct("i")  # the forker's reply, once all of the answer's processes are gone

MODULE_NAME = "solution"  # not "__main__": a guarded demonstration in an answer must not run
PACKAGE = __file__.rsplit(os.sep, 3)[0]

# A bare module stands in for `shunt`, whose own imports would make every fork dearer.
_BOOT = """import sys
sys.modules["shunt"] = shunt = type(sys)("shunt")
shunt.__path__ = sys.argv[1:2]
sys.path += sys.argv[2:]
del sys.argv[1:]
from shunt.envs.sandbox.{module} import main
main({descriptor}, {cpu_seconds})"""


def package_folders() -> list[str]:
    return [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]


def python_command(module: str, descriptor: int, cpu_seconds: float) -> list[str]:
    """Runs a module's `main` with our packages, but without their start-up hooks or the user's folder."""
    boot = _BOOT.format(module=module, descriptor=descriptor, cpu_seconds=float(cpu_seconds))
    return [sys.executable, "-S", "-P", "-c", boot, PACKAGE, *package_folders()]


def framed(data: bytes) -> bytes:
    return len(data).to_bytes(4, "big") + data


def receive_message(receive: Callable[[int], bytes], limit: int = 1 << 32) -> bytes:
    """Raises EOFError if the other side has gone, or sends more than the limit or than one message."""
    data = bytearray()
    size = None
    while size is None or len(data) < size:
        chunk = receive(1 << 16)  # the sides take turns, so one read usually gets all, and no more
        data += chunk
        size = 4 + int.from_bytes(data[:4], "big") if len(data) >= 4 else None
        if not chunk or (size and not len(data) <= size <= limit):
            raise EOFError
    return bytes(data[4:])
