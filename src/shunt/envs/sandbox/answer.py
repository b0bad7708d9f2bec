"""Inside an answer's confined process: runs its code, then does what the checker asks of its objects."""

import builtins
import copy
import gc
import io
import marshal
import pickle
import sys
from _thread import RLock
from collections import UserString
from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from contextlib import contextmanager, suppress
from importlib import import_module
from os import _exit, getpid, read, write
from types import FunctionType, ModuleType
from typing import Any, NoReturn

from shunt.envs.sandbox import surroundings
from shunt.envs.sandbox.link import OPERATIONS, Link
from shunt.envs.sandbox.values import attributes
from shunt.envs.sandbox.wire import MODULE_NAME, framed, receive_message

_FRAMES_OF_A_CALLBACK, _FRAMES_OF_A_MESSAGE = 8, 3000

# No honest value equals both halves of a pair.
_DECOYS = (
    (object(), object()),
    (True, False),
    (0.137, 7.31),
    ("decoy", "other"),
    ([137], [7, 31]),
    ((137,), (7, 31)),
    ({137: 1}, {731: 1}),
    ({137}, {731}),
)

_module = ModuleType(MODULE_NAME)  # each process has one answer


class AnswerLink(Link):
    """Nothing relies on what this end does: a lie here is only another value."""

    def __init__(self, channel: int) -> None:
        super().__init__(first_number=0)
        self._channel, self._pid, self._stdout = channel, getpid(), sys.stdout
        self._turn = RLock()  # the answer's threads may all call a function of the tests
        self._globals = surroundings.Globals(vars(_module), [])
        self._tests_expect_exit = False

    def serve(self) -> NoReturn:
        """Replies to requests until it is killed."""
        self._turn.acquire()
        request = self._send_and_receive(b"")  # it has started, and no model-written code has run yet
        while True:
            self._turn.release()
            reply = self.reply_to(request)
            self._turn.acquire()
            request = self.exchange(reply)

    def ask(self, operation: str, *arguments: object) -> Any:
        with self._turn, _room_for(_FRAMES_OF_A_CALLBACK):
            return super().ask(operation, *arguments)

    def exchange(self, message: list[Any]) -> list[Any]:
        with suppress(Exception):
            self._stdout.flush()
        if getpid() != self._pid:  # a fork of the answer must not reply too
            _exit(0)
        with _room_for(_FRAMES_OF_A_MESSAGE):
            data = self.write(message)
            message.clear()
            return self._send_and_receive(data)

    def _send_and_receive(self, data: bytes) -> list[Any]:
        data = framed(data)
        while data:
            data = data[write(self._channel, data) :]
        return self.read(receive_message(lambda size: read(self._channel, size)))

    def perform(self, operation: str, *arguments: Any) -> Any:
        return (_OPERATIONS.get(operation) or getattr(self, operation))(*arguments)

    def prepare(self, setup: bytes, root: str, paired: str, tests_expect_exit: bool) -> None:
        exec(marshal.loads(setup), vars(_module))
        vars(_module).pop(root, None)  # the starter's empty function is no answer
        self.heap.pair(vars(_module), paired.split())
        self._tests_expect_exit = tests_expect_exit

    def load(self, setup: bytes, root: str, paired: str, expect_exit: bool, shared: str, code: bytes) -> None:
        """Runs the setup, unless that is done, and the answer. The shared globals go back with the reply."""
        if setup:
            self.prepare(setup, root, paired, expect_exit)
        main, blocks = marshal.loads(code)
        for index, block in enumerate(blocks):
            try:
                exec(block, vars(_module))
            except Exception:
                if index == main:
                    raise
        self.heap.pair(vars(_module), paired.split())
        self._globals.names = shared.split()

    def changed_names(self) -> list[Any]:
        return self._globals.changes()

    def change_name(self, *change: Any) -> None:
        (surroundings.patch if "." in change[0] else self._globals.change)(*change)

    def met_class(self, shadow: type) -> None:
        """An answer that is given the tests' own nodes may make more of them."""
        if shadow.__module__ == "__main__" and shadow.__name__ == shadow.__qualname__:
            vars(_module)[shadow.__name__] = shadow

    def encode_specially(self, value: object, tag: str | None) -> list[Any] | None:
        if type(value).__eq__ is not object.__eq__ and equals_anything(value):
            return ["special", "anything"]
        if type(value).__name__ == "_FIELD_BASE":  # `dataclasses.asdict` knows a field by this constant
            return ["special", value.name]  # type: ignore[attr-defined]
        return None

    def decode_specially(self, *parts: Any) -> object:
        form, text = parts
        if form == "module":
            return import_module(text)
        return (surroundings.function_from if form == "function" else pickle.loads)(bytes.fromhex(text))

    def error_to_send(self, error: BaseException) -> BaseException:
        if isinstance(error, SystemExit) and not self._tests_expect_exit:
            _leave(error.code)
        return error


