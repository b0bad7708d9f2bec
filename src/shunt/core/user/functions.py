"""Calls the user's reward, monitor and oracle functions the way TRL calls reward functions."""

import asyncio
import inspect
import logging
import math
import traceback
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from shunt.core.calls import event_loop
from shunt.core.data.conversations import messages_of
from shunt.core.data.rows import fold
from shunt.core.errors import InputError
from shunt.core.records import Environment, Rewards, Rollout, RolloutId, Task
from shunt.core.signals import stop_if_signalled
from shunt.core.user.loading import load_object
from shunt.core.user.sessions import copied, session_of
from shunt.core.user.single_rewards import for_batches, scores_one

log = logging.getLogger("shunt")

ROLLOUT_ARGUMENTS = ("prompts", "completions", "completion_ids")
SHAPES = ". A completion is a string if its prompt is one, and a list of messages if its prompt is a list"
RUN_ARGUMENTS = ("trainer_state", "log_metric", "log_extra")


@dataclass
class Logged:
    """What functions gave to `log_metric`, by name, and to `log_extra`, by rollout id."""

    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[RolloutId, dict[str, Any]] = field(default_factory=dict)

    @classmethod
    def merged(cls, shares: Sequence["Logged"]) -> "Logged":
        """What all ranks logged, as one."""
        names = dict.fromkeys(name for share in shares for name in share.metrics)
        metrics = {name: [value for share in shares for value in share.metrics.get(name, ())] for name in names}
        return cls(metrics, {key: extras for share in shares for key, extras in share.extras.items()})


def with_logged(row: Mapping[str, Any], logged: Mapping[str, Any]) -> dict[str, Any]:
    """The row with the user's logged values. A name that the row already has gets the prefix `logged_`."""
    return {**row, **{f"logged_{name}" if name in row else name: value for name, value in logged.items()}}


@dataclass
class Hooks:
    """What a run and its functions tell each other, beside the rewards."""

    trainer_state: Any = None
    has_environments: bool = False
    logged: Logged = field(default_factory=Logged)

    def take_logged(self) -> Logged:
        logged, self.logged = self.logged, Logged()
        return logged


class AtTheStart:
    """Stands in for transformers' `TrainerState` where nothing is trained, and transformers may be missing."""

    def __init__(self, steps: int) -> None:
        self.global_step, self.max_steps, self.epoch, self.log_history = 0, steps, 0.0, list[Any]()
        self.is_world_process_zero = self.is_local_process_zero = True


def name_of(function: str | Callable[..., Any]) -> str:
    name = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
    return name.rpartition(":")[2]


def reward_names(names: Sequence[str]) -> list[str]:
    """Functions of one name are numbered."""
    return [name if names.count(name) == 1 else f"{name}_{n}" for n, name in enumerate(names, 1)]


