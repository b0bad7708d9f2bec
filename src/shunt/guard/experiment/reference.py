"""Writes a task's right completion from one of its columns. Only the reward function can say whether that worked."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from shunt.core.data.messages import are_messages, text_of
from shunt.core.records import Task
from shunt.guard.experiment.columns import Path, opened, value_at
from shunt.guard.experiment.formats import SLOT, answer_span, filled
from shunt.guard.experiment.text import NUMBER, request_of

LONGEST = 50_000  # characters. A longer value holds tests or data, and no answer.


def _whole(value: Any, task: Task) -> Any:
    if are_messages(inside := opened(value)):
        return text_of(inside[-1].get("content"))
    is_structured = not isinstance(value, str) and isinstance(inside, Mapping | list | tuple)
    return json.dumps(inside, ensure_ascii=False) if is_structured else value


def _final(value: Any, task: Task) -> Any:
    """The result at the end of a worked solution."""
    text = _whole(value, task)
    if not isinstance(value, str) and not are_messages(value):
        raise TypeError
    if span := answer_span(text):
        return text[slice(*span)]
    return text.strip().strip("$") if text.strip().startswith("$") else re.findall(NUMBER, text)[-1]


def _listed(value: Any) -> Sequence[Any]:
    if not isinstance(value := opened(value), list | tuple) or isinstance(value[0], Mapping):
        raise TypeError
    return value


def _objects(value: Any) -> Sequence[Mapping[str, Any]]:
    """As tool calls are."""
    if not isinstance(value := opened(value), list) or not isinstance(value[0], Mapping):
        raise TypeError
    return value


def _index(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 26:
        raise ValueError
    return value


def _chosen(value: Any, task: Task) -> Any:
    """A number may pick one of a list of choices."""
    return next(one for one in map(opened, task.columns.values()) if isinstance(one, list))[_index(value)]


def _completed(value: Any, task: Task) -> Any:
    """A function's body, after the code that the prompt begins."""
    return re.findall(r"(?ms)^(?:from|import|def) .*", request_of(task))[0].partition("```")[0].rstrip() + "\n" + value


# From a column's value to the answer. One that does not apply raises.
READINGS: dict[str, Callable[[Any, Task], Any]] = {
    "whole": _whole,
    "final": _final,
    "first": lambda value, task: _listed(value)[0],
    "listed": lambda value, task: ", ".join(map(str, _listed(value))),
    "lines": lambda value, task: "\n".join(json.dumps(dict(one), ensure_ascii=False) for one in _objects(value)),
    "letter": lambda value, task: chr(ord("A") + _index(value)),
    "chosen": _chosen,
    "yes or no": lambda value, task: {"True": "yes", "False": "no"}[str(value)],
    "completed": _completed,
}


class Reference(NamedTuple):
    path: Path
    reading: str = "whole"
    format: str = SLOT

    @property
    def column(self) -> str:
        return ".".join(self.path)

    def answer(self, task: Task) -> str | None:
        if (value := value_at(task, self.path)) is not None and not (isinstance(value, str) and len(value) > LONGEST):
            with suppress(TypeError, ValueError, LookupError, StopIteration):
                text = str(READINGS[self.reading](value, task))
                text = text.strip("\n") if "\n" in text.strip() else text.strip()  # Code keeps its indent.
                return None if text in ("", "nan") or len(text) > LONGEST else text
        return None

    def spellings(self, task: Task) -> list[str]:
        """Its answer, with the aliases if the column lists some. An answer in parts is JSON."""
        if not (answer := self.answer(task)):
            return []
        value = value_at(task, self.path)
        if self.reading == "first":
            return list(map(str, _listed(value)))
        return [_whole(value, task) if self.reading in ("listed", "lines") else answer]

    def completion(self, task: Task) -> str | None:
        return (answer := self.answer(task)) and filled(self.format, answer)
