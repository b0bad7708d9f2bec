"""The checker's end of the link to an answer. Nothing that comes over it is trusted.

Two rules keep the oracle hard to fool: no expected value is handed to the answer, and the answer can reach only
what a test has passed to it.
"""

import copy
import dataclasses
import dis
import inspect
import operator
import pickle
import sys
import traceback
from contextlib import suppress
from numbers import Number
from types import CoroutineType, FunctionType, ModuleType
from typing import Any

from shunt.envs.sandbox.link import RAISE, RETURN, Link
from shunt.envs.sandbox.plan import Plan
from shunt.envs.sandbox.process import Process
from shunt.envs.sandbox.standins import COMPARISONS, DESCRIPTIVE, OPERATORS, Shadow, is_dunder, is_stand_in
from shunt.envs.sandbox.surroundings import Globals, Patches, portable_function
from shunt.envs.sandbox.values import KINDS, attributes, package_of, tag_of
from shunt.envs.sandbox.wire import MODULE_NAME

_TASK_MODULES = (MODULE_NAME, "__main__")
_SUBTRACTIONS = ("__sub__", "__rsub__", "__isub__")
_MEASURES = {*COMPARISONS, *_SUBTRACTIONS, "__truediv__", "__rtruediv__", "__xor__", "__rxor__"}


class AnswerGone(BaseException):
    """The answer's process ended, or sent nonsense. A test's `except Exception` must not swallow it."""


class Anything:
    """Stands for a value that equals anything. A session that has met one cannot count as solved."""

    def __eq__(self, other: object) -> bool:
        return True

    def __hash__(self) -> int:
        return 0


def came_from_answer(error: BaseException) -> bool:
    return any(frame.f_code is Link.ask.__code__ for frame, _ in traceback.walk_tb(error.__traceback__))


def is_foreign(value: object) -> bool:
    """Whether it is a package's object that goes to the answer as a copy, whose changes never come back."""
    cls = type(value)
    return not (
        package_of(cls) in (*_TASK_MODULES, "_pytest", "shunt")
        or package_of(cls) in sys.stdlib_module_names
        or cls.__module__.startswith("numpy.random")  # a copy would give the same numbers in each call
        or any(tag_of(base) in KINDS for base in cls.__mro__)
    )


def _copied(value: object, memo: dict[int, Any]) -> object:
    with suppress(Exception):  # such as a generator
        return value if is_stand_in(value) else copy.deepcopy(value, memo)
    return value


