"""Stand-ins for objects that stay in the other process: functions, generators, files, an answer's classes.

Each class over there has a shadow here, a real class of the same name and ancestry, so `isinstance` and `except`
work. Its instances pass on what is done to them through a link, whose side decides what may be passed on.
"""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from shunt.envs.sandbox.values import KINDS, tag_of


def _dunders(names: str) -> frozenset[str]:
    return frozenset(f"__{name}__" for name in names.split())


_ARITHMETIC = "add sub mul matmul truediv floordiv mod pow lshift rshift and or xor"
COMPARISONS = _dunders("eq ne lt le gt ge")
# Their other operand may be a test's expected value.
OPERATORS = COMPARISONS.union(
    _dunders("contains divmod rdivmod"), *(_dunders(f"{name} r{name} i{name}") for name in _ARITHMETIC.split())
)
_TEXT = _dunders("str repr format")
SPECIAL_METHODS = (
    OPERATORS
    | _TEXT
    | _dunders(
        """call len bool iter next reversed getitem setitem delitem missing enter exit aenter aexit aiter anext await
        int float complex index round floor ceil trunc neg pos abs invert bytes fspath get set delete set_name"""
    )
)
# No other name in double underscores crosses: libraries give those a meaning, as NumPy does `__array_function__`.
DESCRIPTIVE = _dunders("name qualname doc module annotations defaults kwdefaults func")
_READABLE = DESCRIPTIVE | _dunders(
    "dict slots wrapped self code members match_args abstractmethods flags dataclass_fields dataclass_params"
)
_READABLE_OF_CLASSES = _READABLE - _dunders("name qualname module dict")
_BODY = vars(type)["__dict__"]  # reads a class's dictionary before the class is finished
_FLAGS = vars(type)["__flags__"]
_HEAP_TYPE = 1 << 9  # among a class's flags


def is_dunder(name: str) -> bool:
    return name.startswith("__") and name.endswith("__")


def is_stand_in(value: object) -> bool:
    return type(type(value)) is Shadow


def describe(cls: type) -> tuple[list[str], bool]:
    """The special methods that a class adds to plain data or to `object`, and whether it is hashable."""
    methods: dict[str, Any] = {}
    for base in reversed(cls.__mro__[:-1]):
        if tag_of(base) not in KINDS and not (base.__module__ == "builtins" and issubclass(base, BaseException)):
            methods |= {name: vars(base)[name] for name in SPECIAL_METHODS.intersection(vars(base))}
    return sorted(name for name, method in methods.items() if method is not None), cls.__hash__ is not None


def _link_of(stand_in: Any) -> Any:
    return (stand_in if type(stand_in) is Shadow else type(stand_in)).__link__


def _forwarded(name: str) -> Callable[..., Any]:
    return lambda self, /, *args, **kwargs: _link_of(self).forward(name, self, args, kwargs)


_FORWARDERS = {name: _forwarded(name) for name in SPECIAL_METHODS}


def _set(self: object, name: str, value: object) -> None:
    if is_dunder(name) and isinstance(self, BaseException):  # its traceback and notes belong to this side
        BaseException.__setattr__(self, name, value)
    else:
        _link_of(self).ask("setattr", self, name, value)


def _delete(self: object, name: str) -> None:
    _link_of(self).ask("delattr", self, name)


class Shadow(type):
    """The class of shadows, which makes each of them a stand-in for the class itself."""

    def mro(cls) -> list[type]:
        """Ancestors are listed and not inherited from, so that no metaclass or hook of theirs runs."""
        ancestors = _BODY.__get__(cls)["__ancestors__"]
        return [cls, *dict.fromkeys([_Quiet, *ancestors, *type.mro(cls)[1:]])]

    def __getattribute__(cls, name: str) -> Any:
        if is_dunder(name) and name not in _READABLE_OF_CLASSES:
            return type.__getattribute__(cls, name)
        return _link_of(cls).attribute(cls, name)

    def __bool__(cls) -> bool:
        return True

    __setattr__, __delattr__ = _set, _delete
    __call__, __iter__, __len__ = _FORWARDERS["__call__"], _FORWARDERS["__iter__"], _FORWARDERS["__len__"]
    __getitem__ = _FORWARDERS["__getitem__"]


class _Quiet:
    """Comes before a shadow's ancestors, so that they do not hear of a new subclass."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        pass


def _get(self: Any, name: str) -> Any:
    cls, link = type(self), _link_of(self)
    if name == "__class__":  # so `isinstance` sees a generator as one
        return cls.__real__ or cls
    if is_dunder(name) and name not in _READABLE:
        return object.__getattribute__(self, name)
    data = cls.__data__
    if data and not is_dunder(name) and hasattr(data, name) and not link.trusts(cls):
        return getattr(data, name).__get__(self)  # `result.startswith(expected)` is answered here
    return link.attribute(self, name)


_pickled_copies: list[object] = []


def _pickled(copy: object) -> tuple[Any, ...]:
    """The other side has pickled and loaded the object. Here the pickle only says which copy that gave."""
    _pickled_copies.append(copy)
    return _unpickled, (len(_pickled_copies) - 1,)


def _unpickled(index: int) -> object:
    return _pickled_copies[index]


def _bind(self: Any, instance: object, _: type | None = None) -> Any:
    return self if instance is None else lambda *args, **kwargs: self(instance, *args, **kwargs)


def shadow_class(
    link: Any, real: type | None, ancestors: list[type], module: str, name: str, methods: list[str], hashable: bool
) -> Shadow:
    """`real` is this side's own class of that name, if it has one."""
    own = [base for base in ancestors if type(base) is not Shadow]
    data = next((KINDS[tag].base for tag in map(tag_of, own) if tag in KINDS), None)
    bases = [base for base in own if issubclass(base, BaseException) and base.__module__ == "builtins"]
    bases = [data] if data else bases
    offered = SPECIAL_METHODS.intersection(methods)
    if data:  # it compares as its base, on this side
        offered = offered - COMPARISONS if link.trusts_name(name) else offered & (_TEXT | _dunders("call missing"))
    body: dict[str, Any] = {method: _FORWARDERS[method] for method in offered}
    body |= {"__getattribute__": _get, "__setattr__": _set, "__delattr__": _delete}
    body |= {"__dir__": lambda self: link.ask("dir", self)}
    body |= {
        "__copy__": lambda self: link.ask("copy", self),
        "__deepcopy__": lambda self, _: link.ask("deepcopy", self),
    }
    body["__reduce_ex__"] = lambda self, _: _pickled(link.ask("repickle", self))
    if data:
        body |= {method: getattr(data, method) for method in (*COMPARISONS, "__hash__")}
    else:
        body["__hash__"] = (lambda self: link.heap.hashes.get(id(self), 0)) if hashable else None
    if (module, name) == ("builtins", "function"):
        body["__get__"] = _bind
    shown = real if real and tag_of(real) not in KINDS else None
    body |= {"__link__": link, "__data__": data, "__real__": shown, "__module__": module, "__qualname__": name}
    # A class that is written in C, or has slots, cannot be listed among the ancestors of one that lacks its layout.
    written_in_python = [base for base in (real, *ancestors) if base and _FLAGS.__get__(base) & _HEAP_TYPE]
    short_name = name.rpartition(".")[2]
    for listed in (written_in_python, [base for base in ancestors if type(base) is Shadow]):
        with suppress(TypeError):
            return type.__new__(Shadow, short_name, tuple(bases), body | {"__ancestors__": listed})
    raise TypeError(f"{name} cannot have a shadow")
