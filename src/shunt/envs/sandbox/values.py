"""How an answer's values reach the checker: as JSON, which can carry data and no behaviour.

None, booleans, floats, strings and small integers stand for themselves. All else is [tag, *parts].
"""

import contextlib
from collections import Counter, OrderedDict, UserString, deque
from collections.abc import Callable, Mapping, Sequence, Set
from datetime import date, datetime, time, timedelta
from decimal import Decimal
from fractions import Fraction
from typing import Any

ANYTHING = "anything"  # a value that equals anything
OBJECT = "object"  # one that is not plain: it stays with the answer, and the checker gets its number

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


def _same(value: Any) -> Any:
    return value


def _flat_items(mapping: Mapping[Any, Any]) -> list[Any]:
    return [part for item in mapping.items() for part in item]


def _as_dict(parts: list[Any]) -> dict[Any, Any]:
    return dict(zip(parts[::2], parts[1::2], strict=True))


def _kind(base: Any, take_apart: Callable[[Any], Any], rebuild: Callable[[list[Any]], Any]) -> tuple[str, Any]:
    return base.__name__, (base, take_apart, rebuild)


# A subclass travels as the first of these that it belongs to, and so loses its own `==`.
_KINDS = dict(
    (
        _kind(list, _same, list),
        _kind(tuple, _same, tuple),
        _kind(int, lambda value: [hex(value)], lambda parts: int(parts[0], 16)),
        _kind(float, lambda value: [float.hex(value)], lambda parts: float.fromhex(*parts)),
        _kind(str, lambda value: [str.__str__(value)], "".join),
        _kind(Counter, _flat_items, lambda parts: Counter(_as_dict(parts))),
        _kind(OrderedDict, _flat_items, lambda parts: OrderedDict(_as_dict(parts))),
        _kind(Mapping, _flat_items, _as_dict),
        _kind(set, _same, set),
        _kind(frozenset, _same, frozenset),
        _kind(Set, _same, lambda parts: dict.fromkeys(parts).keys()),  # ordered, like a dict's views
        _kind(deque, _same, deque),
        _kind(bytes, lambda value: [value.hex()], lambda parts: bytes.fromhex(*parts)),
        _kind(bytearray, lambda value: [value.hex()], lambda parts: bytearray.fromhex(*parts)),
        _kind(UserString, lambda value: [value.data], "".join),
        _kind(complex, lambda value: [value.real, value.imag], lambda parts: complex(*parts)),
        _kind(range, lambda value: [value.start, value.stop, value.step], lambda parts: range(*parts)),
        _kind(Fraction, lambda value: value.as_integer_ratio(), lambda parts: Fraction(parts[0], parts[1])),
        _kind(Decimal, lambda value: [str(value)], lambda parts: Decimal(*parts)),
        _kind(datetime, lambda value: [value.isoformat()], lambda parts: datetime.fromisoformat(*parts)),
        _kind(date, lambda value: [value.isoformat()], lambda parts: date.fromisoformat(*parts)),
        _kind(time, lambda value: [value.isoformat()], lambda parts: time.fromisoformat(*parts)),
        _kind(timedelta, lambda span: [span.days, span.seconds, span.microseconds], lambda p: timedelta(*p)),
    )
)
_EXACT_TAGS = {base: tag for tag, (base, _, _) in _KINDS.items()} | {dict: "Mapping"}


def encode(value: Any, keep: Callable[[object], int]) -> Any:
    """Runs in the answer's process, so nothing relies on it: a lie here is only another plain value."""
    kind = type(value)
    if value is None or kind is bool or kind is str or kind is float or (kind is int and abs(value) < 1 << 63):
        return value
    tag = _EXACT_TAGS.get(kind)
    if tag is None and kind.__eq__ is not object.__eq__:
        if _equals_anything(value):
            return [ANYTHING]
        if kind.__module__ == "numpy" and value.shape == ():
            return encode(value.item(), keep)
        tag = next((tag for tag, (base, _, _) in _KINDS.items() if isinstance(value, base)), None)
        if tag is None and isinstance(value, Sequence) and value == list(value):  # as a UserList does
            tag = "list"
    if tag is None:
        return [OBJECT, keep(value)]
    return [tag, *[encode(part, keep) for part in _KINDS[tag][1](value)]]


def _equals_anything(value: object) -> bool:
    for first, second in _DECOYS:
        with contextlib.suppress(Exception):
            if value == first and value == second:
                return True
    return False


def decode(data: Any, special: Mapping[str, Callable[..., object]]) -> Any:
    """`special` builds the stand-ins for ANYTHING and OBJECT. Malformed data raises an Exception."""
    if type(data) is not list:
        return data
    tag, *parts = data
    if tag in special:
        return special[tag](*parts)
    return _KINDS[tag][2]([decode(part, special) for part in parts])
