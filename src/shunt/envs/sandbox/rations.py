"""Decides the system calls that seccomp holds up: what an answer may start, signal and create.

An rlimit cannot do this: RLIMIT_NPROC spares root, and counts all of another user's processes.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import stat
import struct
from pathlib import Path

from shunt.envs.sandbox.confine import GROUP_CALLS, MKDIR_CALLS, OPEN_CALLS, SIGNAL_CALLS, START_CALLS
from shunt.envs.sandbox.limits import PROCESS_STARTS, SCRATCH_ENTRIES, THREAD_STARTS

# From linux/seccomp.h and linux/sched.h.
_NOTICE, _RESPONSE = struct.Struct("QIIiIQ6Q"), struct.Struct("QqiI")
_RECEIVE_NOTICE, _SEND_RESPONSE, _FLAG_CONTINUE = 0xC0502100, 0xC0182101, 1
_CLONE_PARENT, _CLONE_THREAD, _CLONE_NAMESPACES = 0x8000, 0x10000, 0x7E020000

_PRETEND = 0  # as an errno: the call succeeds and does nothing


class Rations:
    def __init__(self, scratch: Path, call_names: dict[int, str]) -> None:
        self._scratch, self._call_names = scratch, call_names
        self._processes = self._threads = 0
        self.group: int | None = None  # of the latest answer

    def decide(self, listener: int) -> None:
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # the caller has died meanwhile
            notice = fcntl.ioctl(listener, _RECEIVE_NOTICE, bytes(_NOTICE.size))
            key, caller, _, number, _, _, *arguments = _NOTICE.unpack(notice)
            call, refusal = self._call_names[number], None
            if os.getpgid(caller) != os.getpgrp():
                refusal = self._refusal(call, arguments)
            elif call in GROUP_CALLS:  # our own code, in a process that is about to become an answer
                self.group, self._processes, self._threads = caller, 0, 0
            response = (0, _FLAG_CONTINUE) if refusal is None else (-refusal, 0)
            fcntl.ioctl(listener, _SEND_RESPONSE, _RESPONSE.pack(key, 0, *response))

    def _refusal(self, call: str, arguments: list[int]) -> int | None:
        """An errno, or None to let the call go ahead."""
        if call in GROUP_CALLS:
            return _PRETEND  # nothing leaves the group that the forker kills
        if call in START_CALLS:
            return self._refusal_to_start(arguments[0] if call == "clone" else 0)
        if call in SIGNAL_CALLS:
            return None if self._is_the_answers(ctypes.c_int(arguments[0]).value) else errno.EPERM
        if call in OPEN_CALLS:
            flags = arguments[OPEN_CALLS[call]]
            # Before Linux 6.2, Landlock lets whoever may read a file truncate it.
            if flags & os.O_TRUNC and flags & os.O_ACCMODE not in (os.O_WRONLY, os.O_RDWR):
                return errno.EACCES
        if call in MKDIR_CALLS and ~arguments[MKDIR_CALLS[call]] & stat.S_IRWXU:
            return errno.EACCES  # we could neither count nor remove what such a folder holds
        entries = sum(len(folders) + len(files) for _, folders, files in os.walk(self._scratch))
        return errno.ENOSPC if entries >= SCRATCH_ENTRIES else None

    def _refusal_to_start(self, flags: int) -> int | None:
        if flags & (_CLONE_NAMESPACES | _CLONE_PARENT):
            return errno.EPERM
        if flags & _CLONE_THREAD:
            self._threads += 1
            return errno.EAGAIN if self._threads > THREAD_STARTS else None
        self._processes += 1
        return errno.EAGAIN if self._processes > PROCESS_STARTS else None

    def _is_the_answers(self, target: int) -> bool:
        try:
            return target == 0 or (-target if target < 0 else os.getpgid(target)) == self.group
        except ProcessLookupError:
            return False
