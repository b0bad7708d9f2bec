"""What tests and an answer would share in one process, besides arguments: globals, patches, seeds, warnings, logs."""

import builtins
import decimal
import marshal
import os
from collections.abc import Callable, Iterable
from contextlib import suppress
from importlib import import_module
from types import CodeType, FunctionType, ModuleType
from typing import Any

_ABSENT = object()
_ENVIRONMENT = "os.environ"
DECIMAL_CONTEXT = "decimal.context"
_originals: dict[str, Any] = {}  # in the answer's process, of what the tests have patched


class Globals:
    """Keeps some names of a namespace in step with the other side's. A change is [name, value], or [name] if gone."""

    def __init__(self, namespace: dict[str, Any], names: list[str]) -> None:
        self.names, self._namespace = names, namespace
        self._seen: dict[str, object] = {}

    def changes(self) -> list[Any]:
        found = []
        for name in self.names:
            value = self._namespace.get(name, _ABSENT)
            if value is not self._seen.get(name, _ABSENT):
                self._seen[name] = value
                found.append([name] if value is _ABSENT else [name, value])
        return found

    def change(self, name: str, value: object = _ABSENT) -> None:
        self._seen[name] = self._namespace[name] = value
        if value is _ABSENT:
            del self._namespace[name]


def place_of(path: str) -> tuple[Any, str]:
    """The owner and the name of something like "os.path.exists"."""
    root, *middle, name = path.split(".")
    owner = import_module(root)
    for part in middle:
        owner = getattr(owner, part) if hasattr(owner, part) else import_module(f"{owner.__name__}.{part}")
    return owner, name


class Patches:
    """In the checker: notices what the tests put in these places, for the answer to get the same."""

    def __init__(self, paths: Iterable[str]) -> None:
        self._places, self._originals = {}, {}
        for path in paths:
            with suppress(ImportError, AttributeError):
                owner, name = place_of(path)
                self._originals[path] = vars(owner).get(name, _ABSENT)
                self._places[path] = owner, name
        self._seen = dict(self._originals)
        self._environment = self._seen_environment = dict(os.environ) if _ENVIRONMENT in self._places else None
        self._decimals = self._seen_decimals = _decimal_settings() if DECIMAL_CONTEXT in self._places else {}

    def changes(self) -> list[Any]:
        found: list[Any] = []
        for path, (owner, name) in self._places.items():
            value = vars(owner).get(name, _ABSENT)
            if value is not self._seen[path] and path != _ENVIRONMENT:
                self._seen[path] = value
                found.append([path] if value is self._originals[path] or value is _ABSENT else [path, value])
        if self._environment is not None and os.environ != self._seen_environment:
            self._seen_environment = dict(os.environ)
            found.append([_ENVIRONMENT, dict(os.environ)])
        if self._decimals and (now := _decimal_settings()) != self._seen_decimals:
            self._seen_decimals = now
            found.append([DECIMAL_CONTEXT, {name: now[name] for name in now if now[name] != self._decimals[name]}])
        return found

    def undo(self) -> None:
        """The checker goes on to other tasks."""
        for path, (owner, name) in self._places.items():
            _put(owner, name, self._originals[path])
        if self._environment is not None:
            patch(_ENVIRONMENT, self._environment)


def _decimal_settings() -> dict[str, Any]:
    context = decimal.getcontext()
    names = ("prec", "rounding", "Emin", "Emax", "capitals", "clamp")
    return {name: getattr(context, name) for name in names} | {"traps": dict(context.traps)}


def _put(owner: object, name: str, value: object) -> None:
    with suppress(AttributeError, TypeError):
        delattr(owner, name) if value is _ABSENT else setattr(owner, name, value)


def patch(path: str, *value: Any) -> None:
    """In the answer's process. Without a value, it puts the original back."""
    if path == _ENVIRONMENT:
        os.environ.clear()
        os.environ.update(*value)
        return
    if path == DECIMAL_CONTEXT:  # the answer's own settings stay, where the tests have made none
        for name, setting in (_originals.setdefault(path, _decimal_settings()) | value[0]).items():
            setattr(decimal.getcontext(), name, setting)
        return
    owner, name = place_of(path)
    original = _originals.setdefault(path, vars(owner).get(name, _ABSENT))
    _put(owner, name, value[0] if value else original)


def portable_function(function: FunctionType) -> bytes | None:
    """A function such as `lambda x: math.sin(x) ** 2` shares nothing with the tests, so it can run beside the answer.

    An answer may call it a million times, which no exchange of messages could do in time.
    """
    if function.__closure__ or vars(function) or function.__kwdefaults__ or function.__module__ != "__main__":
        return None
    codes, names = [function.__code__], set()
    for code in codes:
        codes += [constant for constant in code.co_consts if isinstance(constant, CodeType)]
        steps = list(import_module("dis").get_instructions(code))
        if any(step.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "IMPORT_NAME") for step in steps):
            return None
        names |= {step.argval for step in steps if step.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    used = {name: function.__globals__[name] for name in names if name in function.__globals__}
    modules = {name: value.__name__ for name, value in used.items() if type(value) is ModuleType}
    if (
        modules.keys() != used.keys()
        or not {*modules.values()} <= {"math", "cmath", "operator", "numpy"}
        or not names <= {*used, *vars(builtins)} - {"globals", "eval", "exec"}
        or any(type(default) not in (int, float, str, bool, type(None)) for default in function.__defaults__ or ())
        or function.__annotations__
    ):
        return None
    return marshal.dumps((function.__code__, modules, function.__name__, function.__defaults__, function.__doc__))


def function_from(data: bytes) -> FunctionType:
    """In the answer's process: the twin of a portable function."""
    code, modules, name, defaults, doc = marshal.loads(data)
    namespace = {"__name__": "__main__"} | {alias: import_module(module) for alias, module in modules.items()}
    function = FunctionType(code, namespace, name, defaults)
    function.__doc__ = doc
    return function


def repeat(path: str, args: list[Any], kwargs: dict[str, Any]) -> None:
    """In the answer's process: a call that the tests made, such as `random.seed(1)`."""
    getattr(*place_of(path))(*args, **kwargs)


def relay(warn: Callable[..., None] | None, log: Callable[..., None] | None) -> None:
    """In the answer's process: from now on, its warnings and its log records go to these functions of the checker."""
    if warn:
        warnings = import_module("warnings")
        warnings.simplefilter("always")
        vars(warnings)["showwarning"] = lambda warning, *_, **__: warn(warning)
    if log:
        logging = import_module("logging")
        handler = logging.Handler()
        handler.emit = lambda record: log(record.name, record.levelno, record.getMessage())
        logging.root.addHandler(handler)
        logging.root.setLevel(1)
