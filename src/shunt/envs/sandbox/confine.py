"""The kernel's walls around an answer: Landlock for files, seccomp for system calls, and rlimits.

None of them needs a privilege or a namespace, so they hold for root, for other users and in containers.
"""

import contextlib
import ctypes
import errno
import fcntl
import os
import re
import resource
import socket
import sys
import sysconfig
import tempfile
import termios
from collections.abc import Callable
from pathlib import Path
from typing import Any

from shunt.envs.sandbox.limits import FILE_BYTES, MEMORY_BYTES, OPEN_FILES, fixed_limit
from shunt.envs.sandbox.wire import PACKAGE, package_folders

LANDLOCK = "Landlock (which guards your files)"
SECCOMP = "seccomp (which guards the network and other processes)"
MEMORY_LIMIT = "a memory limit"

# Calls that touch only the caller, its descendants, or files that Landlock rules on. All others fail.
_HARMLESS_CALLS = """
    read write readv writev pread64 pwrite64 lseek close close_range dup dup2 dup3 pipe pipe2 sendfile
    stat fstat lstat newfstatat statx statfs fstatfs access faccessat faccessat2 readlink readlinkat
    getdents getdents64 getcwd chdir fchdir ftruncate fsync fdatasync fadvise64
    unlink unlinkat rmdir rename renameat renameat2
    mmap munmap mremap mprotect madvise brk membarrier
    rt_sigaction rt_sigprocmask rt_sigreturn rt_sigsuspend rt_sigpending rt_sigtimedwait sigaltstack
    alarm pause setitimer getitimer restart_syscall
    poll ppoll select pselect6 epoll_create1 epoll_ctl epoll_wait epoll_pwait eventfd2
    sendto recvfrom sendmsg recvmsg shutdown getsockname getpeername getsockopt
    futex set_robust_list set_tid_address rseq arch_prctl sched_yield sched_getaffinity getcpu
    nanosleep clock_nanosleep clock_gettime clock_getres gettimeofday time times getrusage getrlimit setrlimit
    getpid getppid gettid getpgrp getpgid getsid getuid geteuid getgid getegid getgroups getresuid getresgid
    uname sysinfo getrandom execve wait4 waitid exit exit_group
""".split()  # noqa: SIM905
START_CALLS = ("clone", "fork", "vfork")
SIGNAL_CALLS = ("kill", "tgkill")
GROUP_CALLS = ("setsid", "setpgid")
MKDIR_CALLS = {"mkdir": 1, "mkdirat": 2}  # the position of the mode
OPEN_CALLS = {"open": 1, "openat": 2}  # the position of the flags

_PR_SET_CHILD_SUBREAPER, _PR_SET_NO_NEW_PRIVS = 36, 38
_SET_MODE_FILTER, _FLAG_NEW_LISTENER = 1, 8
_CAPABILITY_VERSION_3 = 0x20080522
_O_TMPFILE_BIT = 0o20000000

_libc = ctypes.CDLL(None, use_errno=True)


class _FilterProgram(ctypes.Structure):
    _fields_ = (("length", ctypes.c_ushort), ("instructions", ctypes.c_char_p))


def _checked(result: int) -> int:
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def _prctl(option: int, value: int) -> None:
    if sys.platform == "linux":
        _checked(_libc.prctl(option, *map(ctypes.c_ulong, (value, 0, 0, 0))))


def adopt_orphans() -> None:
    """Makes this process the parent of all its orphaned descendants, so that it can reap them."""
    _prctl(_PR_SET_CHILD_SUBREAPER, 1)


def _lower_limit(kind: int, value: int) -> None:
    resource.setrlimit(kind, fixed_limit(kind, value))


def _loaded_libraries() -> list[str]:
    """Those that this Python needs, wherever its build keeps them."""
    with contextlib.suppress(OSError):
        return re.findall(r"/.*\.so[.\d]*$", Path("/proc/self/maps").read_text(), re.MULTILINE)
    return []


def _readable_paths() -> list[Path]:
    """Python, its packages and the system's programs. Not whole prefixes: users keep projects there."""
    executable = Path(sys.executable)
    python = [sysconfig.get_path("stdlib"), f"{sys.base_prefix}/lib", str(executable), PACKAGE]
    python += [f"{executable.parent.parent}/pyvenv.cfg", *package_folders()]
    python += _loaded_libraries()
    system = "/bin /lib /lib64 /usr/bin /usr/lib /usr/lib64 /usr/local/lib /usr/share/zoneinfo /nix/store"
    files = "/etc/ld.so.cache /etc/localtime /dev/zero /dev/random /dev/urandom"
    return [Path(path) for path in (*python, *system.split(), *files.split()) if os.access(path, os.F_OK)]


def _file_rules(scratch: Path) -> Any:
    from landlock import FSAccess, Ruleset

    ctypes.set_errno(0)  # the library takes any errno for its own
    rules = Ruleset()
    for path in _readable_paths():
        read = FSAccess.READ_FILE | FSAccess.EXECUTE
        rules.allow(path, rules=read | FSAccess.READ_DIR if path.is_dir() else read)
    rules.allow(os.devnull, rules=FSAccess.READ_FILE | FSAccess.WRITE_FILE)
    rules.allow(scratch)
    return rules


