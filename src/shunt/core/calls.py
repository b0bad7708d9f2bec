"""Runs the user's code, each call within a time limit. What it raises is returned, not raised."""

import asyncio
import ctypes
import inspect
import math
import signal
import threading
import time
from collections.abc import Awaitable, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache
from typing import Any, NamedTuple

from shunt.core.signals import stop_if_signalled


class Outcome(NamedTuple):
    value: Any = None
    error: BaseException | None = None


class _OutOfTime(BaseException):
    """No `Exception`, so that a tool's own handler lets it pass."""


@dataclass
class _Limit:
    seconds: float
    is_lifted: bool = False


_LIMIT: ContextVar[_Limit | None] = ContextVar("limit", default=None)
_HOSTS_LOOP: ContextVar[asyncio.AbstractEventLoop | None] = ContextVar("loop", default=None)


def take_over_time_limit() -> float:
    """Lifts the limit of the call in progress, for code that must not be interrupted and applies it by itself."""
    if not (limit := _LIMIT.get()):
        return math.inf
    limit.is_lifted = True
    return limit.seconds


def event_loop() -> asyncio.AbstractEventLoop:
    """On which the user's async code runs."""
    return _HOSTS_LOOP.get() or _own_loop()


@contextmanager
def on_loop(loop: asyncio.AbstractEventLoop | None) -> Iterator[None]:
    """Another trainer's loop, in another thread, to which the user's async clients are bound."""
    token = _HOSTS_LOOP.set(loop)
    try:
        yield
    finally:
        _HOSTS_LOOP.reset(token)


@cache
def _own_loop() -> asyncio.AbstractEventLoop:
    """Never replaced, since async clients bind to the first loop that they meet. A thread parts it from Jupyter's."""
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="shunt-async", daemon=True).start()
    return loop


def call_all(functions: Sequence[Callable[[], Any]], seconds: float) -> list[Outcome]:
    """As in TRL, plain functions run in turn in this thread, and then the async ones side by side."""
    too_slow = Outcome(error=TimeoutError(f"it took more than {seconds:.3g} seconds"))
    outcomes = []
    for function in functions:
        try:
            with _time_limit(seconds) as ringing:
                value = function()
            outcomes.append(too_slow if ringing.is_set() else Outcome(value))  # A bare `except` hides the interrupt.
        except _OutOfTime:
            outcomes.append(too_slow)
        except (Exception, SystemExit) as error:
            outcomes.append(Outcome(error=error))
        stop_if_signalled()
    pending = {
        index: asyncio.run_coroutine_threadsafe(_outcome_of(outcome.value), event_loop())
        for index, outcome in enumerate(outcomes)
        if inspect.isawaitable(outcome.value)
    }
    deadline = time.monotonic() + seconds
    try:
        for index, future in pending.items():
            outcomes[index] = too_slow
            with suppress(TimeoutError):
                outcomes[index] = future.result(max(0.0, deadline - time.monotonic()))
    finally:
        for future in pending.values():
            future.cancel()
    return outcomes


async def _outcome_of(awaitable: Awaitable[Any]) -> Outcome:
    try:
        return Outcome(await awaitable)
    except (Exception, SystemExit, asyncio.CancelledError) as error:  # SystemExit would end the loop.
        return Outcome(error=error)


@contextmanager
def _time_limit(seconds: float) -> Iterator[threading.Event]:
    """A thread keeps the time, since SIGALRM and its timer are the user's: math-verify, for one, sets them."""
    caller, over, ringing = threading.current_thread(), threading.Event(), threading.Event()
    takes_signals, lock = caller is threading.main_thread(), threading.Lock()
    limit = _Limit(seconds)

    def interrupt(*_: object) -> None:
        if ringing.is_set() and not over.is_set():
            raise _OutOfTime

    def watch() -> None:
        pause = seconds
        while not over.wait(min(pause, threading.TIMEOUT_MAX)) and not limit.is_lifted:
            ringing.set()
            if takes_signals:
                signal.pthread_kill(caller.ident or 0, signal.SIGURG)
            else:  # Unlike a signal, this waits for a call into C, such as `sleep`, to return.
                with lock:
                    if not over.is_set():
                        ctypes.pythonapi.PyThreadState_SetAsyncExc(
                            ctypes.c_ulong(caller.ident or 0), ctypes.py_object(_OutOfTime)
                        )
            pause = 0.1  # and again, for code that catches everything

    handler = signal.signal(signal.SIGURG, interrupt) if takes_signals else None
    if takes_signals:  # A regular expression that backtracks lets no other thread run, unless a signal is handled.
        ticker = signal.signal(signal.SIGVTALRM, lambda *_: None), signal.setitimer(signal.ITIMER_VIRTUAL, 1, 1)
    token = _LIMIT.set(limit)
    threading.Thread(target=watch, name="shunt-time-limit", daemon=True).start()
    try:
        yield ringing
    finally:
        with lock:
            over.set()
        _LIMIT.reset(token)
        if takes_signals:
            signal.setitimer(signal.ITIMER_VIRTUAL, *ticker[1])
            signal.signal(signal.SIGVTALRM, ticker[0] or signal.SIG_DFL)
            signal.signal(signal.SIGURG, handler or signal.SIG_DFL)
