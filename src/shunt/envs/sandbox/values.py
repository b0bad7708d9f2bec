"""The types that cross between the checker and an answer as copies, and how each is taken apart and rebuilt.

Rebuilding runs only the code of the type itself, so a copy carries data and no behaviour.
"""

import re
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterable
from datetime import date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from importlib import import_module
from itertools import chain
from operator import attrgetter
from types import GenericAlias, MemberDescriptorType, SimpleNamespace
from typing import Any, NamedTuple


class Kind(NamedTuple):
    fixed: Callable[[Any], Iterable[Any]]  # the parts that never change
    make: Callable[..., Any]  # from the class and those parts
    read: Callable[[Any], Iterable[Any]] | None = None  # the parts that can change
    write: Callable[[Any, list[Any]], object] | None = None
    base: Any = None  # set if `make` can build a subclass; otherwise a subclass arrives as this type


def _pairs(parts: list[Any]) -> Iterable[tuple[Any, Any]]:
    return zip(parts[::2], parts[1::2], strict=True)


def _value(fixed: Callable[[Any], Iterable[Any]], make: Callable[..., Any]) -> Kind:
    return Kind(fixed, lambda _, *parts: make(*parts))


def _fields(make: Callable[..., Any], names: str) -> Kind:
    return _value(lambda value: [getattr(value, name) for name in names.split()], make)


# These call the base's own methods, which a subclass may have replaced.
def _scalar(base: Any, to_text: Callable[[Any], str], from_text: Callable[[str], Any]) -> Kind:
    return Kind(lambda value: [to_text(value)], lambda cls, text: base.__new__(cls, from_text(text)), base=base)


def _frozen(base: Any) -> Kind:
    return Kind(base.__iter__, lambda cls, *parts: base.__new__(cls, parts), base=base)


def _container(base: Any, add: Callable[..., object], setting: str = "") -> Kind:
    def make(cls: type, *settings: Any) -> Any:
        empty = base.__new__(cls)
        if setting:
            base.__init__(empty, *([()] if base is deque else []), *settings)
        return empty

    def read(value: Any) -> Iterable[Any]:
        if base is OrderedDict:
            return [part for key in base.__iter__(value) for part in (key, dict.__getitem__(value, key))]
        return chain.from_iterable(dict.items(value)) if issubclass(base, dict) else base.__iter__(value)

    def write(value: Any, parts: list[Any]) -> None:
        base.clear(value)
        if issubclass(base, dict):
            for pair in _pairs(parts):
                add(value, *pair)
        else:
            add(value, parts)

    return Kind(lambda value: [getattr(base, setting).__get__(value)] if setting else [], make, read, write, base)


def attributes(value: Any) -> dict[str, Any]:
    """An instance's own, whether in its dictionary or in slots."""
    found = dict(getattr(value, "__dict__", {}))
    if hasattr(value, "__slots__"):
        found |= {name: getattr(value, name) for name in _slots(value) if hasattr(value, name)}
    return found


def _slots(value: Any) -> list[str]:
    members = [item for base in type(value).__mro__ for item in vars(base).items()]
    return [name for name, member in members if type(member) is MemberDescriptorType and not name.endswith("__")]


def _read_attributes(value: Any) -> Iterable[Any]:
    return chain.from_iterable(attributes(value).items())


def _write_attributes(value: Any, parts: list[Any]) -> None:
    given = dict(_pairs(parts))
    for name in _slots(value) if hasattr(value, "__slots__") else ():
        if name in given:
            object.__setattr__(value, name, given.pop(name))
    if hasattr(value, "__dict__"):
        vars(value).clear()
        vars(value).update(given)


def _dtype_text(dtype: Any) -> Any:
    return import_module("numpy.lib.format").dtype_to_descr(dtype)


def _dtype(text: Any) -> Any:
    return import_module("numpy.lib.format").descr_to_dtype(text)


def _array_layout(array: Any) -> list[Any]:
    """A view says where it lies in its owner, so that the two share their memory on both sides."""
    layout, owner = [_dtype_text(array.dtype), array.shape], array.base
    if type(owner) is type(array) and owner.flags.c_contiguous and not owner.dtype.hasobject and array.size:
        layout += [owner, array.ctypes.data - owner.ctypes.data, array.strides]
    return layout


def _make_array(_: type, dtype: Any, shape: tuple[int, ...], *place: Any) -> Any:
    numpy, dtype = import_module("numpy"), _dtype(dtype)
    if not place:
        return numpy.zeros(shape, dtype)
    owner, offset, strides = place
    if type(owner) is not numpy.ndarray or dtype.hasobject or owner.dtype.hasobject:
        raise TypeError("a view must not reach pointers")
    return numpy.ndarray(shape, dtype, owner, offset, strides)


