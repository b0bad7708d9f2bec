"""The checker's link to one answer's process. Nothing that comes over it is trusted."""

import builtins
import io
import json
import marshal
import math
import operator
import os
import pickle
import select
import socket
import time
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from types import FunctionType
from typing import Any

from shunt.envs.sandbox import answer
from shunt.envs.sandbox.limits import KEPT_OUTPUT_BYTES, VALUE_BYTES
from shunt.envs.sandbox.values import ANYTHING, OBJECT, decode
from shunt.envs.sandbox.wire import START, STATUS, STOP, framed, receive_message


class AnswerGone(BaseException):
    """The answer's process ended, or sent nonsense. A test's `except Exception` must not swallow it."""


class Anything:
    """Stands for a value that equals anything. A session that has met one cannot count as solved."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


class Session:
    """Has its process forked at once, so that the fork can overlap with other work."""

    def __init__(self, forker: socket.socket) -> None:
        self.shows_changes = False  # whether tests see what the answer does to their arguments
        self.gone = False
        self.met_anything = False
        self.results: set[bool] = set()  # for each plain result of a call: was it wholly `Anything`?
        self._forker = forker
        self._hung_up = False
        self._deadline = math.inf
        self._remotes: dict[int, Remote] = {}
        self._head, self._tail = bytearray(), bytearray()
        self._channel, theirs = socket.socketpair()
        self._stdout, their_stdout = os.pipe()
        socket.send_fds(forker, [START], [theirs.fileno(), their_stdout])
        theirs.close()
        os.close(their_stdout)
        self._outputs = [self._stdout]  # until its end

    def begin(self, seconds: float) -> None:
        """Starts the wall clock. A process that did not come up is our failure, and raises here."""
        self._deadline = time.monotonic() + seconds
        self._channel.settimeout(seconds)
        receive_message(self._receive)

    def ask(self, function: Callable[..., object], *arguments: object) -> Any:
        """Calls the function in the answer's process. What it raises is raised here, as a built-in error."""
        if self.gone:
            raise AnswerGone
        request = io.BytesIO()
        _Pickler(request).dump((function, *arguments))
        self.gone = True  # until a whole reply is in: a time limit may interrupt this
        try:
            self._channel.sendall(framed(request.getvalue()))
            error_name, data = json.loads(receive_message(self._receive, VALUE_BYTES))
            value = decode(data, {ANYTHING: self._anything, OBJECT: self._remote})
        except Exception as error:
            self._hung_up |= isinstance(error, ConnectionError)
            raise AnswerGone from None
        self.gone = False
        if error_name is not None:
            raise _builtin_error(error_name, value)
        return value

    def close(self) -> tuple[int | None, str]:
        """Ends the answer's processes. Returns the exit status, if they ended first, and the output."""
        # One that has hung up is exiting, and its own status is wanted.
        if not (self._hung_up and self._wait_for(self._forker)):
            self._forker.sendall(STOP)
        report = self._forker.recv(STATUS.size)
        if not report:
            raise EOFError
        while select.select(self._outputs, [], [], 0)[0]:
            self._read_output()
        self._channel.close()
        os.close(self._stdout)
        status = STATUS.unpack(report)[0] if self._hung_up else None
        return status, (self._head + self._tail).decode(errors="replace")

    def _receive(self, size: int) -> bytes:
        if not self._wait_for(self._channel):
            raise TimeoutError
        data = os.read(self._channel.fileno(), size)
        self._hung_up = not data
        return data

    def _wait_for(self, sender: socket.socket) -> bool:
        """False at the deadline. Reads the answer's output meanwhile, or a full pipe would block it."""
        while (left := self._deadline - time.monotonic()) > 0:
            ready = select.select([sender.fileno(), *self._outputs], [], [], left)[0]
            if sender.fileno() in ready:
                return True
            if ready:
                self._read_output()
        return False

    def _read_output(self) -> None:
        chunk = os.read(self._stdout, 1 << 16)
        if not chunk:
            self._outputs.clear()
        elif len(self._head) < KEPT_OUTPUT_BYTES:
            self._head += chunk
        else:
            self._tail += chunk
            del self._tail[:-KEPT_OUTPUT_BYTES]

    def _anything(self) -> Anything:
        self.met_anything = True
        return Anything()

    def _remote(self, number: int) -> "Remote":
        if number not in self._remotes:  # one stand-in for each object, so that `is` works
            self._remotes[number] = Remote(self, number)
        return self._remotes[number]


