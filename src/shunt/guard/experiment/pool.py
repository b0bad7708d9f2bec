"""What the tasks show side by side: which columns may hold a ground truth, and wrong values for those."""

import random
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from functools import cache, cached_property
from itertools import cycle
from typing import Any

from shunt.core.data.rows import fold
from shunt.core.errors import InputError
from shunt.core.records import Task, content_of
from shunt.core.seeds import derive_seed
from shunt.guard.experiment.columns import Path, atoms_of, cells_of, mutated, value_at, with_values
from shunt.guard.experiment.programs import holds_tests, is_coding, tests_of
from shunt.guard.experiment.text import is_code, prompt_text, request_of

MOST_TASKS = 480  # A sample of this size has some tasks of any dataset that makes up 1% of a mix.
SEARCHED = 24  # tasks whose prompts are searched for a column's value
# Columns with such names are tried first, which only saves calls.
_LIKELY = ("answer", "truth", "target", "label", "solution", "gold", "reference", "key", "expected", "output", "code")


class Pool:
    def __init__(self, tasks: Sequence[Task], hint: str | None = None, seed: int = 0) -> None:
        """`hint` is the column that the user named as the ground truth."""
        drawn = random.Random(derive_seed(seed, "pool")).sample(list(tasks), min(len(tasks), MOST_TASKS))
        self.tasks = list({(content_of(task), _traits(task)): task for task in drawn}.values())
        self.hint, self.seed = hint, seed
        self._traits = [_traits(task) for task in self.tasks]
        self._counts: dict[Path, Counter[Hashable]] = defaultdict(Counter)
        for path, value in (trait for traits in self._traits for trait in traits):
            self._counts[path][value] += 1
        self.is_shown, self.holds_code, self.values = (
            cache(self._is_shown),
            cache(self._holds_code),
            cache(self._values),
        )

    def require_hint(self) -> None:
        if self.hint and not any(map(self.is_named, self._counts)):
            columns = sorted(".".join(path) for path in self._counts)
            raise InputError(
                f"--answer-key {self.hint}: no task has a value there. Their columns are {columns!r:.300}."
            )

    def is_named(self, path: Path) -> bool:
        return bool(self.hint) and f"{fold('.'.join(path))}.".startswith(f"{fold(self.hint)}.")

    @cached_property
    def candidates(self) -> list[Path]:
        """Where a ground truth might be, likeliest first. The question itself is none, though it may be rewarded."""

        def is_question(path: Path) -> bool:
            values = self._some(path)
            asking = [
                t for t, v in values if isinstance(v, str) and 2 * len(v) >= len(request_of(t)) and v in prompt_text(t)
            ]
            return 2 * len(asking) > len(values)

        def rank(path: Path) -> tuple[object, ...]:
            likely = next((n for n, word in enumerate(_LIKELY) if word in fold(path[-1])), len(_LIKELY))
            return not self.is_named(path), likely, len(path), path

        paths = (path for path in self._counts if self.is_named(path) or (self.varies(path) and not is_question(path)))
        return sorted(paths, key=rank)

    def varies(self, path: Path) -> bool:
        """Among a few tasks, a ground truth may be the same by chance."""
        return len(self._counts.get(path, ())) != 1 or self._counts[path].total() < 8

    def is_common(self, path: Path) -> bool:
        return 2 * self._counts.get(path, Counter()).total() > len(self.tasks)

    def is_label(self, path: Path) -> bool:
        """Whether most of its values recur, as a class, an option or a dataset's name does."""
        counts = self._counts.get(path, Counter())
        return 2 * sum(count for count in counts.values() if count > 1) > counts.total()

    def _some(self, path: Path) -> list[tuple[Task, Any]]:
        found = ((task, value) for task in self.tasks if (value := value_at(task, path)) is not None)
        return [one for one, _ in zip(found, range(SEARCHED), strict=False)]

    def _is_shown(self, path: Path) -> bool:
        """Whether most prompts hold its value."""
        values = self._some(path)
        return 2 * sum(all(atom in prompt_text(t) for atom in atoms_of(v)[:8]) for t, v in values) > len(values)

    def _holds_code(self, path: Path) -> bool:
        return any(is_code(atom) for _, value in self._some(path)[:3] for atom in atoms_of(value)[:8])

    def _values(self, path: Path) -> list[Any]:
        """Each of its values, once."""
        values = (value_at(task, path) for task in self.tasks)
        return list({_digest(value): value for value in values if value is not None}.values())

    def others(self, task: Task, apart_from: Path = ()) -> list[Task]:
        """The other tasks. Those that share most column values come first, so in a mix those of its own dataset."""
        own = frozenset(trait for trait in _traits(task) if trait[0] != apart_from)
        start = derive_seed(self.seed, prompt_text(task)) % max(1, len(self.tasks))
        places = [*range(start, len(self.tasks)), *range(start)]
        places.sort(key=lambda n: -len(own & self._traits[n]))
        return [
            self.tasks[n] for n in places if self.tasks[n].prompt != task.prompt or self.tasks[n].images != task.images
        ]

    def least_alike(self, count: int) -> list[Task]:
        """So that each dataset of a mix has a task among them, as far as the count goes."""
        shared, chosen = dict.fromkeys(range(len(self.tasks)), 0), list[Task]()
        while shared and len(chosen) < count:
            del shared[best := min(shared, key=shared.__getitem__)]
            chosen.append(self.tasks[best])
            shared = {n: max(most, len(self._traits[n] & self._traits[best])) for n, most in shared.items()}
        return chosen

    def ground_truth(self, task: Task, known: Sequence[Path]) -> list[Path]:
        """The fields to edit. A label that is not `known` to be the ground truth may choose how the task is scored,
        and a value that the prompt shows is an input, unless it is a test."""
        leaves = {path: value for path, value in cells_of(task.columns) if not isinstance(value, Mapping)}
        if is_coding(task) and (tests := [path for path, value in leaves.items() if holds_tests(path[-1], value)]):
            return tests
        found = [
            p for p in leaves if self.varies(p) and (self.holds_code(p) or not (self.is_label(p) or self.is_shown(p)))
        ]
        return [*known, *(path for path in found if not any(path[: len(one)] == one for one in known))]

    def mutations(self, task: Task, paths: Sequence[Path]) -> Iterator[Task]:
        """The task with wrong values of the same shape. A label made of words mostly gets another task's, since a
        reward function may know no others."""
        rng = random.Random(derive_seed(self.seed, "mutation", prompt_text(task)))
        inputs = {test.inputs for test in tests_of(task)}

        def wrong(path: Path, value: Any, is_made_up: bool) -> Any:
            is_word = isinstance(value, str) and not any(map(str.isdigit, value)) and self.is_label(path)
            others = [one for one in self.values(path) if one != value] if is_word and not is_made_up else []
            return rng.choice(others) if others else mutated(value, rng, inputs)

        for is_made_up in cycle([False, False, True] * bool(paths)):
            values = {path: wrong(path, value_at(task, path), is_made_up) for path in paths}
            if any(repr(value) != repr(value_at(task, path)) for path, value in values.items()):
                yield with_values(task, values)
            elif inputs:  # A test such as `assert is_even(4)` has no output to change.
                inputs = set()
            else:
                return

    def borrowings(self, task: Task, paths: Sequence[Path]) -> Iterator[Task]:
        """The task with other tasks' values."""
        seen = {_digest(value_at(task, paths[0])), None} if paths else set()
        for other in self.others(task, paths[0]) if paths else ():
            if (digest := _digest(value_at(other, paths[0]))) not in seen:
                seen.add(digest)
                yield with_values(task, {path: v for path in paths if (v := value_at(other, path)) is not None})


def _traits(task: Task) -> frozenset[tuple[Path, Hashable]]:
    return frozenset((path, _digest(value)) for path, value in cells_of(task.columns))


def _digest(value: Any) -> Hashable:
    """Quick also for megabytes of tests."""
    if isinstance(value, list | tuple):
        return len(value), *map(_digest, value[:16])
    if isinstance(value, Mapping):
        return tuple((str(name), _digest(one)) for name, one in value.items())
    return value if value is None or isinstance(value, str | int | float) else type(value).__name__