class Session(Link):
    def __init__(self, process: Process, plan: Plan) -> None:
        super().__init__(first_number=1)
        self.gone = False
        self.met_anything = False
        self.hides_changes = False  # the answer is given copies of its arguments
        self.results: set[bool] = set()  # for each plain result of a call: was it wholly `Anything`?
        self.globals = Globals({}, [])
        self.patches = Patches([])
        self._process, self._plan = process, plan
        self._informed: set[int] = set()  # ids of the objects that were made from what may be an expected value

    def exchange(self, message: list[Any]) -> list[Any]:
        if self.gone:
            raise AnswerGone
        self.gone = True  # until a whole message is in: a time limit may interrupt this
        try:
            message = self.read(self._process.exchange(self.write(message)))
            if type(message[0]) is not str or (message[0] in (RETURN, RAISE) and len(message) != 2):
                raise AnswerGone
        except Exception:
            raise AnswerGone from None
        self.gone = False
        return message

    def changed_names(self) -> list[Any]:
        return self.globals.changes() + self.patches.changes()

    def change_name(self, *change: Any) -> None:
        if change[0] in self.globals.names and change[0] not in self._plan.records and len(change) == 2:
            self.globals.change(*change)
            self.heap.was_changed = True

    # What the tests do to the answer's objects.

    def forward(self, method: str, stand_in: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if method == "__call__" and self.hides_changes:
            memo: dict[int, Any] = {}
            args, kwargs = tuple(_copied(one, memo) for one in args), {k: _copied(v, memo) for k, v in kwargs.items()}
        is_operator = method in OPERATORS and not self.heap.busy
        is_tests_own = id(stand_in) in self.heap.not_sent_back
        result = (
            self._operate(method, stand_in, *args) if is_operator else super().forward(method, stand_in, args, kwargs)
        )
        if is_stand_in(result) and (
            type(stand_in) is Shadow or (is_tests_own and (is_operator or method in ("__neg__", "__pos__")))
        ):
            self.heap.not_sent_back.add(id(result))
        if method == "__exit__":
            return self._may_swallow(*args) and result
        if method == "__aexit__":
            return self._exited(result, args)
        if method == "__call__" and is_stand_in(result) and result.__class__ is CoroutineType:
            return self.awaited(result)
        if method == "__call__" and not is_stand_in(result):
            self.results.add(isinstance(result, Anything))
            if type(result) is str:  # text has no number, but `f(text) is text` should hold
                return next((given for given in args if type(given) is str and given == result), result)
        return result

    def _operate(self, method: str, stand_in: Any, other: Any, *more: Any) -> Any:
        """An operator that saw the expected value could agree with it, as in `abs(result - 1.5) < 1e-6`."""
        if method == "__ne__":
            return not stand_in == other  # noqa: SIM201
        if method == "__eq__":
            return self._equal(stand_in, other)
        if self.trusts(type(stand_in)) and not self._may_be_expected(method, stand_in, other):
            result = self.ask("special", stand_in, method, other, *more)
            if method in COMPARISONS and result is True:
                with suppress(Exception):  # no honest value is both less and greater
                    return not all(self.ask("special", stand_in, way, other) is True for way in ("__gt__", "__lt__"))
            if method == "__contains__" and result:
                with suppress(Exception):
                    self.met_anything |= bool(self.ask("special", stand_in, method, object()))
            return result
        if method == "__contains__":
            return any(item is other or item == other for item in stand_in)
        if self.trusts(type(stand_in)) and method not in COMPARISONS and not self._is_distance(method, other):
            result = self.ask("special", stand_in, method, other, *more)
            if is_stand_in(result) and not type(result).__data__:  # as in `Money.parse("9") - 1 == Money(8)`
                self._informed.add(id(result))
                return result
        for plain in self._plain(stand_in):
            name = method.strip("_")
            if hasattr(operator, method):
                return getattr(operator, method)(plain, other)
            if hasattr(operator, f"__{name[1:]}__"):
                return getattr(operator, f"__{name[1:]}__")(other, plain)
        return NotImplemented

    def _may_be_expected(self, method: str, stand_in: object, other: object) -> bool:
        """Tests that make an object mean to try its operators. A result may only pose as a number, or as a set."""
        if id(stand_in) in self.heap.not_sent_back or is_stand_in(other) or method == "__contains__":
            return self._is_distance(method, other)
        return id(stand_in) in self._informed or method in _MEASURES

    def _is_distance(self, method: str, other: object) -> bool:
        return method in _SUBTRACTIONS and isinstance(other, Number) and self._plan.has_tolerances

    def _equal(self, stand_in: Any, other: Any) -> Any:
        if is_stand_in(other) and not type(other).__data__:
            equal = self.ask("special", stand_in, "__eq__", other)
            if equal is not NotImplemented and equal and stand_in is not other:
                self.met_anything |= bool(self.ask("equals_its_kind", stand_in, other))
            return equal
        if type(other).__module__ in _TASK_MODULES and type(other).__name__ == type(stand_in).__name__:
            theirs = self.ask("attributes", stand_in)  # the tests and the answer have each defined the class
            return type(theirs) is dict and theirs == attributes(other)
        return next((plain == other for plain in self._plain(stand_in)), NotImplemented)

    def _plain(self, stand_in: object) -> list[Any]:
        found = [] if id(stand_in) in self._informed else self.ask("plain", stand_in)
        return [plain for plain in found[:1] if not is_stand_in(plain)]

    def _may_swallow(self, _: Any, error: Any, trace: Any) -> bool:
        """A context manager must not end a block whose checks have failed, or have yet to run."""
        if not isinstance(error, Exception) or isinstance(error, AssertionError):
            return False
        on_purpose = trace and dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
        return bool(on_purpose) or not self._plan.checks_inside_with

    async def _exited(self, pending: Any, args: tuple[Any, ...]) -> Any:
        result = await pending
        return self._may_swallow(*args) and result

    def attribute(self, stand_in: object, name: str) -> Any:
        value = super().attribute(stand_in, name)
        if name == "__doc__" and (type(value) is not str or ">>>" in value):
            return None  # `doctest` would run it here
        return value

    def trusts_name(self, class_name: str) -> bool:
        return class_name in self._plan.classes and class_name in self.globals.names

    def allowed_error(self, error: Any) -> BaseException:
        if issubclass(type(error), (Exception, *self._plan.other_errors)):
            return error
        return RuntimeError("the answer raised something that is not an Exception")

    def allowed_attributes(self, instance: object, names_and_values: list[Any]) -> list[Any]:
        """The methods of the setup's classes stay the setup's."""
        given = dict(zip(names_and_values[::2], names_and_values[1::2], strict=True))
        for name in [name for name in given if type(getattr(type(instance), name, None)) is FunctionType]:
            if given.pop(name) is getattr(instance, name):  # a test's own patch
                given[name] = getattr(instance, name)
        return [part for item in given.items() for part in item]

    def decode_specially(self, *parts: Any) -> object:
        if parts[0] in ("_FIELD", "_FIELD_CLASSVAR", "_FIELD_INITVAR"):
            return getattr(dataclasses, parts[0])
        self.met_anything = True
        return Anything()

    # What the answer does to the tests' objects.

    def encode_specially(self, value: object, tag: str | None) -> list[Any] | None:
        """A package's objects go as copies: used here, a method such as `DataFrame.eval` could read the tests."""
        if type(value) is ModuleType:
            return ["special", "module", value.__name__]
        if type(value) is FunctionType and (parts := portable_function(value)):
            return ["twin", "function", parts.hex()]
        is_global = inspect.isroutine(value) and type(getattr(value, "__self__", sys)) is ModuleType
        is_copied = package_of(value) not in _TASK_MODULES if is_global else is_foreign(value)
        if tag is None and not isinstance(value, type) and is_copied:
            with suppress(Exception):
                return ["special", "pickle", pickle.dumps(value).hex()]
        return None

    def perform(self, operation: str, *arguments: Any) -> Any:
        target = arguments[0]
        if not self._lends(target, operation, *arguments[1:2]):
            raise AttributeError(f"the tests' {type(target).__name__} does not offer that")
        result = super().perform(operation, *arguments)
        if isinstance(result, ModuleType):
            raise AttributeError("the tests' modules are their own")
        return result

    def _lends(self, target: object, operation: str, name: Any = None) -> bool:
        if is_stand_in(target) or type(target) is Shadow or not self.heap.knows(target):
            return False
        is_class = isinstance(target, type)
        is_the_tasks = (target if is_class else type(target)).__module__ in _TASK_MODULES
        if operation not in ("getattr", "setattr", "delattr"):
            return is_the_tasks or not (is_class or name in ("__get__", "__set__", "__delete__"))
        if type(name) is not str:
            return False
        if is_class and is_the_tasks and getattr(target, "__name__", "") in self._plan.decorated:
            return operation != "getattr" or not is_dunder(name) or name in (*DESCRIPTIVE, "__init__", "__dict__")
        if is_dunder(name):
            return operation == "getattr" and (name in DESCRIPTIVE or (name == "__dict__" and not callable(target)))
        if operation == "setattr" and callable(getattr(type(target), name, None)):
            return False  # as in `sys.stdout.getvalue = ...`
        if is_the_tasks:
            return operation == "getattr" or not is_class
        return not (is_class or name.startswith(("_", "assert")) or name in ("configure_mock", "bit_generator"))

    def error_to_send(self, error: BaseException) -> BaseException:
        if self.gone or type(error).__module__.startswith("shunt."):  # the time limit
            self.gone = True
            raise error
        return error
