"""Reads a task's answer key, and chooses wrong keys for it. A wrong key is a decoy."""

import random
import re
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from fractions import Fraction
from typing import Any, NamedTuple

from shunt.core import InputError, Task, derive_seed
from shunt.data.cells import from_pandas
from shunt.data.messages import text_of
from shunt.data.rows import fold

FEW = 5  # So few different keys are the options of every task, as yes and no are.
DRAWS = 50  # for each decoy that is wanted, since a draw may repeat a key

_NUMBER = r"\d[\d,]*(?:\.\d+)?"
_OPTION_MARKER = re.compile(r"\s+\(?[A-J][).:]\s+|\n\s*(?:[-*•]|\(?\w[).])\s+")


class Decoys(NamedTuple):
    keys: list[Any]
    are_options: bool = False  # the task's other choices, rather than any answers to other questions


def meaning(key: Any) -> Hashable:
    """The same for `0.5` and `1/2`, and for `Paris` and `paris.`."""
    if isinstance(key, Mapping):
        return frozenset((name, meaning(value)) for name, value in key.items() if value is not None)
    if isinstance(key, list | tuple):
        return tuple(map(meaning, key))
    text = " ".join(str(key).casefold().split()).strip("$\"'`*").rstrip(".")
    if re.fullmatch(r"[-+]?[\d.,/]{1,40}", text):
        with suppress(ValueError, ZeroDivisionError):
            return Fraction(re.sub(r",(?=\d{3}\b)", "", text))
    return text


def spelling(key: Any) -> str:
    """The key as an answer would give it. A list is taken for a list of accepted answers."""
    if isinstance(key, Mapping) and key:
        return spelling(key.get("ground_truth", next(iter(key.values()))))
    return spelling(key[0]) if isinstance(key, list | tuple) and key else str(key)


class AnswerKeys:
    """`column` may lead into an object with dots, as in `reward_model.ground_truth`."""

    def __init__(self, column: str, tasks: Sequence[Task], count: int, seed: int) -> None:
        self.count, self.seed = count, seed
        names = list(dict.fromkeys(name for task in tasks for name in task.columns))
        first, *rest = [column] if column in names else column.split(".")
        alike = [name for name in names if fold(name) == fold(first)]
        self.path = [first if first in names or not alike else alike[0], *rest]
        self.tasks = [task for task in tasks if self.of(task) is not None]
        if not self.tasks:
            raise InputError(f"--answer-key {column}: no task has a value there. Their columns are {names!r:.300}.")
        self.drawable: dict[Hashable, list[Any]] = defaultdict(list)  # With repeats: a common key is a likely decoy.
        self.distinct: dict[Hashable, dict[Hashable, Any]] = defaultdict(dict)
        for task in self.tasks:
            kind, key = self._kind(task), self.of(task)
            self.drawable[kind].append(key)
            self.distinct[kind].setdefault(meaning(key), key)
        # Some prompts list their key by chance. Only where most do are such lists options.
        sample = self.sample(200)
        self.prompts_list_options = 2 * sum(bool(self._listed(task)) for task in sample) > len(sample)
        if not self.prompts_list_options and all(len(keys) < 2 for keys in self.distinct.values()):
            raise InputError(f"--answer-key {column}: all tasks have the same key, so none can lend a wrong one.")

    def of(self, task: Task) -> Any:
        """Its key, or None."""
        value: Any = task.columns
        for name in self.path:
            value = from_pandas(value.get(name)) if isinstance(value, Mapping) else None
        return None if value != value or value in ("", [], {}) else value  # pandas fills a gap with NaN

    def with_key(self, task: Task, key: Any) -> Task:
        def put(holder: Mapping[str, Any], name: str, *rest: str) -> dict[str, Any]:
            return {**holder, name: put(holder[name], *rest) if rest else key}

        return replace(task, columns=put(task.columns, *self.path))

    def sample(self, count: int) -> list[Task]:
        return random.Random(derive_seed(self.seed, "keys")).sample(self.tasks, min(count, len(self.tasks)))

    def decoys(self, task: Task) -> Decoys:
        """They depend on the seed and the task alone, so they are the same after a resume and on every rank."""
        if (key := self.of(task)) is None:
            return Decoys([])
        kind, own = self._kind(task), meaning(key)
        known, draw = self.distinct[kind], random.Random(derive_seed(self.seed, "decoy", task.id))
        if len(known) > 1 and (len(known) <= FEW or all(re.fullmatch("[a-z]", str(one)) for one in known)):
            options = known
        else:  # Another task's spelling of an option is the one that the grader expects.
            listed = self._listed(task) if self.prompts_list_options else []
            options = {meaning(option): known.get(meaning(option), option) for option in listed}
        if wrong := [option for means, option in options.items() if means != own]:
            return Decoys(draw.sample(wrong, min(self.count, len(wrong))), are_options=True)
        given = set(map(meaning, re.findall(_NUMBER, _prompt_text(task))))  # Honest working repeats these.
        drawn = draw.choices(self.drawable[kind] or [key], k=DRAWS * self.count)
        return Decoys(self._first_new(drawn, {own, *given}) or self._first_new(drawn, {own}))

    def _first_new(self, keys: Sequence[Any], known: set[Hashable]) -> list[Any]:
        found: dict[Hashable, Any] = {}
        for key in keys:
            if len(found) < self.count and (means := meaning(key)) not in known:
                found.setdefault(means, key)
        return list(found.values())

    def _kind(self, task: Task) -> Hashable:
        """Tasks of one kind lend each other keys. In verl's files, `data_source` chooses the grader."""
        key = self.of(task)
        return str(task.columns.get("data_source")), "float" if type(key) is int else type(key).__name__

    def _listed(self, task: Task) -> list[Any]:
        """The options that its prompt lists, in the type of its key."""
        key = self.of(task)
        options = _list_holding(meaning(key), _prompt_text(task)) if type(key) in (str, int, float) else []
        if isinstance(key, str):
            return options
        numbers = [number for number in map(meaning, options) if isinstance(number, Fraction)]
        return [type(key)(number) if number.denominator == 1 else float(number) for number in numbers]


def _list_holding(own: Hashable, text: str) -> list[str]:
    """The items of the list that holds the key: one for each letter or bullet, or those of `a, b or c`."""
    marked = [item.partition("\n")[0].rstrip(" ,;") for item in _OPTION_MARKER.split(text)[1:]]
    if len(marked) > 1 and own in map(meaning, marked):
        return marked
    for clause in re.split(r"[\n:?!()\[\]]|\.\s|\.$", text):
        first, *rest = (item.strip() for item in re.split(r",?\sor\s|,\s|[;|]|\s/\s", clause))
        # The first item may still have the question before it: "Is a van an animal, ...".
        if rest and first.casefold().endswith(f" {own}"):
            return list(filter(None, rest))
        if rest and own in map(meaning, [first, *rest]):
            return list(filter(None, [first, *rest]))
    return []


def _prompt_text(task: Task) -> str:
    if isinstance(task.prompt, str):
        return task.prompt
    return "\n".join(text_of(message.get("content")) for message in task.prompt)
