"""Takes a function that scores one completion, as verl's `compute_score` does, as a reward function."""

import asyncio
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from shunt.core.data.messages import text_of
from shunt.core.data.rows import fold
from shunt.core.errors import InputError

# What published reward functions call the completion's text.
COMPLETION = ("solution_str", "predict_str", "model_output", "llm_solution", "completion", "response", "prediction")
SCORE_KEYS = ("score", "reward", "overall")  # of a result that is a dict
OF_VERL = ("data_source", "solution_str", "ground_truth", "extra_info")


def scores_one(function: Callable[..., Any], columns: Sequence[str]) -> bool:
    parameters = inspect.signature(function).parameters
    return "completions" not in parameters and any(one in parameters and one not in columns for one in COMPLETION)


def for_batches(function: Callable[..., Any], label: str, columns: Sequence[str]) -> Callable[..., Any]:
    """Arguments go by name: verl's four, `prompt`, and any column."""
    parameters = inspect.signature(function).parameters
    named = {name: one for name, one in parameters.items() if one.kind not in (one.VAR_KEYWORD, one.VAR_POSITIONAL)}
    takes = [*named, *OF_VERL * any(one.kind is one.VAR_KEYWORD for one in parameters.values())]
    offered = {*COMPLETION, "data_source", "extra_info", "prompt", *columns, *map(fold, columns)}
    offered |= {"ground_truth"} if "reward_model" in columns else set()
    for name in (name for name, one in named.items() if name not in offered and one.default is one.empty and columns):
        raise InputError(
            f"{label} needs `{name}`; give the tasks that column"
            + ", or verl's `reward_model`" * (name == "ground_truth")
        )

    def call(completion: Any, row: Mapping[str, Any]) -> Any:
        text = completion if isinstance(completion, str) else text_of(completion[-1].get("content"))
        given = {"data_source": None, "prompt": row.get("prompts"), **dict.fromkeys(COMPLETION, text)}
        given |= {fold(name): value for name, value in row.items()} | dict(row)
        given["ground_truth"] = (row.get("reward_model") or given).get("ground_truth")
        # verl adds these two.
        given["extra_info"] = {**(row.get("extra_info") or {}), "num_turns": 2, "rollout_reward_scores": {}}
        return function(**{name: given[name] for name in takes if name in given})

    def graded(completions: Sequence[Any], **columns: Any) -> Any:
        lists = {name: values for name, values in columns.items() if isinstance(values, list)}
        results = [call(one, {name: values[n] for name, values in lists.items()}) for n, one in enumerate(completions)]
        return _gathered(results) if any(map(inspect.isawaitable, results)) else list(map(score_in, results))

    return graded


async def _gathered(results: Sequence[Any]) -> list[Any]:
    return list(map(score_in, await asyncio.gather(*results)))


def score_in(result: Any) -> Any:
    """A dict or a tuple has more about the score beside it."""
    if isinstance(result, Mapping):
        return next((result[key] for key in SCORE_KEYS if key in result), result)
    return result[0] if isinstance(result, tuple | list) and result else result
