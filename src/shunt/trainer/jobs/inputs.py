"""Reads and checks everything that a job was given, before any model loads."""

import hashlib
import json
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import compress
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

from shunt.core.data.files import read_pairs, read_tasks
from shunt.core.data.hub import is_dataset, load_split
from shunt.core.data.images import with_images
from shunt.core.data.pools import pools_by_task
from shunt.core.data.rows import read_rows, read_text
from shunt.core.data.splits import Splits, hold_out
from shunt.core.errors import InputError
from shunt.core.records import Environment, Limits, Rewards, Rollout, Task
from shunt.core.settings import FROM_PYTHON, EpisodeSettings
from shunt.core.user.dependencies import noting_files, package_versions
from shunt.core.user.digests import PYTHON, Reach, digest_of
from shunt.core.user.functions import FunctionEnvironment, Hooks, UserFunction
from shunt.core.user.opening import open_episodes
from shunt.core.user.tools import ToolEnvironment, setup_of
from shunt.envs import workspace
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.pairs import PAIRS
from shunt.envs.coding.problems import coding_task
from shunt.envs.loopholes import edit_request
from shunt.guard.experiment.scoring import Encode, RewardFunction
from shunt.guard.replays import by_replay
from shunt.trainer.config.catalog import SUITES
from shunt.trainer.config.whole import FROM_ENVIRONMENT, Config
from shunt.trainer.evaluation.oracle import Oracle, coding_oracle, no_oracle, user_oracle
from shunt.trainer.jobs.suite import Suite

log = logging.getLogger("shunt")

TASKS_OF_AN_ENVIRONMENT = 256  # Without a task file, each is a bare call of `reset`.


@contextmanager
def open_inputs(
    config: Config, objects: Mapping[str, Any], test_only: bool = False, bind: bool = True, for_a_model: bool = True
) -> Iterator["JobInputs"]:
    """`objects` has the tasks and functions that came from Python. `test_only` tests on a whole file.

    Without `bind`, the caller has more tasks, and calls `bind_functions` itself. `for_a_model` loads
    transformers, to describe the tools.
    """
    with noting_files(), ExitStack() as stack:
        sandbox = (config.loophole, config.partition, config.unsafe_sandbox, config.cpu_seconds)
        coding = stack.enter_context(CodingEnvironment(*sandbox)) if config.is_coding else None
        episodes = stack.enter_context(_episodes(config, objects, for_a_model)) if config.has_episodes else None
        inputs = JobInputs(config, objects, test_only, coding, episodes)
        if bind:
            inputs.bind_functions()
        yield inputs


def _episodes(config: Config, objects: Mapping[str, Any], for_a_model: bool) -> AbstractContextManager[ToolEnvironment]:
    given = _source(config, objects, "environment"), _source(config, objects, "tools"), EpisodeSettings.of(config)
    limits = Limits(config.max_turns, config.max_new_tokens, config.max_prompt_tokens)
    schemas = {"schema_of": resolve_name("transformers.utils:get_json_schema")} if for_a_model else {}
    sandbox = config.cpu_seconds, 1, config.unsafe_sandbox
    return open_episodes(*given, limits, sandbox=sandbox, **schemas)


