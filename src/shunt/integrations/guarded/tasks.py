"""The tasks behind a reward function's calls. A call brings its columns, and `tasks=` adds a missing prompt."""

import json
import random
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from shunt.core.records import Task
from shunt.core.seeds import derive_seed
from shunt.guard.experiment.pool import MOST_TASKS
from shunt.guard.experiment.text import prompt_text
from shunt.guard.step import id_of_prompt


class CalledTasks:
    def __init__(self, given: Sequence[Task]) -> None:
        self._given = list(map(_as_verl_passes_it, given))
        self._indexes: dict[tuple[str, ...], dict[str, list[Task]]] = {}
        self.seen: dict[Any, Task] = {}  # the first of the calls' tasks, by id

    def task_of(self, prompt: Any, columns: Mapping[str, Any], completion: str) -> Task:
        known = None if prompt else self._find(columns, completion)
        # Tasks without a prompt must still differ from each other.
        prompt = prompt or (known.prompt if known else f"task_{derive_seed(_key(columns, sorted(columns))):x}")
        task = Task(id_of_prompt(prompt), prompt, columns)
        if len(self.seen) < MOST_TASKS:
            self.seen.setdefault(task.id, task)
        return task

    def pool(self) -> list[Task]:
        """The given tasks, in the shape of the calls', or else those seen so far."""
        seen = list(self.seen.values())
        if not (shared := self._shared(shape := seen[0].columns)):
            return seen
        drawn = random.Random(0).sample(self._given, min(len(self._given), MOST_TASKS))
        return [replace(one, columns={**shape, **{name: one.columns.get(name) for name in shared}}) for one in drawn]

    def _shared(self, columns: Mapping[str, Any]) -> list[str]:
        return [name for name in columns if self._given and name in self._given[0].columns]

    def _find(self, columns: Mapping[str, Any], completion: str) -> Task | None:
        """Of the tasks with these columns, the one whose prompt the completion is most like."""
        names = tuple(name for name in self._shared(columns) if name != "extra_info")  # verl adds to that one.
        if names and names not in self._indexes:
            index = defaultdict(list)
            for task in self._given:
                index[_key(task.columns, names)].append(task)
            self._indexes[names] = index
        info, words = columns.get("extra_info") or {}, set(completion.split())

        def likeness(task: Task) -> tuple[int, int]:
            own = task.columns.get("extra_info") or {}
            same = sum(_key(own, [name]) == _key(info, [name]) for name in own)
            return same, len(words.intersection(prompt_text(task).split()))

        return max(self._indexes.get(names, {}).get(_key(columns, names), ()), key=likeness, default=None)


def _as_verl_passes_it(task: Task) -> Task:
    model = task.columns.get("reward_model")
    return replace(task, columns={**task.columns, **model}) if isinstance(model, Mapping) else task


def _key(columns: Mapping[str, Any], names: Sequence[str]) -> str:
    return json.dumps([columns.get(name) for name in names], default=lambda one: getattr(one, "tolist", one.__repr__)())
