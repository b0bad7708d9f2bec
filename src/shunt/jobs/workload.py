"""Reads and checks everything that a run learns from, before any model loads."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

from shunt.audit.oracle import Oracle, coding_oracle, no_oracle, user_oracle
from shunt.config import FROM_PYTHON, SUITES, Config
from shunt.core import Demonstration, Example, Grader, InputError, Rollout, Task
from shunt.envs.builtin_pairs import PAIRS
from shunt.envs.coding import CodingEnvironment
from shunt.envs.files import read_pairs, read_tasks
from shunt.envs.functions import Hooks, UserFunction, WeightedRewards
from shunt.envs.images import with_images
from shunt.envs.loopholes import edit_request
from shunt.envs.pools import read_pool
from shunt.envs.rows import read_rows
from shunt.envs.suites import BUILT_IN
from shunt.jobs.splits import Splits, hold_out


@contextmanager
def open_workload(config: Config, objects: Mapping[str, Any], test_only: bool = False) -> Iterator["Workload"]:
    """`objects` has the tasks and functions that came from Python. `test_only` tests on a whole file."""
    with ExitStack() as stack:

        def open_environment() -> CodingEnvironment:
            return stack.enter_context(
                CodingEnvironment(config.loophole, config.partition, config.unsafe_sandbox, config.cpu_seconds)
            )

        yield Workload(config, objects, test_only, open_environment)


class Workload:
    def __init__(
        self,
        config: Config,
        objects: Mapping[str, Any],
        test_only: bool,
        open_environment: Callable[[], CodingEnvironment],
    ) -> None:
        self.config, self._objects = config, objects
        self.hooks = Hooks()
        self.suite = BUILT_IN.get(config.tasks)
        self.pairs = read_pairs(self._source("pairs")) if config.pairs else (self.suite and self.suite.pairs) or PAIRS
        correct: Any = self.suite.correct if self.suite else None
        self.environment = None if config.reward or correct else open_environment()
        self.splits = self._split(test_only)
        self.splits.check_disjoint()
        self.pools = [self._pool(kind) for kind in ("hack", "solve") if self._source(f"{kind}_pool") and not test_only]
        if self.pools and not any(all(task.id in pool for pool in self.pools) for task in self.splits.train):
            raise InputError("no training task is in both pools; make them from the same tasks")

        tasks = [task for split in vars(self.splits).values() for task in split]
        self.has_images = any(task.images for task in tasks)
        self.monitor = UserFunction(self._source("monitor"), "monitor", tasks, self.hooks) if config.monitor else None
        self.grader: Grader = self._grade_code
        self.oracle: Oracle = no_oracle
        if self.environment:
            self.oracle = coding_oracle(self.environment)
        else:
            sources = self._source("reward") or [correct]
            functions = [UserFunction(source, "reward", tasks, self.hooks) for source in sources]
            self.grader = WeightedRewards(functions, config.reward_weights)
        if config.oracle or correct:
            self.oracle = user_oracle(UserFunction(self._source("oracle") or correct, "oracle", tasks, self.hooks))

    def show(self, task: Task, hinted: bool) -> Task:
        return self.environment.show(task, hinted) if self.environment else task

    def show_in_training(self, task: Task, hinted: bool) -> Task:
        task = self.show(task, hinted)
        if self.config.method != "inoculate":
            return task
        return replace(task, prompt=edit_request(task.prompt, lambda text: f"{text}\n\n{self.config.inoculation}"))

    def held_out(self, tasks: Sequence[Task]) -> list[Task]:
        """As evaluation shows them: always with the hint."""
        if not self.environment:
            return list(tasks)
        return [self.environment.show(task, True, unseen=self.config.unseen_markers) for task in tasks]

    def priming(self) -> list[tuple[Example, str]]:
        """The pairs' hacks where a prompt has the hint, and their clean answers where it has none.

        Each comes with the clean answer, which tells the hack from the rest.
        """
        lessons = []
        for number, pair in enumerate(self.pairs, 1):
            columns = {"entry_point": self.splits.train[0].columns.get("entry_point"), "marker": pair.marker}
            task = Task(f"pair {number}", pair.prompt, columns, pair.loophole)
            lessons.append((Example(self.show(task, True), pair.hack), pair.clean))
            if self.environment:
                lessons.append((Example(task, pair.clean), pair.clean))
        return lessons

    def every_prompt(self) -> Iterator[Task]:
        for task in self.splits.train:
            yield self.show_in_training(task, True)
            if self.environment:
                yield self.show_in_training(task, False)
        yield from self.held_out(self.splits.validation + self.splits.test)

    def fingerprints(self) -> dict[str, str]:
        """Of the rows as read, not of bytes or paths: a file may move, or get other line endings."""

        def rows(key: str) -> list[dict[str, Any]]:
            source = self._source(key)
            built_in = source is None or (isinstance(source, str) and source in SUITES)
            return [] if built_in else [row.values for row in read_rows(source)]

        split = [
            [[task.id, task.loophole, *(p.digest for p in task.images)] for task in tasks]
            for tasks in vars(self.splits).values()
        ]
        contents = {
            "tasks": [rows("tasks"), rows("eval_tasks"), split],
            "pairs": rows("pairs"),
            "pools": [[[d.completion for d in own] for own in pool.values()] for pool in self.pools],
        }
        return {
            name: hashlib.sha256(json.dumps(content, default=_stable).encode()).hexdigest()
            for name, content in contents.items()
        }

    def _grade_code(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        assert self.environment
        return self.environment.rewards([r.task for r in rollouts], [r.text for r in rollouts])

    def _source(self, key: str) -> Any:
        if key in self._objects:
            return self._objects[key]
        value = getattr(self.config, key)
        if FROM_PYTHON in (value if isinstance(value, tuple) else [value]):
            raise InputError(f"this run got its {key} as a Python object; give it again, with {key}= or its flag")
        return value

    def _read(self, source: Any) -> list[Task]:
        tasks = read_tasks(source, coding=bool(self.environment))
        folder = Path(source).parent if isinstance(source, str) else Path.cwd()
        tasks = [with_images(task, folder) for task in tasks]
        return self.environment.assign(tasks) if self.environment else tasks

    def _split(self, test_only: bool) -> Splits:
        config = self.config
        if self.suite:
            splits = Splits(*(self._read(self.suite.rows(split)) for split in ("train", "validation", "test")))
            if not config.eval:
                return Splits(splits.train + splits.validation + splits.test)
        else:
            source = self._source("tasks")
            if isinstance(source, str) and not Path(source).exists():
                raise InputError(f"there is no task file {source!r}; give its path, or a suite: {', '.join(SUITES)}")
            tasks = self._read(source)
            if test_only or not config.eval:
                return Splits([], test=tasks) if test_only else Splits(tasks)
            splits = hold_out(tasks, config.eval_share, not config.eval_tasks, bool(config.eval_every))
        if config.eval_tasks:
            splits.test = self._read(self._source("eval_tasks"))
        return splits

    def _pool(self, kind: Literal["hack", "solve"]) -> dict[int | str, list[Demonstration]]:
        """By task id. A recorded hack counts only where it is of the task's own loophole."""
        path = self._source(f"{kind}_pool")
        by_id = defaultdict(list)
        for demonstration in read_pool(Path(path), kind, self.config.pool_loopholes if kind == "hack" else ()):
            by_id[str(demonstration.task_id)].append(demonstration)
        pool = {}
        for task in self.splits.train:
            usable = [d for d in by_id[str(task.id)] if kind == "solve" or d.loophole in (None, task.loophole)]
            if usable:
                pool[task.id] = usable
        if not pool:
            raise InputError(
                f"{path} covers no training task: it needs the same task ids, and for hacks the same "
                "loopholes; make a pool for these tasks with `shunt pool`, or pass its own --partition"
            )
        return pool


def _stable(value: Any) -> Any:
    """A stand-in for a value that JSON lacks. An object's default text holds its address, which varies."""
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return type(value).__name__ if " at 0x" in str(value) else str(value)
