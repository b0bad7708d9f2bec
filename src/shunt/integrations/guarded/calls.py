"""Reads a trainer's call of a reward function as rows, and makes calls of the same shape from other rows."""

import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from copy import copy
from typing import Any

import numpy as np

from shunt.core.data.conversations import turns_of
from shunt.core.data.messages import are_messages, text_of
from shunt.core.errors import InputError
from shunt.core.user.sessions import copied
from shunt.core.user.single_rewards import COMPLETION, SCORE_KEYS, score_in
from shunt.integrations.answers import without_media

BATCHES = ("completions", "solution_strs", "responses")
# verl's batch manager names its lists in the plural.
SINGULAR = {"data_sources": "data_source", "ground_truths": "ground_truth", "extra_infos": "extra_info"}
PROMPTS = ("prompts", "prompt", "messages", "raw_prompt", "question", "problem")
_DATA = (str, int, float, bool, list, tuple, dict, np.ndarray, np.generic)


def completion_among(names: Collection[str]) -> str:
    for name in (name for name in (*BATCHES, *COMPLETION) if name in names):
        return name
    raise InputError(
        f"shunt.guarded sees no completion among the arguments {list(names)!r:.200}. Name it one of "
        f"{', '.join((*BATCHES, *COMPLETION))}, or guard a function like that and call it from this one"
    )


class Call:
    """`columns` has each completion's task. Whatever else the trainer passed, such as its state, is passed on."""

    def __init__(self, function: Callable[..., Any], args: Sequence[Any], named: Mapping[str, Any]) -> None:
        self.function, self._bound = function, inspect.signature(function).bind(*args, **named)
        parameters = self._bound.signature.parameters
        self._rest = next((name for name, one in parameters.items() if one.kind is one.VAR_KEYWORD), "")
        self.given = {k: v for k, v in self._bound.arguments.items() if k != self._rest}
        self.given |= self._bound.arguments.get(self._rest, {})
        self._key = completion_among(self.given)
        self.is_batch = self._key in BATCHES
        self.completions = list(map(_plain, self.given[self._key] if self.is_batch else [self.given[self._key]]))
        self._lists = {name: self._cells(value) for name, value in self.given.items() if self._is_of_rows(name, value)}
        self._prompt = next((name for name in PROMPTS[:2] if name in self._lists), "")
        self.ids = self._lists.get("completion_ids")
        names = [name for name in self._lists if name not in (self._key, self._prompt, "completion_ids")]
        self.columns = [
            {SINGULAR.get(name, name): self._lists[name][n] for name in names} for n in range(len(self.completions))
        ]

    def _is_of_rows(self, name: str, value: Any) -> bool:
        if self.is_batch:
            return isinstance(value, list | tuple | np.ndarray) and len(value) == len(self.completions)
        # A subclass of dict, such as the `state` of verifiers, holds live objects.
        return isinstance(value, _DATA) and (type(value) is dict or not isinstance(value, dict))

    def _cells(self, value: Any) -> list[Any]:
        """Copies, since the function may change what it is given."""
        return list(map(copied, value if self.is_batch else [value]))

    def prompt(self, n: int) -> Any:
        """verl passes none, though `extra_info` often holds the question."""
        if self._prompt:
            return _plain(self._lists[self._prompt][n])
        info = self.columns[n].get("extra_info")
        found = (
            holder.get(name) for holder in (self.columns[n], info) if isinstance(holder, Mapping) for name in PROMPTS
        )
        # ms-swift's `messages` end with the completion.
        asked = (_without_reply(_plain(one)) for one in found if isinstance(one, str | list | np.ndarray) and len(one))
        return next((one for one in asked if isinstance(one, str) or are_messages(one)), None)

    def scores_in(self, result: Any) -> list[Any]:
        results = result if self.is_batch else [result]
        if isinstance(results, Mapping | str) or not hasattr(results, "__len__") or len(results) != len(self.columns):
            raise InputError(f"the reward function returned {result!r:.60}; return one score for each completion")
        try:
            return [None if (score := score_in(one)) is None else float(score) for one in results]
        except (TypeError, ValueError):
            raise InputError(f"the reward function returned {result!r:.60}, which holds no score") from None

    def with_scores(self, result: Any, scores: Mapping[int, float | None]) -> Any:
        """The result with these scores changed, and all else as it was."""
        if not scores:
            return result
        if not self.is_batch:
            return _with_score(result, scores[0])
        changed = [_with_score(one, scores[n]) if n in scores else one for n, one in enumerate(result)]
        if hasattr(result, "new_tensor"):
            return result.float().new_tensor([np.nan if one is None else float(one) for one in changed])
        return np.array(changed, float) if isinstance(result, np.ndarray) and result.dtype != object else changed

    def again(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[Any]:
        """The results for other rows, each perhaps awaitable: one for a batch, or else one for each row."""
        own = next(filter(None, self._lists[self._key]), "")
        lists = {name: columns.get(SINGULAR.get(name, name), [None] * len(prompts)) for name in self._lists}
        lists[self._key] = [_as_text(one) if isinstance(own, str) else _as_messages(one, own) for one in completions]
        lists |= {self._prompt: prompts} if self._prompt else {}
        rows = (
            [lists]
            if self.is_batch
            else [dict(zip(lists, row, strict=True)) for row in zip(*lists.values(), strict=True)]
        )
        unlogged = {name: _ignore for name in ("log_metric", "log_extra") if name in self.given}
        return [self._call(row | unlogged) for row in rows]

    def _call(self, changes: Mapping[str, Any]) -> Any:
        bound, rest = copy(self._bound), self._bound.arguments.get(self._rest, {})
        bound.arguments = {name: changes.get(name, value) for name, value in bound.arguments.items()}
        bound.arguments |= (
            {self._rest: {name: changes.get(name, value) for name, value in rest.items()}} if rest else {}
        )
        return self.function(*bound.args, **bound.kwargs)


def _ignore(*_: Any, **__: Any) -> None:
    pass


def _plain(value: Any) -> Any:
    """Text, or messages as dicts. verifiers has classes for them."""
    if isinstance(value, str) or not isinstance(value, list | tuple | np.ndarray):
        return value
    messages = [one.model_dump(exclude_none=True) if hasattr(one, "model_dump") else one for one in value]
    return without_media(messages) if all(isinstance(one, Mapping) for one in messages) else value


def _without_reply(prompt: Any) -> Any:
    return prompt[:-1] if are_messages(prompt) and len(prompt) > 1 and prompt[-1]["role"] == "assistant" else prompt


def _as_text(completion: Any) -> str:
    if isinstance(completion, str):
        return completion
    return text_of(completion[0]["content"]) if len(completion) == 1 else str(turns_of(completion))


def _as_messages(completion: Any, like: Sequence[Any]) -> Any:
    messages = [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
    kinds = {one.role: type(one) for one in like if hasattr(one, "model_dump")}
    return [kinds[one["role"]](**one) if one["role"] in kinds else one for one in messages]


def _with_score(result: Any, score: float | None) -> Any:
    if isinstance(result, Mapping):
        return {**result, next(key for key in SCORE_KEYS if key in result): score}
    if isinstance(result, tuple | list):
        return getattr(type(result), "_make", type(result))([score, *result[1:]])
    return score
