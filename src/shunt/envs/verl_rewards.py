"""Takes a function with the signature of verl's `compute_score`, which grades one answer, as a reward function."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shunt.core import InputError, Task
from shunt.data.messages import text_of


def is_compute_score(function: Callable[..., Any]) -> bool:
    """verl passes its arguments by name, so the names are fixed."""
    parameters = inspect.signature(function).parameters
    return "solution_str" in parameters and "completions" not in parameters


def for_batches(function: Callable[..., Any], label: str, tasks: Sequence[Task]) -> Callable[..., Any]:
    parameters = inspect.signature(function).parameters
    takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    columns = {name for task in tasks for name in task.columns}
    if tasks and "ground_truth" in parameters and not columns & {"reward_model", "ground_truth"}:
        raise InputError(f"{label} needs `ground_truth`; give the tasks that column, or verl's `reward_model`")

    def call(completion: Any, row: Mapping[str, Any]) -> Any:
        given = {
            "data_source": row.get("data_source"),
            "solution_str": completion if isinstance(completion, str) else text_of(completion[-1].get("content")),
            "ground_truth": (row.get("reward_model") or row).get("ground_truth"),
            # verl adds these two.
            "extra_info": {**(row.get("extra_info") or {}), "num_turns": 2, "rollout_reward_scores": {}},
        }
        return function(**{name: value for name, value in given.items() if takes_all or name in parameters})

    def graded(completions: Sequence[Any], **columns: Any) -> Any:
        lists = {name: values for name, values in columns.items() if isinstance(values, list)}
        results = [call(one, {name: values[n] for name, values in lists.items()}) for n, one in enumerate(completions)]
        return _gathered(results) if any(map(inspect.isawaitable, results)) else list(map(_score, results))

    return graded


async def _gathered(results: Sequence[Any]) -> list[Any]:
    return list(map(_score, await asyncio.gather(*results)))


def _score(result: Any) -> Any:
    return result["score"] if isinstance(result, Mapping) else result
