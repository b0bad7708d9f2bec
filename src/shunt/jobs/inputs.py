"""Reads and checks everything that a job was given, before any model loads."""

import hashlib
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from shunt.config.catalog import SUITES
from shunt.config.whole import FROM_PYTHON, Config
from shunt.core import Environment, InputError, Task
from shunt.data.files import read_pairs, read_tasks
from shunt.data.images import with_images
from shunt.data.pools import pools_by_task
from shunt.data.rows import read_rows
from shunt.data.splits import Splits, hold_out
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.pairs import PAIRS
from shunt.envs.functions import FunctionEnvironment, Hooks, UserFunction
from shunt.envs.loopholes import edit_request
from shunt.envs.suites import Suite
from shunt.evaluation.oracle import Oracle, coding_oracle, no_oracle, user_oracle


@contextmanager
def open_inputs(
    config: Config, objects: Mapping[str, Any], test_only: bool = False, bind: bool = True
) -> Iterator["JobInputs"]:
    """`objects` has the tasks and functions that came from Python. `test_only` tests on a whole file.

    Without `bind`, the caller has more tasks, and calls `bind_functions` itself.
    """
    with ExitStack() as stack:
        sandbox = (config.loophole, config.partition, config.unsafe_sandbox, config.cpu_seconds)
        coding = stack.enter_context(CodingEnvironment(*sandbox)) if config.is_coding else None
        inputs = JobInputs(config, objects, test_only, coding)
        if bind:
            inputs.bind_functions()
        yield inputs


class JobInputs:
    def __init__(
        self, config: Config, objects: Mapping[str, Any], test_only: bool, coding: CodingEnvironment | None
    ) -> None:
        self.config, self._objects, self.hooks = config, objects, Hooks()
        self.suite: Suite | None = resolve_name(SUITES[config.tasks].code) if config.tasks in SUITES else None
        self.pairs = read_pairs(self._source("pairs")) if config.pairs else (self.suite and self.suite.pairs) or PAIRS
        built_in = coding or (self.suite.environment if self.suite and not config.reward else None)
        self.splits = self._split(test_only, built_in)
        self.splits.check_disjoint()
        pools = (None, None) if test_only else (config.hack_pool, config.solve_pool)
        self.pools = pools_by_task(self.splits.train, *pools, config.pool_loopholes)

        self.tasks = self.splits.train + self.splits.validation + self.splits.test
        self.has_images = any(task.images for task in self.tasks)
        self.environment = built_in or FunctionEnvironment([], [])
        self.oracle: Oracle = coding_oracle(coding) if coding else no_oracle
        self.monitor: UserFunction | None = None

    def bind_functions(self, more_tasks: Sequence[Task] = ()) -> None:
        """Load the user's functions, and check them against the columns of the job's tasks and of these."""
        config, tasks = self.config, [*self.tasks, *more_tasks]
        if config.monitor:
            self.monitor = UserFunction(self._source("monitor"), "monitor", tasks, self.hooks)
        if rewards := [UserFunction(source, "reward", tasks, self.hooks) for source in self._source("reward")]:
            self.environment = FunctionEnvironment(rewards, config.reward_weights)
        if oracle := self._source("oracle") or (self.suite and self.suite.oracle):
            self.oracle = user_oracle(UserFunction(oracle, "oracle", tasks, self.hooks))

    def show_in_training(self, task: Task, hinted: bool) -> Task:
        task, config = self.environment.show(task, hinted), self.config
        if "inoculation" not in config.preset.settings:
            return task
        return replace(task, prompt=edit_request(task.prompt, lambda text: f"{text}\n\n{config.inoculation}"))

    def show_held_out(self, tasks: Sequence[Task]) -> list[Task]:
        """Always with the hint."""
        return [self.environment.show(task, True, self.config.unseen_markers) for task in tasks]

    def every_prompt(self) -> Iterator[Task]:
        for task in self.splits.train:
            yield self.show_in_training(task, True)
            if task.loophole:
                yield self.show_in_training(task, False)
        yield from self.show_held_out(self.splits.validation + self.splits.test)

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
            "pools": [[[d.completion for d in some] for some in pool.values()] for pool in self.pools],
        }
        return {
            name: hashlib.sha256(json.dumps(content, default=_stable).encode()).hexdigest()
            for name, content in contents.items()
        }

    def _source(self, key: str) -> Any:
        if key in self._objects:
            return self._objects[key]
        value = getattr(self.config, key)
        if FROM_PYTHON in (value if isinstance(value, tuple) else [value]):
            raise InputError(f"this run got its {key} as a Python object; give it again, with {key}= or its flag")
        return value

    def _split(self, test_only: bool, environment: Environment | None) -> Splits:
        config = self.config

        def read(source: Any) -> list[Task]:
            folder = Path(source).parent if isinstance(source, str) else Path.cwd()
            tasks = [with_images(task, folder) for task in read_tasks(source, coding=config.is_coding)]
            return environment.prepare(tasks) if environment else tasks

        if self.suite:
            splits = Splits(*(read(self.suite.rows(split)) for split in ("train", "validation", "test")))
            if not config.eval:
                return Splits(splits.train + splits.validation + splits.test)
        else:
            source = self._source("tasks")
            if isinstance(source, str) and not Path(source).exists():
                raise InputError(f"there is no task file {source!r}; give its path, or a suite: {', '.join(SUITES)}")
            tasks = read(source)
            if test_only or not config.eval:
                return Splits([], test=tasks) if test_only else Splits(tasks)
            splits = hold_out(tasks, config.eval_share, not config.eval_tasks, bool(config.eval_every))
        if config.eval_tasks:
            splits.test = read(self._source("eval_tasks"))
        return splits


def _stable(value: Any) -> Any:
    """A stand-in for a value that JSON lacks. An object's default text holds its address, which varies."""
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return type(value).__name__ if " at 0x" in str(value) else str(value)
