"""Ctrl-C and SIGTERM, as an exception that can be held off for a moment."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def _stop(number: int, _: Any = None) -> None:
    raise Stopped(number)


@contextmanager
def _handling(handler: Callable[[int, Any], None]) -> Iterator[None]:
    on_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
    before = {n: signal.signal(n, handler) for n in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


@contextmanager
def stop_on_signals() -> Iterator[None]:
    with _handling(_stop):
        yield


@contextmanager
def signals_held() -> Iterator[None]:
    received: list[int] = []
    with _handling(lambda number, _: received.append(number)):
        yield
    if received:
        _stop(received[0])