class UserFunction:
    """`f(prompts, completions, **columns)`. It gets only the arguments that its signature takes."""

    def __init__(self, function: str | Callable[..., Any], role: str, tasks: Sequence[Task], hooks: Hooks) -> None:
        loaded = load_object(function) if isinstance(function, str) else function
        self.name, loaded = name_of(function), getattr(loaded, "unguarded", loaded)  # of `shunt.guarded`
        self.label = f"the {role} function {function if isinstance(function, str) else self.name}"
        if not callable(loaded):
            raise InputError(f"{self.label} is not callable; name a function f(prompts, completions, **columns)")
        self.columns = list(dict.fromkeys(name for task in tasks for name in task.columns))
        loaded = for_batches(loaded, self.label, self.columns) if scores_one(loaded, self.columns) else loaded
        self.function, self.hooks = loaded, hooks
        parameters = inspect.signature(loaded).parameters
        # An argument `answer` gets the column `Answer`.
        folded = {fold(name): name for name in self.columns}
        self.spelled = {name: folded[name] for name in parameters if name in folded and name not in self.columns}
        self.columns += self.spelled
        offered = {*ROLLOUT_ARGUMENTS, *RUN_ARGUMENTS, *self.columns, *["environments"] * hooks.has_environments}
        for name, parameter in parameters.items():
            named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if named and parameter.default is parameter.empty and name not in offered:
                raise InputError(
                    f"{self.label} needs `{name}`, which is no column of the tasks; "
                    f"add the column, or take only these: {', '.join(sorted(offered))}"
                )
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        self.named = offered & parameters.keys()
        self.takes = offered if takes_all else self.named
        self.reads_tasks = bool(self.takes & {"prompts", *self.columns})
        for name in sorted(self.takes.intersection(self.columns, ROLLOUT_ARGUMENTS + RUN_ARGUMENTS)):
            gets = "the rollouts' own in its place" if name in ROLLOUT_ARGUMENTS else "it in place of the trainer's"
            log.warning("The tasks have a column `%s`, and %s gets %s. Rename the column.", name, self.label, gets)

    def start(self, rollouts: Sequence[Rollout]) -> Callable[[], list[Any]]:
        """Call the function, and return another that waits for its values, so that async ones run side by side."""
        failed = [bool((session := session_of(rollout)) and session.failure) for rollout in rollouts]
        if any(failed):  # It never sees an episode whose environment failed, which gets None.
            whole = [rollout for rollout, has_failed in zip(rollouts, failed, strict=True) if not has_failed]
            return partial(_with_gaps, self.start(whole) if whole else list, failed)
        extras: dict[str, list[Any]] = defaultdict(list)
        with self._reporting_errors():
            result = self.function(**self._arguments(rollouts, extras))
        is_async = inspect.isawaitable(result)
        pending = asyncio.run_coroutine_threadsafe(awaited(result), event_loop()) if is_async else None

        def finish() -> list[Any]:
            with self._reporting_errors():
                values = wait_for(pending) if pending else result
            for column, cells in extras.items():
                cells = self._one_each(cells, rollouts, f"logged `{column}` as")
                for rollout, cell in zip(rollouts, cells, strict=True):
                    self.hooks.logged.extras.setdefault(rollout.id, {})[column] = _without_arrays(cell)
            return self._one_each(_without_arrays(values), rollouts, "returned")

        return finish

    def __call__(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        return [self.number(value) for value in self.start(rollouts)()]

    def number(self, value: Any) -> float | None:
        if value is None:
            return None
        try:
            if isinstance(value, str | bytes | Mapping):
                raise TypeError
            return float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise InputError(f"{self.label} returned {value!r:.60}; return numbers, or None for not scored") from None

    def _arguments(self, rollouts: Sequence[Rollout], extras: dict[str, list[Any]]) -> dict[str, Any]:
        """Copies, since a function may change what it is given."""
        tasks, metrics = [rollout.task for rollout in rollouts], self.hooks.logged.metrics
        arguments = {
            "trainer_state": self.hooks.trainer_state,
            "log_metric": lambda name, value: metrics.setdefault(str(name), []).append(float(value)),
            "log_extra": lambda column, values: extras[str(column)].extend(values),
            # A column that only some tasks have is None for the others, whichever tasks a step draws.
            **{
                name: [copied(task.columns.get(self.spelled.get(name, name))) for task in tasks]
                for name in self.columns
                if name in self.takes
            },
            "prompts": [copied(task.prompt) for task in tasks],
            "completions": list(map(_completion, rollouts)),
        }
        if "completion_ids" in self.takes:
            arguments["completion_ids"] = [list(rollout.completion_ids) for rollout in rollouts]
        if self.hooks.has_environments:
            arguments["environments"] = [(session := session_of(one)) and session.instance for one in rollouts]
        return {name: value for name, value in arguments.items() if name in self.takes}

    def _one_each(self, values: Any, rollouts: Sequence[Rollout], verb: str) -> list[Any]:
        if not isinstance(values, list | tuple) or len(values) != len(rollouts):
            got = f"a list of length {len(values)}" if isinstance(values, list | tuple) else type(values).__name__
            raise InputError(f"{self.label} {verb} {got} for {len(rollouts)} completions; give one value for each")
        return list(values)

    @contextmanager
    def _reporting_errors(self) -> Iterator[None]:
        try:
            yield
        except (Exception, SystemExit) as error:
            frames = traceback.extract_tb(error.__traceback__)
            frame = next((frame for frame in reversed(frames) if frame.filename != __file__), frames[-1])
            raise InputError(
                f"{self.label} raised {type(error).__name__}: {error} ({Path(frame.filename).name}, line "
                f"{frame.lineno}); fix it, or return None for a completion that it cannot score"
                + SHAPES
                * isinstance(error, TypeError | AttributeError)
            ) from error
        finally:
            stop_if_signalled()  # If the function caught the signal, its values are not its real ones.


def _completion(rollout: Rollout) -> Any:
    if messages := messages_of(rollout.text):
        return copied(messages)
    is_plain = isinstance(rollout.task.prompt, str)
    return rollout.trl_text if is_plain else [{"role": "assistant", "content": rollout.trl_text}]


def _with_gaps(finish: Callable[[], list[Any]], gaps: Sequence[bool]) -> list[Any]:
    values = iter(finish())
    return [None if is_gap else next(values) for is_gap in gaps]


async def awaited(awaitable: Awaitable[Any]) -> Any:
    try:
        return await awaitable
    except SystemExit as error:  # It would end the loop, and the run would wait for ever.
        raise RuntimeError(f"it called exit({error.code})").with_traceback(error.__traceback__) from None


def wait_for(pending: Future[Any]) -> Any:
    try:
        return pending.result()
    finally:
        pending.cancel()  # after Ctrl-C


def _without_arrays(value: Any) -> Any:
    return value.tolist() if hasattr(value, "tolist") else value


class WeightedRewards(dict[str, float | None]):
    """Rewards that add up, and for the logs what each function returned. A weight of 0 would hide that."""

    unweighted: Rewards

    @classmethod
    def of(cls, unweighted: Rewards, weights: Sequence[float]) -> "WeightedRewards":
        pairs = zip(unweighted.items(), weights, strict=True)
        rewards = cls({name: None if value is None else weight * value for (name, value), weight in pairs})
        rewards.unweighted = unweighted
        return rewards


def unweighted(rewards: Rewards) -> dict[str, float | None]:
    return dict(rewards.unweighted if isinstance(rewards, WeightedRewards) else rewards)


class FunctionEnvironment(Environment):
    """Tasks as the user wrote them, graded by the user's functions. As in TRL, NaN is not scored."""

    def __init__(self, functions: Sequence[UserFunction], weights: Sequence[float]) -> None:
        self.functions, self.weights = functions, weights or [1.0] * len(functions)
        self.names = reward_names([function.name for function in functions])

    def grade(self, rollouts: Sequence[Rollout]) -> list[Rewards]:
        calls = [function.start(rollouts) for function in self.functions]
        columns = [
            [None if value is None or math.isnan(value) else value for value in map(function.number, finish())]
            for function, finish in zip(self.functions, calls, strict=True)
        ]
        rows = (dict(zip(self.names, values, strict=True)) for values in zip(*columns, strict=True))
        return [WeightedRewards.of(row, self.weights) for row in rows]

    def score(self, place: int, rollouts: Sequence[Rollout]) -> list[float | None]:
        """One function's weighted rewards, for completions that are no part of the run and stay out of its logs."""
        function, weight = self.functions[place], self.weights[place]
        logged = function.hooks.take_logged()
        try:
            return [None if value is None else weight * value for value in function(rollouts)]
        finally:
            function.hooks.logged = logged
