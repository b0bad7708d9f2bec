"""What the checker and an answer can ask of each other's objects.

The two take turns. While one waits for a reply, it serves the requests of the other: that is how an answer calls
a function that a test has passed to it.
"""

import copy
from collections.abc import Callable
from functools import cache
from json import JSONEncoder, loads
from typing import Any

from shunt.envs.sandbox.heap import Heap
from shunt.envs.sandbox.standins import SPECIAL_METHODS

_to_json = JSONEncoder(check_circular=False, separators=(",", ":")).encode
RETURN, RAISE = "return", "raise"


def _call(function: Any, keywords: str, *values: Any) -> Any:
    """The last of the values belong to the keywords, a JSON list, if there are any."""
    names = loads(keywords) if keywords else []
    split = len(values) - len(names)
    return function(*values[:split], **dict(zip(names, values[split:], strict=True)))


def _special(target: object, name: str, *arguments: object) -> Any:
    if name not in SPECIAL_METHODS or not hasattr(type(target), name):
        raise TypeError(f"{type(target).__name__!r} object has no {name}")
    found = next(vars(base)[name] for base in type(target).__mro__ if name in vars(base))
    return (found.__get__(target, type(target)) if hasattr(type(found), "__get__") else found)(*arguments)


def _signature(function: Any) -> list[Any]:
    code = function.__code__
    counts = code.co_argcount, code.co_posonlyargcount, code.co_kwonlyargcount
    return [code.co_flags, *counts, *code.co_varnames]


def _empty_code(flags: int, positional: int, positional_only: int, keyword_only: int, *names: str) -> Any:
    """Enough for `inspect` to tell a function's parameters, and whether it is a generator or a coroutine."""
    return (lambda: None).__code__.replace(
        co_flags=flags,
        co_argcount=positional,
        co_posonlyargcount=positional_only,
        co_kwonlyargcount=keyword_only,
        co_varnames=names,
        co_nlocals=len(names),
    )


@cache
def _idle_loop() -> Any:
    import asyncio

    return asyncio.new_event_loop()


def _start(awaitable: Any) -> Any:
    """A function that lets the awaitable run for a moment, and returns [its result] once there is one."""
    import asyncio

    async def wait() -> Any:
        return await awaitable

    loop = asyncio._get_running_loop() or _idle_loop()
    task = loop.create_task(wait())

    def advance(cancel: bool) -> list[Any]:
        if cancel:
            task.cancel()
        if not asyncio._get_running_loop():
            loop.run_until_complete(asyncio.sleep(0))
        return [task.result()] if task.done() and not task.cancelled() else []

    return advance


OPERATIONS: dict[str, Callable[..., Any]] = {
    "call": _call,
    "special": _special,
    "getattr": getattr,
    "setattr": setattr,
    "delattr": delattr,
    "dir": dir,
    "signature": _signature,
    "copy": copy.copy,
    "deepcopy": copy.deepcopy,
    "start": _start,
}


class Link:
    """One end. As it stands it trusts the other, which only the answer's end may do."""

    def __init__(self, first_number: int) -> None:
        self.heap = Heap(self, first_number)

    def ask(self, operation: str, *arguments: object) -> Any:
        """Has the other side do it. What that raises is raised here."""
        if self.heap.busy:
            raise RuntimeError("a stand-in was used in the middle of a message")
        message = [operation, *arguments]
        while True:
            message = self.exchange(message)
            if message[0] == RETURN:
                return message[1]
            if message[0] == RAISE:
                raise self.allowed_error(message[1])
            message = self.reply_to(message)

    def reply_to(self, request: list[Any]) -> list[Any]:
        """Empties the request, so that the heap sees which of its arguments nothing holds any more."""
        try:
            return [RETURN, self.perform(*request)]
        except BaseException as error:
            return [RAISE, self.error_to_send(error)]
        finally:
            request.clear()

    def write(self, parts: list[Any]) -> bytes:
        return _to_json(self.heap.pack([self.changed_names() or None, *parts])).encode()

    def read(self, data: bytes) -> list[Any]:
        changes, *parts = self.heap.unpack(loads(data))
        for change in changes or ():
            self.change_name(*change)
        return parts

    def forward(self, method: str, stand_in: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        """A special method of a stand-in."""
        if method == "__call__":
            return self.ask("call", stand_in, _to_json([*kwargs]) if kwargs else "", *args, *kwargs.values())
        if method == "__await__":
            return self.awaited(stand_in).__await__()
        if method == "__eq__" and self.heap.busy:  # two keys with one hash, which the other side has kept apart
            return stand_in is args[0]
        return self.ask("special", stand_in, method, *args)

    async def awaited(self, stand_in: object) -> Any:
        """Each side has its own event loop, so this one asks now and then, and runs its other tasks meanwhile."""
        import asyncio

        advance, rounds = self.ask("start", stand_in), 0
        try:
            while not (result := self.ask("call", advance, "", False)):
                rounds += 1
                await asyncio.sleep(0 if rounds < 20 else 0.001)
        except asyncio.CancelledError:
            self.ask("call", advance, "", True)
            raise
        return result[0]

    def attribute(self, stand_in: object, name: str) -> Any:
        return (
            _empty_code(*self.ask("signature", stand_in)) if name == "__code__" else self.ask("getattr", stand_in, name)
        )

    def exchange(self, message: list[Any]) -> list[Any]:
        """Sends a message, and returns the next that comes."""
        raise NotImplementedError

    def perform(self, operation: str, *arguments: Any) -> Any:
        return OPERATIONS[operation](*arguments)

    def changed_names(self) -> list[Any]:
        """The globals and patches that have changed since the last message."""
        raise NotImplementedError

    def change_name(self, *change: Any) -> None:
        raise NotImplementedError

    def encode_specially(self, value: object, tag: str | None) -> list[Any] | None:
        """["special", ...] for a value that should not cross as the heap would send it; ["twin", ...] to number it."""
        raise NotImplementedError

    def decode_specially(self, *parts: Any) -> object:
        raise NotImplementedError

    def error_to_send(self, error: BaseException) -> BaseException:
        return error

    def allowed_error(self, error: Any) -> BaseException:
        return error

    def allowed_attributes(self, instance: object, names_and_values: list[Any]) -> list[Any]:
        return names_and_values

    def trusts_name(self, class_name: str) -> bool:
        """Whether instances of that class over there may be given the operands of this side."""
        return True

    def trusts(self, shadow: type) -> bool:
        return any(self.trusts_name(base.__qualname__) for base in shadow.__mro__ if type(base) is type(shadow))

    def met_class(self, shadow: type) -> None:
        pass
