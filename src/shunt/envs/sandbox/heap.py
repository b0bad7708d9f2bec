"""The objects that the checker and an answer have passed to each other. Each side has one such heap.

An object gets a number when it first crosses, so `is` and aliasing hold on both sides. Data (`values`) is copied,
and each message carries what has changed in those copies. For any other object, the far side gets a stand-in.

Messages are JSON. None, booleans, floats, strings and small integers stand for themselves, [number] is an object
that has crossed before, and [tag, number, ...] is a new one.
"""

import sys
from contextlib import suppress
from enum import Enum
from itertools import count
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from shunt.envs.sandbox.snapshots import Snapshots
from shunt.envs.sandbox.standins import Shadow, describe, is_stand_in, shadow_class
from shunt.envs.sandbox.values import INSTANCE, KINDS, Kind, library_class, package_of, tag_of
from shunt.envs.sandbox.wire import MODULE_NAME

_SCALARS = frozenset({type(None), bool, float, str})
_COMMON = frozenset({list, tuple, dict, set})
_SMALL = 1 << 63
_NESTING = 40  # deeper contents follow later in the message, so a long linked list needs no long recursion


class Heap:
    def __init__(self, link: Any, first_number: int) -> None:
        self.busy = False  # writing or reading a message, when no other may be sent
        self.hashes: dict[int, int] = {}  # of the objects behind stand-ins, by the stand-in's id
        self.setup_classes: set[type] = set()
        self.was_changed = False  # whether the other side has changed any data in place
        self.not_sent_back: set[int] = set()  # ids that the link adds. One goes when the other side names its object
        self._link = link
        self._counter = count(first_number, 2)  # one side takes the odd numbers, and the other the even
        self._objects: dict[int, Any] = {}
        self._numbers: dict[int, int] = {}  # by id
        self._snapshots = Snapshots(self._objects)
        self._copies: dict[int, None] = {}  # in order; these can be forgotten, and copied again if need be
        self._descriptions: dict[int, Any] = {}  # of the far side's classes
        self._shadows: dict[int, Shadow] = {}
        self._tags: dict[type, str | None] = {}
        self._unsent: list[int] = []
        self._replaced: list[object] = []  # kept, so that their ids stay theirs
        for number, constant in enumerate((NotImplemented, ...)):
            self._keep(-1 - number, constant)

    def pair(self, namespace: dict[str, Any], names: list[str]) -> None:
        """Both sides ran the setup, so each takes its own objects of these names for the other's."""
        for index, name in enumerate(names):
            value, number = namespace.get(name), -3 - index
            if number in self._objects and not (isinstance(value, type) and self._objects[number] in self._tags):
                continue  # paired before, and not a class that the answer has written out again
            self._replaced.append(self._objects.get(number))
            self._keep(number, value)
            if isinstance(value, type):
                self.setup_classes.add(value)
        self._tags = {cls: self._tag(cls) for cls in self.setup_classes}

    def knows(self, value: object) -> bool:
        return id(value) in self._numbers

    def pack(self, parts: list[Any]) -> list[Any]:
        """A message: the parts, the contents that have changed, and the numbers that are no longer in use."""
        self.busy = True
        try:
            self._unsent = self._snapshots.changed()
            changes = [[number, self._encode_contents(number, 0)] for number in self._take_unsent()]
            encoded = self._encode_all(parts, 0)
            deep = [[number, self._encode_contents(number, 0)] for number in self._take_unsent()]
            return [changes, encoded, deep, self._forget_unused()]
        finally:
            self.busy = False

    def unpack(self, message: list[Any]) -> list[Any]:
        """The parts. A malformed message raises an Exception."""
        self.busy = True
        try:
            changes, encoded, deep, unused = message
            self.was_changed |= bool(changes or deep)
            for number, contents in changes:
                self._fill(number, contents)
            parts = self._decode_all(encoded)
            for number, contents in deep:
                self._fill(number, contents)
            for number in unused:
                if number in self._copies:
                    self._forget(number)
            return parts
        finally:
            self.busy = False

    def _keep(self, number: int, value: object) -> None:
        self._objects[number] = value
        self._numbers[id(value)] = number

    def _forget(self, number: int) -> None:
        del self._copies[number]
        self._snapshots.drop(number)
        key = id(self._objects.pop(number))
        if self._numbers.get(key) == number:
            del self._numbers[key]

    def _forget_unused(self) -> list[int]:
        """Copies that only this heap holds. Without this, each call would look through all earlier arguments."""
        held_once = {0: object()}
        alone, unused = sys.getrefcount(held_once[0]), []
        if min(map(sys.getrefcount, map(self._objects.__getitem__, self._copies)), default=0) > alone:
            return []
        for number in list(self._copies):  # a container comes before its contents, and releases them
            if sys.getrefcount(self._objects[number]) <= alone:
                self._forget(number)
                unused.append(number)
        return unused

    def _take_unsent(self) -> Any:
        while self._unsent:
            yield self._unsent.pop()

    def _tag(self, cls: type) -> str | None:
        """The kind of data that instances are, if they are data."""
        tag = next((tag for tag in map(tag_of, cls.__mro__) if tag in KINDS), None)
        if tag is None and cls in self.setup_classes:
            others = [base for base in cls.__mro__[:-1] if base not in self.setup_classes]
            return INSTANCE if all(base.__module__ in ("abc", "typing", "collections.abc") for base in others) else None
        return tag

    def _encode_all(self, parts: list[Any], depth: int) -> list[Any]:
        types = set(map(type, parts))
        if types <= _SCALARS or (types == {int} and min(parts) > -_SMALL and max(parts) < _SMALL):
            return parts
        return [self._encode(part, depth) for part in parts]

    def _encode_contents(self, number: int, depth: int) -> list[Any]:
        return self._encode_all(self._snapshots.take(number), depth + 1)

    def _encode(self, value: Any, depth: int) -> Any:
        cls = type(value)
        if cls in _SCALARS or (cls is int and -_SMALL < value < _SMALL):
            return value
        if id(value) in self._numbers:
            return [self._numbers[id(value)]]
        if cls in (FrameType, CodeType, TracebackType):  # the tests' own would lead to the expected values
            return None
        if cls not in self._tags:
            self._tags[cls] = self._tag(cls)
        tag = self._tags[cls]
        is_exact = cls in _COMMON or tag == tag_of(cls) or (tag is not None and package_of(cls) == "numpy")
        special = None if is_exact else self._link.encode_specially(value, tag)
        if special and special[0] == "special":
            return special
        number = next(self._counter)
        self._keep(number, value)
        if special:
            return ["twin", number, *special[1:]]
        if tag and is_exact:
            return self._encode_data(value, number, tag, None, depth)
        if issubclass(cls, type):
            ancestors = self._encode_all(list(value.__mro__[1:-1]), depth)
            return ["class", number, ancestors, str(value.__module__), value.__qualname__, *describe(value)]
        if issubclass(cls, Enum) and cls in self.setup_classes:
            name = value.name if value.name in cls.__members__ else int(value.value)  # a mix of flags has no name
            return ["member", number, self._encode(cls, depth), name]
        if issubclass(cls, BaseException):
            # A failed check may name the value that it expected.
            context = None if isinstance(value.__context__, AssertionError) or depth > 10 else value.__context__
            details = [cls, dict(vars(value)), getattr(value, "filename", None), value.__cause__, context, *value.args]
            return ["error", number, self._encode_all(details, depth + 1)]
        if tag is None:
            return ["object", number, self._encode(cls, depth), _hash_of(value)]
        return self._encode_data(value, number, tag, cls if KINDS[tag].base else None, depth)

    def _encode_data(self, value: Any, number: int, tag: str, subclass: type | None, depth: int) -> list[Any]:
        kind = KINDS[tag]
        if subclass is None or subclass in self.setup_classes:
            self._copies[number] = None
        extras = getattr(value, "__dict__", None) if subclass in self.setup_classes and tag != INSTANCE else None
        encoded: list[Any] = [tag, number, subclass and self._encode_all([subclass, extras], depth)]
        encoded.append(self._encode_all(list(kind.fixed(value)), depth + 1))
        if kind.read:
            self._snapshots.kinds[number] = kind
            # What may be a key must be whole before it is hashed.
            if depth < _NESTING * (1 if type(value).__hash__ in (None, object.__hash__) else 2):
                encoded.append(self._encode_contents(number, depth))
            else:
                self._unsent.append(number)
        return encoded

    def _decode_all(self, parts: list[Any]) -> list[Any]:
        types = set(map(type, parts))
        if dict in types or type(parts) is not list:
            raise TypeError("not a message")
        return [self._decode(*part) if type(part) is list else part for part in parts] if list in types else parts

    def _decode(self, tag: Any, *rest: Any) -> Any:
        if not rest:
            self.not_sent_back.discard(id(self._objects[tag]))
            return self._objects[tag]
        if tag == "special":
            return self._link.decode_specially(*rest)
        number, *parts = rest
        if number in self._objects:
            raise ValueError("the number is taken")
        if tag in KINDS:
            return self._decode_data(KINDS[tag], number, *parts)
        builders: Any = {"class": self._class, "member": self._member, "error": self._error, "object": self._object}
        value = self._link.decode_specially(*parts) if tag == "twin" else builders[tag](number, *parts)
        self._keep(number, value)
        return value

    def _decode_data(self, kind: Kind, number: int, origin: list[Any], fixed: list[Any], contents: Any = None) -> Any:
        subclass, extras = self._decode_all(origin) if origin else (None, None)
        if subclass is not None and subclass not in self.setup_classes:
            subclass = self._shadow(subclass)
        else:
            self._copies[number] = None
        if kind is KINDS[INSTANCE] and subclass not in self.setup_classes:
            raise TypeError("not a class of the setup")
        value = kind.make(subclass or kind.base, *self._decode_all(fixed))
        if extras is not None:
            object.__setattr__(value, "__dict__", extras)
        self._keep(number, value)
        if kind.read:
            self._snapshots.kinds[number] = kind
            if contents is not None:
                self._fill(number, contents)
        return value

    def _fill(self, number: int, contents: list[Any]) -> None:
        kind, value = self._snapshots.kinds[number], self._objects[number]
        parts = self._decode_all(contents)
        if kind is KINDS[INSTANCE]:
            parts = self._link.allowed_attributes(value, parts)
        kind.write(value, parts)  # type: ignore[misc]
        self._snapshots.take(number)

    def _class(self, number: int, ancestors: list[Any], module: str, name: str, *traits: Any) -> type:
        self._descriptions[number] = (self._decode_all(ancestors), module, name, *traits)
        real = None if module in (MODULE_NAME, "__main__") else library_class(module, name)
        if real is None:
            real = self._shadows[number] = shadow_class(self._link, None, *self._descriptions[number])
            self._link.met_class(real)
        return real

    def _shadow(self, cls: type) -> Shadow:
        """The class of stand-ins for its instances. A library's class needs one too, if they are not data."""
        number = self._numbers[id(cls)]
        if number not in self._shadows:
            description = self._descriptions.get(number) or (cls.__mro__[1:-1], cls.__module__, cls.__qualname__)
            traits = () if number in self._descriptions else describe(cls)
            self._shadows[number] = shadow_class(self._link, cls, *description, *traits)
        return self._shadows[number]

    def _member(self, _: int, encoded_class: list[Any], name: str | int) -> Enum:
        cls = self._decode(*encoded_class)
        if cls not in self.setup_classes or not issubclass(cls, Enum):
            raise TypeError("not an enum of the setup")
        return cls[name] if isinstance(name, str) else cls(name)

    def _error(self, _: int, details: list[Any]) -> BaseException:
        cls, extras, filename, cause, context, *arguments = self._decode_all(details)
        builtin = next(base for base in cls.__mro__ if base.__module__ == "builtins" and not isinstance(base, Shadow))
        if issubclass(cls, OSError) and filename is not None and len(arguments) == 2:
            arguments.append(filename)
        error = builtin.__new__(cls, *arguments)
        with suppress(TypeError):  # a subclass may have other arguments than its base
            builtin.__init__(error, *arguments)
        if not is_stand_in(error):
            vars(error).update(extras)
        BaseException.__setattr__(error, "__cause__", cause)
        BaseException.__setattr__(error, "__context__", context)
        BaseException.__setattr__(error, "__suppress_context__", cause is not None)
        return error

    def _object(self, _: int, encoded_class: list[Any], its_hash: int) -> object:
        shadow: Any = self._shadow(self._decode(*encoded_class))
        stand_in = object.__new__(shadow)
        self.hashes[id(stand_in)] = int(its_hash)
        return stand_in


def setup_objects(namespace: dict[str, Any]) -> list[str]:
    """The names of the classes, functions and sentinels that the setup has made."""
    return [
        name
        for name, value in namespace.items()
        if type(value) is object or (isinstance(value, type | FunctionType) and value.__module__ == MODULE_NAME)
    ]


def _hash_of(value: object) -> int:
    with suppress(Exception):
        return hash(value)
    return 0