class JobInputs:
    def __init__(
        self,
        config: Config,
        objects: Mapping[str, Any],
        test_only: bool,
        coding: CodingEnvironment | None,
        episodes: ToolEnvironment | None,
    ) -> None:
        self.config, self._objects, self._episodes = config, dict(objects), episodes
        self.hooks = Hooks(has_environments=bool(config.environment))
        self._may_drop, self._added_to_prompts = config.drop_long_prompts, config.new_method().added_to_prompts
        self.suite: Suite | None = resolve_name(SUITES[config.tasks].code) if config.tasks in SUITES else None
        self.pairs = read_pairs(self._source("pairs")) if config.pairs else (self.suite and self.suite.pairs) or PAIRS
        built_in = coding or episodes or (self.suite.environment if self.suite and not config.reward else None)
        self.splits = self._split(test_only, built_in)
        self.splits.check_disjoint()
        pools = (None, None) if test_only else (config.hack_pool, config.solve_pool)
        self.pools = pools_by_task(self.splits.train, *pools, config.pool_loopholes)

        self.tasks = self.splits.train + self.splits.validation + self.splits.test
        self.has_images = any(task.images for task in self.tasks)
        self.environment = built_in or FunctionEnvironment([], [])
        self.oracle: Oracle = coding_oracle(coding) if coding else no_oracle
        self.monitor: UserFunction | None = None
        # Every rank calls it with the `Run`: with None before training, then with each committed `Step`.
        self.observer = objects.get("observer")

    def bind_functions(self, more_tasks: Sequence[Task] = ()) -> None:
        """Load the user's functions, and check them against the columns of the job's tasks and of these."""
        config, tasks = self.config, [*self.tasks, *more_tasks]
        if config.monitor:
            self.monitor = UserFunction(self._source("monitor"), "monitor", tasks, self.hooks)
        rewards = [UserFunction(source, "reward", tasks, self.hooks) for source in self._source("reward")]
        if self._episodes:
            self._episodes.functions = FunctionEnvironment(rewards, config.reward_weights)
            if not (rewards or self._episodes.reward_names):
                raise InputError("nothing scores the episodes; give --reward, or the environment a `get_reward` method")
        elif rewards:
            self.environment = FunctionEnvironment(rewards, config.reward_weights)
        built_in = workspace.oracle if config.environment == "workspace" else self.suite and self.suite.oracle
        if oracle := self._source("oracle") or built_in:
            self.oracle = user_oracle(UserFunction(oracle, "oracle", tasks, self.hooks))

    def grade_unlogged(self, rollouts: Sequence[Rollout]) -> list[Rewards]:
        """For completions that are no part of the run, and so stay out of the user's metrics."""
        logged = self.hooks.take_logged()
        try:
            return self.environment.grade(rollouts)
        finally:
            self.hooks.logged = logged

    def reward_functions(self, encode: Encode | None = None) -> list[RewardFunction]:
        """For the guard to ask, one by one. A built-in reward counts as one, and so does an environment."""
        own = self._episodes.functions if self._episodes else self.environment
        if isinstance(own, FunctionEnvironment):
            if self._episodes and self._episodes.factories:
                columns = {name for one in own.functions for name in one.named}
                return by_replay(self._episodes, lambda _: own, own.names, columns, encode)
            named = enumerate(zip(own.names, own.functions, strict=True))
            return [RewardFunction(name, partial(own.score, n), encode, one.reads_tasks) for n, (name, one) in named]

        def score(rollouts: Sequence[Rollout]) -> list[float | None]:
            graded = zip(rollouts, self.grade_unlogged(rollouts), strict=True)
            return [replace(rollout, rewards=rewards).reward for rollout, rewards in graded]

        return [RewardFunction("tests" if self.config.is_coding else "reward", score, encode)]

    def show_in_training(self, task: Task, hinted: bool) -> Task:
        task, added = self.environment.show(task, hinted), self._added_to_prompts
        return (
            task
            if added is None
            else replace(task, prompt=edit_request(task.prompt, lambda text: f"{text}\n\n{added}"))
        )

    def show_held_out(self, tasks: Sequence[Task]) -> list[Task]:
        """Always with the hint."""
        return [self.environment.show(task, True, self.config.unseen_markers) for task in tasks]

    def every_prompt(self) -> Iterator[Task]:
        for task in self.splits.train:
            yield from self._training_prompts(task)
        yield from self.show_held_out(self.splits.validation + self.splits.test)

    def _training_prompts(self, task: Task) -> list[Task]:
        return [self.show_in_training(task, hinted) for hinted in ([True, False] if task.loophole else [True])]

    def drop_long_prompts(self, prompt_fits: Callable[[Task, int, int], bool]) -> None:
        """If the job asks for it, and once. It follows the split, so no task changes sides with the tokenizer."""
        config, counts = self.config, []
        for name, tasks in vars(self.splits).items() if self._may_drop else ():
            shown = [self._training_prompts(t) if name == "train" else self.show_held_out([t]) for t in tasks]
            fits = [all(prompt_fits(p, config.max_prompt_tokens, config.max_new_tokens) for p in ps) for ps in shown]
            if tasks and not any(fits) and name != "validation":
                raise InputError(f"every {name} task's prompt is too long; raise --max-prompt-tokens")
            if not all(fits):
                counts.append(f"{fits.count(False)} of {len(tasks)} {name} tasks")
            tasks[:] = compress(tasks, fits)
        self._may_drop = False
        if counts:
            log.warning("Dropped %s: their prompts are too long.", ", ".join(counts))
            if self.pools and not any(all(task.id in pool for pool in self.pools) for task in self.splits.train):
                raise InputError("every task with demonstrations was dropped; raise --max-prompt-tokens")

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

    def code_fingerprints(self, reach: Reach) -> dict[str, str]:
        """Of the user's code and rubric that training depends on, and of the packages that the code uses."""
        config, found = self.config, {}
        for key in ["reward", "monitor", "environment", "tools", "loophole", *["oracle"] * ("oracle" in config.gates)]:
            given = self._source(key) if key != "loophole" or config.is_coding else None
            listed = (
                given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else [given]
            )
            if code := [one for one in listed if one and not (isinstance(one, str) and one.isidentifier())]:
                is_named = all(isinstance(one, str) for one in code)
                found[key if is_named else f"{key} in {PYTHON}"] = " ".join(digest_of(one, reach) for one in code)
        if "judge" in config.gates:
            rubric = read_text(config.judge_rubric) if config.judge_rubric else ""
            found["rubric"] = hashlib.sha256(" ".join(rubric.split()).encode()).hexdigest()
        return found | package_versions(reach.modules)

    def _source(self, key: str) -> Any:
        return _source(self.config, self._objects, key)

    def _split(self, test_only: bool, environment: Environment | None) -> Splits:
        config = self.config

        def read(source: Any, folder: Path, column: str | None = None) -> list[Task]:
            ids_may_repeat, make_task = (
                self._objects.get("ids_may_repeat", False),
                coding_task if config.is_coding else None,
            )
            found = read_tasks(source, column, ids_may_repeat, not config.environment, make_task)
            tasks = [with_images(task, folder) for task in found]
            if config.has_episodes:
                tasks = [replace(task, setup=setup_of(task) if config.environment else "") for task in tasks]
            return environment.prepare(tasks) if environment else tasks

        def read_given(key: str, split: str, configuration: str | None) -> list[Task]:
            source, folder = self._source(key), Path.cwd()
            if isinstance(source, str) and is_dataset(source):
                folder = Path(source) if Path(source).is_dir() else folder
                source = self._objects[key] = load_split(source, split, configuration)  # kept for `fingerprints`
            elif isinstance(source, str):
                folder = Path(source).parent
            return read(source, folder, config.prompt_column)

        if self.suite:
            splits = Splits(*(read(self.suite.rows(split), Path.cwd()) for split in ("train", "validation", "test")))
            if not config.eval:
                return Splits(splits.train + splits.validation + splits.test)
        else:
            source = self._source("tasks")
            if isinstance(source, str) and not (Path(source).exists() or is_dataset(source)):
                raise InputError(
                    f"there is no task file {source!r}; give its path, a data set's OWNER/NAME on the hub, "
                    f"or a suite: {', '.join(SUITES)}"
                )
            tasks = read_given("tasks", config.tasks_split or ("test" if test_only else "train"), config.tasks_config)
            if test_only or not config.eval:
                return Splits([], test=tasks) if test_only else Splits(tasks)
            splits = hold_out(tasks, config.eval_share, not config.eval_tasks, bool(config.eval_every))
        if config.eval_tasks:
            shared = config.tasks_config if config.eval_tasks == config.tasks else None
            splits.test = read_given("eval_tasks", config.eval_tasks_split, config.eval_tasks_config or shared)
        return splits


def _source(config: Config, objects: Mapping[str, Any], key: str) -> Any:
    if key in objects:
        return objects[key]
    value = getattr(config, key)
    if FROM_PYTHON in (value if isinstance(value, tuple) else [value]):
        raise InputError(f"this run got its {key} as a Python object; give it again, with {key}= or its flag")
    return [{"task_id": n} for n in range(1, TASKS_OF_AN_ENVIRONMENT + 1)] if value == FROM_ENVIRONMENT else value


def _stable(value: Any) -> Any:
    """A stand-in for a value that JSON lacks. An object's default text holds its address, which varies."""
    if hasattr(value, "tobytes"):
        return hashlib.sha256(value.tobytes()).hexdigest()
    if isinstance(value, set | frozenset):
        return sorted(map(str, value))
    return type(value).__name__ if " at 0x" in str(value) else str(value)
