"""Finds the copies whose contents have changed since the other side last saw them. It runs for each message."""

from collections.abc import Iterable
from functools import reduce
from importlib import import_module
from operator import iadd, is_
from typing import Any

from shunt.envs.sandbox.values import Kind

_MANY = 100


class Snapshots:
    def __init__(self, objects: dict[int, Any]) -> None:
        self.kinds: dict[int, Kind] = {}
        self._objects = objects
        self._of_lists: dict[int, list[Any]] = {}  # apart, as most large data is lists, which can be checked at once
        self._of_others: dict[int, list[Any]] = {}

    def take(self, number: int) -> list[Any]:
        value = self._objects[number]
        if type(value) is list:
            parts = self._of_lists[number] = value.copy()
        else:
            parts = self._of_others[number] = self._read(number)
        return parts

    def drop(self, number: int) -> None:
        for table in (self.kinds, self._of_lists, self._of_others):
            table.pop(number, None)

    def changed(self) -> list[int]:
        found = [number for number, seen in self._of_others.items() if not self._is_as(number, seen)]
        now, seen = [*map(self._objects.__getitem__, self._of_lists)], self._of_lists.values()
        if len(now) < _MANY or [*map(len, now)] != [*map(len, seen)] or not _are_same(_joined(now), _joined(seen)):
            pairs = zip(self._of_lists, now, seen, strict=True)
            found += [number for number, first, second in pairs if not _are_same(first, second)]
        return found

    def _read(self, number: int) -> list[Any]:
        return list(self.kinds[number].read(self._objects[number]))  # type: ignore[misc]

    def _is_as(self, number: int, seen: list[Any]) -> bool:
        now = self._read(number)
        if self.kinds[number].base is None and len(now) == len(seen):  # an array makes its numbers anew at each read
            return all(map(_same_scalar, now, seen))
        return _are_same(now, seen)


def _joined(lists: Iterable[list[Any]]) -> list[Any]:
    return reduce(iadd, lists, [])


def _are_same(first: list[Any], second: list[Any]) -> bool:
    """`==` would miss a 1 that became 1.0, and a list that gave way to its copy."""
    if len(first) != len(second):
        return False
    if len(first) < 20 * _MANY:
        return all(map(is_, first, second))
    # Far quicker: a list ends with a pointer to its items' addresses, and its capacity.
    ctypes, word = import_module("ctypes"), tuple.__itemsize__
    items = [ctypes.c_void_p.from_address(id(one) + list.__basicsize__ - 2 * word) for one in (first, second)]
    return not ctypes.pythonapi.memcmp(*items, ctypes.c_size_t(word * len(first)))


def _same_scalar(first: object, second: object) -> bool:
    return first is second or (type(first) is type(second) in (bytes, int, float, str) and first == second)