class _CallFilter:
    """A seccomp filter, which binds the process that loads it and all its descendants.

    With `supervised`, calls that start, signal or create something wait for the supervisor's decision.
    Without, files may be created and the rest fails.
    """

    def __init__(self, supervised: bool) -> None:
        import pyseccomp as seccomp

        def number(name: str) -> Any:
            return seccomp.resolve_syscall(seccomp.Arch.NATIVE, name)

        def add(action: int, name: str, *conditions: Any) -> None:
            if number(name) >= 0:  # this architecture and this libseccomp have it
                rules.add_rule(action, name, *conditions)

        def bits(position: int, mask: int, value: int) -> Any:
            return seccomp.Arg(position, seccomp.MASKED_EQ, mask, value)

        # ENOSYS makes libc fall back from newer calls, such as clone3, whose arguments a filter cannot read.
        rules = seccomp.SyscallFilter(seccomp.ERRNO(errno.ENOSYS))
        for name in _HARMLESS_CALLS:
            add(seccomp.ALLOW, name)
        add(seccomp.ALLOW, "prlimit64", seccomp.Arg(0, seccomp.EQ, 0))
        add(seccomp.ALLOW, "socketpair", bits(1, 0xF, socket.SOCK_STREAM))  # a datagram could go elsewhere
        # Other commands of these two can signal any process.
        for command in (fcntl.F_DUPFD, fcntl.F_DUPFD_CLOEXEC, *range(fcntl.F_GETFD, fcntl.F_SETFL + 1)):
            add(seccomp.ALLOW, "fcntl", seccomp.Arg(1, seccomp.EQ, command))
        for command in (termios.FIOCLEX, termios.FIONCLEX, termios.FIONBIO, termios.FIONREAD, termios.TCGETS):
            add(seccomp.ALLOW, "ioctl", seccomp.Arg(1, seccomp.EQ, command))
        add(seccomp.ERRNO(0), "umask")  # seems to work, but what an answer creates stays ours to remove

        on_create = seccomp.NOTIFY if supervised else seccomp.ALLOW
        for name in MKDIR_CALLS:
            add(on_create, name)
        for name, position in OPEN_CALLS.items():
            add(seccomp.ALLOW, name, bits(position, os.O_CREAT | os.O_TRUNC | _O_TMPFILE_BIT, 0))
            for flag in (os.O_CREAT, os.O_TRUNC):
                add(on_create, name, bits(position, flag, flag))
        for name in (*START_CALLS, *SIGNAL_CALLS, *GROUP_CALLS) if supervised else ():
            add(seccomp.NOTIFY, name)

        with tempfile.TemporaryFile() as file:
            rules.export_bpf(file)
            file.seek(0)
            instructions = file.read()
        self._program = _FilterProgram(len(instructions) // 8, instructions)
        self._flags = _FLAG_NEW_LISTENER if supervised else 0
        self._seccomp_call = number("seccomp")
        held_up = (*START_CALLS, *SIGNAL_CALLS, *GROUP_CALLS, *MKDIR_CALLS, *OPEN_CALLS)
        self.call_names = {number(name): name for name in held_up}

    def load(self) -> int:
        """Returns the descriptor on which a supervisor is asked."""
        _prctl(_PR_SET_NO_NEW_PRIVS, 1)
        arguments = map(ctypes.c_long, (self._seccomp_call, _SET_MODE_FILTER, self._flags))
        return _checked(_libc.syscall(*arguments, ctypes.byref(self._program)))


def _works(attempt: Callable[[], object]) -> bool:
    """Tries something that cannot be undone, in a process of its own."""
    if (pid := os.fork()) == 0:
        try:
            attempt()
            os._exit(0)
        finally:
            os._exit(1)
    return os.waitpid(pid, 0)[1] == 0


class Confinement:
    """The layers that work on this system, prepared once. `missing` names the others."""

    def __init__(self, scratch: Path) -> None:
        if sys.platform == "linux":  # root could raise its limits again
            header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
            _checked(_libc.capset(header, (ctypes.c_uint32 * 6)()))
        for kind, value in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_FSIZE, FILE_BYTES)):
            _lower_limit(kind, value)
        self.missing = [LANDLOCK, SECCOMP]
        self.call_names: dict[int, str] = {}
        with contextlib.suppress(Exception):  # no library, or no support in the kernel
            self._files = _file_rules(scratch)
            if _works(self._files.apply):
                self.missing.remove(LANDLOCK)
        with contextlib.suppress(Exception):
            self._answer_calls, self._checker_calls = _CallFilter(True), _CallFilter(False)
            if _works(self._answer_calls.load):
                self.missing.remove(SECCOMP)
                self.call_names = self._answer_calls.call_names
        if not _works(lambda: _lower_limit(resource.RLIMIT_AS, MEMORY_BYTES)):
            self.missing.append(MEMORY_LIMIT)

    def confine_forker(self) -> int | None:
        """Answers inherit all of it. Returns the descriptor for the supervisor, where there is seccomp."""
        self._confine()
        return None if SECCOMP in self.missing else self._answer_calls.load()

    def confine_checker(self) -> None:
        """A task's tests are code from a file that the user may have downloaded."""
        self._confine()
        if SECCOMP not in self.missing:
            self._checker_calls.load()

    def _confine(self) -> None:
        _lower_limit(resource.RLIMIT_NOFILE, OPEN_FILES)
        if MEMORY_LIMIT not in self.missing:
            _lower_limit(resource.RLIMIT_AS, MEMORY_BYTES)
        if LANDLOCK not in self.missing:
            ctypes.set_errno(0)
            self._files.apply()