def _read_array(array: Any) -> list[Any]:
    array = import_module("numpy").asarray(array)
    return list(array.flat) if array.dtype.hasobject else [array.tobytes()]


def _write_array(array: Any, parts: list[Any]) -> None:
    if array.dtype.hasobject:
        for index, part in enumerate(parts):
            array.flat[index] = part
    elif array.nbytes and array.tobytes() != parts[0]:  # a read-only view has changed with its owner
        array.flat = import_module("numpy").frombuffer(parts[0], array.dtype)


def _read_masked(array: Any) -> list[Any]:
    numpy = import_module("numpy")
    mask = None if array.mask is numpy.ma.nomask else array.mask.tobytes()
    return [mask, numpy.asarray(array.fill_value).item(), *_read_array(array)]


def _write_masked(array: Any, parts: list[Any]) -> None:
    numpy, (mask, array.fill_value, *data) = import_module("numpy"), parts
    _write_array(array.data, data)
    if mask is not None:
        array.mask = numpy.frombuffer(mask, numpy.ma.make_mask_descr(array.dtype)).reshape(array.shape)


def _array_subclass(name: str, read: Any = _read_array, write: Any = _write_array) -> Kind:
    def make(cls: type, dtype: Any, shape: tuple[int, ...]) -> Any:
        return _make_array(cls, dtype, shape).view(attrgetter(name)(import_module("numpy")))

    return Kind(lambda array: _array_layout(array)[:2], make, read, write)


def _write_typed_array(array: Any, parts: list[Any]) -> None:
    del array[:]
    array.extend(parts)


def _column_parts(column: Any) -> tuple[Any, ...]:
    """Of a pandas Series or Index."""
    if package_of(type(column.dtype)) == "numpy":
        return column.name, column.dtype, column.to_numpy(copy=True)
    if column.dtype == "category":
        return column.name, (column.dtype.categories, column.dtype.ordered), column.array.codes.copy()
    return column.name, str(column.dtype), column.to_numpy(dtype=object, na_value=None)


def _column(cls: str, name: Any, dtype: Any, values: Any) -> Any:
    pandas = import_module("pandas")
    if type(dtype) is tuple:
        values, dtype = pandas.Categorical.from_codes(values, *dtype), None
    return getattr(pandas, cls)(values, dtype=dtype, name=name)


def _read_table(table: Any) -> list[Any]:
    columns = [table] if table.ndim == 1 else [column for _, column in table.items()]
    return [table.axes, *map(_column_parts, columns)]


def _write_table(table: Any, parts: list[Any]) -> None:
    axes, columns = parts[0], [_column("Series", *column) for column in parts[1:]]
    new = columns[0] if table.ndim == 1 else type(table)(dict(enumerate(columns)), index=range(len(axes[0])))
    for number, labels in enumerate(axes):
        new = new.set_axis(labels, axis=number)
    type(table).__init__(table, new)


def _pandas(name: str, fixed: Callable[[Any], Iterable[Any]]) -> Kind:
    return _value(fixed, lambda *parts: attrgetter(name)(import_module("pandas"))(*parts))


def _path(name: str) -> Kind:
    return _value(lambda path: [str(path)], lambda text: getattr(import_module("pathlib"), name)(text))


INSTANCE = "instance"  # of a class that the task's setup defines, and so both sides have
_CLOCK = "hour minute second microsecond tzinfo"

