"""Reads one step as another trainer hands it over: lists of prompts, completions, rewards and columns."""

import math
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from shunt.core.data.conversations import turns_of
from shunt.core.data.messages import are_messages, text_of
from shunt.core.data.reasoning import inline_turn
from shunt.core.errors import InputError
from shunt.core.records import Prompt, Rollout, RolloutId, Task, Text, content_of
from shunt.core.seeds import derive_seed
from shunt.guard.experiment.text import prompt_text
from shunt.guard.gates.base import GIVEN


class KnownTasks:
    """Finds a task by its prompt. An environment's `reset` may have added to that."""

    def __init__(self, tasks: Sequence[Task], may_be_extended: bool) -> None:
        self._tasks = {content_of(task): task for task in tasks}
        self._by_text = {prompt_text(task): task for task in tasks if may_be_extended}
        self._lengths = sorted({len(text) for text in self._by_text if text}, reverse=True)

    def find(self, prompt: Prompt) -> Task:
        own = Task(0, prompt)
        if task := self._tasks.get(content_of(own)):
            return task
        text = prompt_text(own) if self._lengths else ""
        if task := next(filter(None, (self._by_text.get(text[:length]) for length in self._lengths)), None):
            return replace(task, prompt=prompt, bare_prompt=task.prompt)
        return replace(own, id=id_of_prompt(prompt))


def id_of_prompt(prompt: Prompt) -> str:
    """For a task that came without an id."""
    return f"{derive_seed(content_of(Task(0, prompt))):016x}"


def rollouts_of(
    known: KnownTasks, prompts: Any, completions: Any, rewards: Any, groups: Any, columns: Mapping[str, Any]
) -> list[Rollout]:
    """In the order given. `known` has the columns that the call leaves out."""
    answers = _listed("completions", completions)
    given = {"prompts": prompts, "rewards": rewards, **({} if groups is None else {"groups": groups}), **columns}
    lists = {name: _listed(name, values, len(answers)) for name, values in given.items()}
    token_ids = lists.pop("completion_ids", [()] * len(answers))
    numbers: dict[Hashable, int] = {}
    sizes: dict[int, int] = {}
    rollouts = []
    for n, answer in enumerate(answers):
        task = _task(known, lists["prompts"][n], {name: lists[name][n] for name in columns if name in lists}, n)
        group = numbers.setdefault(repr(lists["groups"][n]) if groups is not None else content_of(task), len(numbers))
        sizes[group] = sizes.get(group, 0) + 1
        place, rewarded = RolloutId(group, sizes[group] - 1), lists["rewards"][n]
        reward = {
            name: _reward(one, n)
            for name, one in (rewarded if isinstance(rewarded, Mapping) else {GIVEN: rewarded}).items()
        }
        rollouts.append(
            Rollout(task, (), (Text(tuple(token_ids[n])),), completion_of(answer, n), id=place, rewards=reward)
        )
    return rollouts


def _listed(name: str, values: Any, length: int | None = None) -> list[Any]:
    values = values.tolist() if hasattr(values, "tolist") else values
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise InputError(f"`{name}` must be a list with a value for each completion, not {type(values).__name__}")
    values = [value.item() if getattr(value, "ndim", None) == 0 else value for value in values]
    if length is not None and len(values) != length:
        raise InputError(f"`{name}` has {len(values)} values, and there are {length} completions; give one for each")
    return values


def _task(known: KnownTasks, prompt: Any, columns: Mapping[str, Any], n: int) -> Task:
    if not (isinstance(prompt, str) or are_messages(prompt)):
        raise InputError(f"prompts[{n}] is {prompt!r:.60}; give text, or a list of messages")
    task, own = known.find(prompt), dict(columns)
    bare_prompt = own.pop("prompt", task.bare_prompt)  # the data set's own column
    return replace(task, columns={**task.columns, **own}, bare_prompt=bare_prompt)


def completion_of(answer: Any, n: int) -> str:
    if isinstance(answer, str):
        return inline_turn(answer)
    if not (
        isinstance(answer, Sequence) and answer and all(isinstance(one, Mapping) and "role" in one for one in answer)
    ):
        raise InputError(f"completions[{n}] is {answer!r:.60}; give text, or a list of messages")
    return turns_of(answer) if (words := _words(answer)) is None else inline_turn(words)


def _words(messages: Sequence[Any]) -> str | None:
    """Of a lone message that has nothing else."""
    is_plain = len(messages) == 1 and messages[0].keys() == {"role", "content"}
    return text_of(messages[0]["content"]) if is_plain else None


def _reward(value: Any, n: int) -> float | None:
    if value is not None and not isinstance(value, int | float):
        raise InputError(
            f"rewards[{n}] is {value!r:.60}, which is no number; give None for a completion that was not scored"
        )
    return None if value is None or math.isnan(value) else float(value)