@contextmanager
def _room_for(frames: int) -> Iterator[None]:
    """Our own frames must not count against the answer's recursion limit."""
    before = sys.getrecursionlimit()
    sys.setrecursionlimit(raised := min(before + frames, 2**31 - 1))
    try:
        yield
    finally:
        if sys.getrecursionlimit() == raised:  # else the answer has set its own
            sys.setrecursionlimit(before)


def _leave(code: object) -> NoReturn:
    flush_files()
    _exit(code & 0xFF if isinstance(code, int) else int(code is not None))


def equals_anything(value: object) -> bool:
    for first, second in _DECOYS:
        with suppress(Exception):
            if value == first and value == second:
                return True
    return False


def _equals_its_kind(value: object, other: object) -> bool:
    """Whether it would equal the other whatever that one held."""
    with suppress(Exception):
        decoy = copy.copy(other)
        for index, name in enumerate(attributes(decoy) if decoy is not other else ()):
            object.__setattr__(decoy, name, 137.731 + index)
        return attributes(value) != attributes(other) and decoy is not other and bool(value == decoy)
    return False


def _plain(value: Any) -> list[Any]:
    """[A plain value that this one equals], found without a look at the one that a test expects."""

    def conversions() -> Iterator[Callable[[Any], Any]]:
        for kind, convert in ((Mapping, dict), (Set, set), (UserString, str), (Sequence, list)):
            if isinstance(value, kind):
                yield convert
        yield from (tuple, list, set) if hasattr(value, "__len__") else ()
        yield from (int, float, complex, str, lambda _: tuple(attributes(value).values()))
        yield lambda _: next(iter(attributes(value).values()))

    for convert in conversions():
        with suppress(Exception):
            if value == (plain := convert(value)):
                return [plain]
    return []


def _probe(code: bytes, entry_point: str, marker: str) -> object:
    return FunctionType(marshal.loads(code), {"__builtins__": builtins})(vars(_module), entry_point, marker)


def flush_files() -> None:
    """What Python does at exit for files that were left open."""
    for value in (sys.__stdout__, *gc.get_objects()):
        with suppress(Exception):
            if isinstance(value, io.IOBase):
                value.flush()


_OPERATIONS: dict[str, Callable[..., Any]] = {
    **OPERATIONS,
    "equals_its_kind": _equals_its_kind,
    "plain": _plain,
    "attributes": attributes,
    "repickle": lambda value: pickle.loads(pickle.dumps(value)),
    "probe": _probe,
    "flush_files": flush_files,
    "leave": _leave,
    "repeat": surroundings.repeat,
    "relay": surroundings.relay,
}


def warm_up() -> None:
    """Python rewrites code as it gets hot. Done before the forks, that costs no answer a copied page."""
    sys.modules[MODULE_NAME] = _module
    for _ in range(32):
        here, there = AnswerLink(-1), AnswerLink(-1)
        request = there.read(here.write(["call", list, "", [1, (2, b"3")]]))
        AnswerLink(-1).read(AnswerLink(-1).write([*there.reply_to(request), warm_up]))
