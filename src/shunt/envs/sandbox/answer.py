"""Inside an answer's confined process: runs its code, then does what the checker asks of its objects."""

import builtins
import gc
import io
import json
import marshal
import operator
import os
import pickle
import sys
from collections import deque
from contextlib import suppress
from types import CellType, FunctionType, ModuleType
from typing import Any, NoReturn

from shunt.envs.sandbox.values import encode
from shunt.envs.sandbox.wire import framed, receive_message

MODULE_NAME = "solution"  # not "__main__": a guarded demonstration must not run
MUTABLE = (list, dict, set, deque, bytearray)

# Each process has one answer, and requests name these functions by reference.
_module = ModuleType(MODULE_NAME)
_objects: dict[int, object] = {}
_numbers: dict[int, int] = {}
_to_json = json.JSONEncoder(check_circular=False).encode


def _keep(value: object) -> int:
    number = _numbers.setdefault(id(value), len(_numbers))
    _objects[number] = value
    return number


def kept(number: int) -> object:
    return _objects[number]


def function_of(code: bytes, defaults: tuple[Any, ...] | None, closure: list[Any]) -> FunctionType:
    """A function that a test passes as an argument."""
    return FunctionType(marshal.loads(code), vars(_module), None, defaults, tuple(map(CellType, closure)))


def load(setup: bytes, blocks: list[bytes], main: int, root: str, names: list[str]) -> dict[str, object]:
    """Runs the answer, and returns those of the names that it has."""
    namespace = vars(_module)
    exec(marshal.loads(setup), namespace)
    namespace.pop(root, None)  # the starter's empty function is no answer
    for index, block in enumerate(blocks):
        try:
            exec(marshal.loads(block), namespace)
        except Exception:
            if index == main:
                raise
    return {name: namespace[name] for name in names if name in namespace}


def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> object:
    return function(*args, **kwargs)


def call_and_show(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[object, list[object]]:
    """Also returns the state of each argument afterwards, for tests of work done in place."""
    result = function(*args, **kwargs)
    arguments = (*args, *kwargs.values())
    return result, [value if isinstance(value, MUTABLE) else fields(value)[1] for value in arguments]


def fields(value: object) -> tuple[str, dict[str, object]]:
    """Its class's name and its attributes, if the task or the answer defined that class."""
    if type(value).__module__ != MODULE_NAME:
        return "", {}
    slots = {name: getattr(value, name, None) for name in getattr(value, "__slots__", ())}
    return type(value).__name__, slots | getattr(value, "__dict__", {})


def probe(code: bytes, entry_point: str, marker: str) -> object:
    return FunctionType(marshal.loads(code), {"__builtins__": builtins})(vars(_module), entry_point, marker)


def flush_files() -> None:
    """What Python does at exit for files that were left open."""
    for value in (sys.__stdout__, *gc.get_objects()):
        with suppress(Exception):
            if isinstance(value, io.IOBase):
                value.flush()


def _send(channel: int, reply: bytes) -> None:
    data = framed(reply)
    while data:
        data = data[os.write(channel, data) :]


def _reply(request: bytes) -> bytes:
    """To a pickled (function, *arguments): the name of the error that the call raised, and a value."""
    try:
        reply = _to_json([None, encode(operator.call(*pickle.loads(request)), _keep)])
    except SystemExit as leaving:
        flush_files()
        os._exit(leaving.code & 0xFF if isinstance(leaving.code, int) else int(leaving.code is not None))
    except BaseException as error:
        builtin = next(base for base in type(error).__mro__ if base.__module__ == "builtins")
        reply = _to_json([builtin.__name__, encode([part for part in error.args if type(part) is str], _keep)])
    return reply.encode()


def warm_up() -> None:
    """Python rewrites code as it gets hot. Done before the forks, that costs no answer a copied page."""
    sys.modules[MODULE_NAME] = _module
    nothing = marshal.dumps(compile("", "<answer>", "exec"))
    for _ in range(32):
        _reply(pickle.dumps((load, nothing, [nothing], 0, "", [])))
        _reply(pickle.dumps((call, list, ([1],), {})))


def serve(channel: int) -> NoReturn:
    """Replies to requests until it is killed."""
    stdout, pid = sys.stdout, os.getpid()
    _send(channel, b"")  # it has started, and no model-written code has run yet
    while True:
        reply = _reply(receive_message(lambda size: os.read(channel, size)))
        with suppress(Exception):
            stdout.flush()
        if os.getpid() != pid:  # a fork of the answer must not reply too
            os._exit(0)
        _send(channel, reply)
