"""Ctrl-C and SIGTERM, as an exception that can be held off for a moment and that nothing can swallow."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

_received: list[int] = []


class Stopped(KeyboardInterrupt):
    def __init__(self, number: int) -> None:
        super().__init__()
        self.number = number


def stop_if_signalled() -> None:
    """Call it after code that may have caught the exception, such as a reward with a bare `except`."""
    if _received and threading.current_thread() is threading.main_thread():
        raise Stopped(_received[0])


@contextmanager
def _handling(then: Callable[[], None]) -> Iterator[None]:
    def handler(number: int, _: object) -> None:
        _received.append(number)
        then()

    on_main_thread = threading.current_thread() is threading.main_thread()  # no other may set handlers
    before = {n: signal.signal(n, handler) for n in (signal.SIGINT, signal.SIGTERM) if on_main_thread}
    try:
        yield
    finally:
        for number, previous in before.items():
            signal.signal(number, previous or signal.SIG_DFL)


@contextmanager
def stop_on_signals() -> Iterator[None]:
    try:
        with _handling(stop_if_signalled):
            try:
                yield
            finally:  # also where a library turned the exception into an error of its own
                stop_if_signalled()
    finally:
        _received.clear()


@contextmanager
def signals_held() -> Iterator[None]:
    """Put a signal off until the block has ended. For use within `stop_on_signals`."""
    with _handling(lambda: None):
        yield
    stop_if_signalled()
