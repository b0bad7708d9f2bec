"""The data files and installed packages that the user's code depends on, so that a resume notices a change.

Scoring old completions again would not do: a reward may be random, or keep state, and a few cases miss most changes.
"""

import os
import sys
import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from types import FrameType
from typing import Any

from shunt.core.disk import checksum
from shunt.core.user.digests import SHUNT, is_the_users

FILE, PACKAGE = "file ", "package "  # how their fingerprints' names begin
OUTPUT = ""  # the fingerprint of a file that the code writes, such as a cache or a log
_OF_THE_TRAINER = {"shunt", "torch", "transformers", "datasets", "numpy"}  # They differ from machine to machine.
_OF_THE_SYSTEM = ("/dev/", "/etc/", "/proc/", "/run/", "/sys/", "/usr/lib/", "/usr/share/")

# For the whole process, since a module that reads a table as it loads does so only once.
_read_by: dict[str, dict[str, str]] = defaultdict(dict)  # a file of code: the digest of each file that it has read
_written: set[str] = set()
_read_in_this_job: set[tuple[str, str]] = set()
_job_starts: list[float] = []


@contextmanager
def noting_files() -> Iterator[None]:
    _add_hook()
    if not _job_starts:
        _read_in_this_job.clear()
    _job_starts.append(time.time())
    try:
        yield
    finally:
        _job_starts.pop()


@cache
def _add_hook() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if _job_starts and event in ("open", "os.rename"):
        with suppress(Exception):  # It would be raised in whatever code opens the file.
            path = os.path.abspath(os.fsdecode(arguments[event == "os.rename"]))  # noqa: PTH100
            if not (code := _users_code_behind(sys._getframe(1))):
                return
            if event == "os.rename" or arguments[2] & (os.O_WRONLY | os.O_RDWR):
                _written.add(path)
            elif (code, path) not in _read_in_this_job and _is_data(path, code):
                _read_in_this_job.add((code, path))
                is_new = Path(path).stat().st_mtime > _job_starts[0]  # as when the code has another program write it
                _read_by[code][path] = OUTPUT if is_new else checksum([Path(path)])


def _users_code_behind(frame: FrameType | None) -> str | None:
    """The file of the user's that has called, perhaps through a library. None for Shunt itself, and for an import."""
    while frame and not (file := frame.f_code.co_filename).startswith((SHUNT, "<frozen importlib")):
        if not file.startswith("<frozen") and is_the_users(file):
            return file
        frame = frame.f_back
    return None


def _is_data(path: str, code: str) -> bool:
    """Hidden files hold keys and caches, such as `.env`."""
    is_hidden = any(part[0] == "." for part in {*Path(path).parts} - {*Path(code).parts})
    is_other = is_hidden or path.endswith(".py") or path.startswith(_OF_THE_SYSTEM)
    return not is_other and is_the_users(path) and Path(path).is_file()


def files_read(code_files: Iterable[str], earlier: dict[str, str]) -> dict[str, str]:
    """Fingerprints of what that code has read so far. `earlier` has those of the run before its resume."""
    found = {FILE + path: digest for file in code_files for path, digest in _read_by[file].copy().items()} | earlier
    return {name: OUTPUT if name.removeprefix(FILE) in _written else found[name] for name in sorted(found)}


def files_now(stored: Mapping[str, str]) -> dict[str, str]:
    """The stored fingerprints of files, taken again. One that is gone may have moved with its code."""
    found = {}
    for name in (name for name in stored if name.startswith(FILE)):
        with suppress(OSError):
            found[name] = stored[name] and checksum([Path(name.removeprefix(FILE))])
    return found


def package_versions(modules: Collection[str]) -> dict[str, str]:
    names = {module.partition(".")[0] for module in modules} - sys.stdlib_module_names - _OF_THE_TRAINER
    installed = metadata.packages_distributions() if names else {}
    return {PACKAGE + one: metadata.version(one) for name in sorted(names) for one in installed.get(name, ()) if one}
