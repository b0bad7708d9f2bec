"""Calls the user's reward, monitor and oracle functions the way TRL calls reward functions."""

import asyncio
import copy
import inspect
import traceback
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from shunt.core import InputError, Rollout, Task
from shunt.envs.user_code import load_object


class UserFunction:
    """`f(prompts, completions, **columns)`. It gets only the arguments that its signature takes."""

    def __init__(self, function: str | Callable[..., Any], role: str, tasks: Sequence[Task]) -> None:
        loaded = load_object(function) if isinstance(function, str) else function
        name = function if isinstance(function, str) else getattr(function, "__name__", type(function).__name__)
        self.label = f"the {role} function {name}"
        if not callable(loaded):
            raise InputError(f"{self.label} is not callable; name a function f(prompts, completions, **columns)")
        self.function = loaded
        self.parameters = inspect.signature(loaded).parameters
        self.columns = list(dict.fromkeys(name for task in tasks for name in task.columns))
        offered = {"prompts", "completions", "completion_ids", *self.columns}
        for name, parameter in self.parameters.items():
            named = parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL)
            if named and parameter.default is parameter.empty and name not in offered:
                raise InputError(
                    f"{self.label} needs `{name}`, which is no column of the tasks; "
                    f"add the column, or take only these: {', '.join(sorted(offered))}"
                )

    def values(self, rollouts: Sequence[Rollout]) -> list[Any]:
        tasks = [rollout.task for rollout in rollouts]
        # A column that only some tasks have is None for the others, whichever tasks a step draws.
        arguments: dict[str, Any] = {name: [task.columns.get(name) for task in tasks] for name in self.columns}
        arguments |= {
            "prompts": [copy.deepcopy(task.prompt) for task in tasks],  # a function may append to them
            "completions": [
                r.text if isinstance(r.task.prompt, str) else [{"role": "assistant", "content": r.text}]
                for r in rollouts
            ],
            "completion_ids": [list(rollout.completion_ids) for rollout in rollouts],
        }
        if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in self.parameters.values()):
            arguments = {name: value for name, value in arguments.items() if name in self.parameters}
        try:
            result = self.function(**arguments)
            result = asyncio.run(result) if inspect.iscoroutine(result) else result
        except (Exception, SystemExit) as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise InputError(
                f"{self.label} raised {type(error).__name__}: {error} ({Path(frame.filename).name}, line "
                f"{frame.lineno}); fix it, or return None for an answer that it cannot score"
            ) from error
        result = result.tolist() if hasattr(result, "tolist") else result
        if not isinstance(result, list | tuple) or len(result) != len(rollouts):
            got = f"a list of length {len(result)}" if isinstance(result, list | tuple) else type(result).__name__
            raise InputError(f"{self.label} returned {got} for {len(rollouts)} completions; return one value for each")
        return list(result)

    def __call__(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        return [self.number(value) for value in self.values(rollouts)]

    def number(self, value: Any) -> float | None:
        if value is None:
            return None
        try:
            if isinstance(value, str | bytes | Mapping):
                raise TypeError
            return float(value)
        except (TypeError, ValueError, OverflowError, RuntimeError):
            raise InputError(f"{self.label} returned {value!r:.60}; return numbers, or None for not scored") from None


class WeightedRewards:
    """The weighted sum of the functions that scored a rollout; None if none did."""

    def __init__(self, functions: Sequence[UserFunction], weights: Sequence[float]) -> None:
        self.functions, self.weights = functions, weights or [1.0] * len(functions)

    def __call__(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        rewards: list[float | None] = []
        for values in zip(*(function(rollouts) for function in self.functions), strict=True):
            terms = [weight * value for weight, value in zip(self.weights, values, strict=True) if value is not None]
            rewards.append(sum(terms) if terms else None)
        return rewards