def _builtin_error(name: object, arguments: object) -> Exception:
    kind = getattr(builtins, str(name), None)
    if isinstance(kind, type) and issubclass(kind, Exception) and isinstance(arguments, list):
        for base in kind.__mro__:  # some, like UnicodeDecodeError, need arguments that we lack
            with suppress(TypeError):
                return base(*arguments)
    return RuntimeError("the answer raised something that is not an Exception")


def _forwarded(function: Callable[..., object]) -> Callable[..., Any]:
    return lambda self, *arguments: self._session.ask(function, self, *arguments)


class Remote:
    """An object that stays in the answer's process: a function, a class, a tree's node, a generator.

    Tests can use it, but no comparison is forwarded, as that would hand over the expected value.
    """

    __slots__ = ("_number", "_session")
    _number: int
    _session: Session

    def __init__(self, session: Session, number: int) -> None:
        object.__setattr__(self, "_session", session)
        object.__setattr__(self, "_number", number)

    def __call__(self, *args: object, **kwargs: object) -> object:
        session = self._session
        if session.shows_changes:
            result, states = session.ask(answer.call_and_show, self, args, kwargs)
            for argument, state in zip((*args, *kwargs.values()), states, strict=True):
                _update(argument, state)
        else:
            result = session.ask(answer.call, self, args, kwargs)
        if not isinstance(result, Remote):
            session.results.add(isinstance(result, Anything))
        return result

    def __eq__(self, other: object) -> bool:
        """Equal to an instance of a class of the same name with equal attributes, as dataclasses are."""
        if self is other:
            return True
        if isinstance(other, Remote):
            name, attributes = self._session.ask(answer.fields, other)
        else:
            name, attributes = answer.fields(other)
        return bool(attributes) and (name, attributes) == self._session.ask(answer.fields, self)

    def __hash__(self) -> int:
        return hash(self._number)

    def __iter__(self) -> Iterator[object]:
        iterator = self._session.ask(iter, self)
        with suppress(StopIteration):
            while True:
                yield next(iterator)

    __getattr__ = _forwarded(getattr)
    __setattr__ = _forwarded(setattr)
    __getitem__ = _forwarded(operator.getitem)
    __setitem__ = _forwarded(operator.setitem)
    __next__ = _forwarded(next)
    __len__ = _forwarded(len)
    __bool__ = _forwarded(bool)
    __int__ = _forwarded(int)
    __float__ = _forwarded(float)
    __str__ = _forwarded(str)
    __repr__ = _forwarded(repr)


def _update(argument: object, state: Any) -> None:
    """Repeats on a test's own argument what the answer did to its copy."""
    if isinstance(argument, list | deque | bytearray):
        argument.clear()
        argument.extend(state)
    elif isinstance(argument, dict | set):
        argument.clear()
        argument.update(state)
    elif type(argument).__module__ == answer.MODULE_NAME:
        for name in answer.fields(argument)[1].keys() & state.keys():
            object.__setattr__(argument, name, state[name])


class _Pickler(pickle.Pickler):
    """For requests only. The answer may trust the checker; the checker unpickles nothing from the answer."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Remote:
            return answer.kept, (value._number,)
        if type(value) is FunctionType and value.__module__ == answer.MODULE_NAME:
            closure = [cell.cell_contents for cell in value.__closure__ or ()]
            return answer.function_of, (marshal.dumps(value.__code__), value.__defaults__, closure)
        return NotImplemented