# By package and class, so that no package is imported before a value of it comes.
KINDS = {
    INSTANCE: Kind(lambda _: [], object.__new__, _read_attributes, _write_attributes, object),
    "builtins.list": _container(list, list.extend),
    "builtins.set": _container(set, set.update),
    "builtins.bytearray": _container(bytearray, bytearray.extend),
    "builtins.dict": _container(dict, dict.__setitem__),
    "collections.Counter": _container(Counter, dict.__setitem__),
    "collections.OrderedDict": _container(OrderedDict, OrderedDict.__setitem__),
    "collections.defaultdict": _container(defaultdict, dict.__setitem__, "default_factory"),
    "collections.deque": _container(deque, deque.extend, "maxlen"),
    "builtins.tuple": _frozen(tuple),
    "builtins.frozenset": _frozen(frozenset),
    "builtins.int": _scalar(int, hex, lambda text: int(text, 16)),
    "builtins.float": _scalar(float, float.hex, float.fromhex),
    "builtins.str": _scalar(str, str.__str__, str),
    "builtins.bytes": _scalar(bytes, bytes.hex, bytes.fromhex),
    "builtins.complex": _fields(complex, "real imag"),
    "builtins.range": _fields(range, "start stop step"),
    "builtins.slice": _fields(slice, "start stop step"),
    "fractions.Fraction": _fields(Fraction, "numerator denominator"),
    "decimal.Decimal": _value(lambda value: [str(value)], Decimal),
    "datetime.datetime": _fields(datetime, f"year month day {_CLOCK}"),
    "datetime.date": _fields(date, "year month day"),
    "datetime.time": _fields(time, _CLOCK),
    "datetime.timedelta": _fields(timedelta, "days seconds microseconds"),
    "datetime.timezone": _value(lambda zone: zone.__getinitargs__(), timezone),
    "zoneinfo.ZoneInfo": _fields(lambda key: import_module("zoneinfo").ZoneInfo(key), "key"),
    "uuid.UUID": _fields(lambda text: import_module("uuid").UUID(text), "hex"),
    "re.Pattern": _fields(re.compile, "pattern flags"),
    "pathlib.PosixPath": _path("PosixPath"),
    "pathlib.PurePosixPath": _path("PurePosixPath"),
    "pathlib.PureWindowsPath": _path("PureWindowsPath"),
    "types.GenericAlias": _fields(GenericAlias, "__origin__ __args__"),
    "types.SimpleNamespace": Kind(lambda _: [], lambda _: SimpleNamespace(), _read_attributes, _write_attributes),
    "array.array": Kind(
        lambda array: [array.typecode], lambda _, code: import_module("array").array(code), iter, _write_typed_array
    ),
    "numpy.ndarray": Kind(_array_layout, _make_array, _read_array, _write_array),
    "numpy.matrix": _array_subclass("matrix"),
    "numpy.recarray": _array_subclass("recarray"),
    "numpy.MaskedArray": _array_subclass("ma.MaskedArray", _read_masked, _write_masked),
    "numpy.MaskedConstant": _value(lambda _: [], lambda: import_module("numpy.ma").masked),
    "pandas.DataFrame": _pandas("DataFrame", lambda _: [])._replace(read=_read_table, write=_write_table),
    "pandas.Series": _pandas("Series", lambda _: [])._replace(read=_read_table, write=_write_table),
    "pandas.Index": _value(_column_parts, lambda *parts: _column("Index", *parts)),
    "pandas.RangeIndex": _pandas("RangeIndex", lambda it: [it.start, it.stop, it.step, None, False, it.name]),
    "pandas.MultiIndex": _pandas("MultiIndex", lambda it: [[*it.levels], [*it.codes], None, [*it.names]]),
    "pandas.DatetimeIndex": _value(
        lambda index: [index.freqstr, *_column_parts(index)],
        lambda step, *parts: import_module("pandas").DatetimeIndex(_column("Index", *parts), freq=step),
    ),
    "pandas.Timestamp": _pandas("Timestamp", lambda moment: [moment.isoformat()]),
    "pandas.Timedelta": _pandas("Timedelta", lambda span: [span.to_timedelta64()]),
    "pandas.NAType": _value(lambda _: [], lambda: import_module("pandas").NA),
    "pandas.NaTType": _value(lambda _: [], lambda: import_module("pandas").NaT),
    "numpy.dtype": _value(lambda dtype: [_dtype_text(dtype)], _dtype),
    "numpy.generic": _value(
        lambda number: [number.dtype, number.tobytes()],
        lambda dtype, data: import_module("numpy").frombuffer(data, dtype)[0] if dtype.itemsize else dtype.type(),
    ),
}


def package_of(cls: object) -> str:
    return str(getattr(cls, "__module__", "builtins")).partition(".")[0]


def tag_of(cls: type) -> str:
    return f"{package_of(cls)}.{cls.__name__}"


_DATA_PACKAGES = {tag.partition(".")[0] for tag in KINDS} | {"abc", "enum", "itertools", "numbers"}
_ARRAYS = {tag for tag, kind in KINDS.items() if tag.startswith("numpy.") and kind.read}
# An answer that could raise their errors could skip a test.
_RUNNERS = {"unittest", "_pytest", "pytest", "doctest", "bdb", "shunt"}


def library_class(module: str, name: str) -> type | None:
    """This process's own class of that name, if it is an error or holds data: tests may safely be given those."""
    package = module.partition(".")[0]
    found = vars(sys.modules[module]).get(name) if module in sys.modules else None
    if module == "builtins" and found is None:  # such as `generator` and `NoneType`
        found = next((cls for cls in vars(sys.modules["types"]).values() if getattr(cls, "__name__", 0) == name), None)
    if not isinstance(found, type) or {package, package_of(found)} & _RUNNERS:
        return None
    if package_of(found) == "numpy" and not issubclass(found, BaseException):
        return found if issubclass(found, import_module("numpy").generic) or tag_of(found) in _ARRAYS else None
    if package_of(found) == "pandas" and not issubclass(found, BaseException):
        return found if tag_of(found) in KINDS else None
    is_data = package_of(found) in _DATA_PACKAGES and found.__name__ not in ("code", "frame", "module")
    return found if is_data or issubclass(found, BaseException) else None
