"""What another trainer hands over, in one form."""

import random
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from shunt.core.data.messages import TEXT_PARTS, are_parts
from shunt.core.records import Prompt, Rewards

TASKS = 512  # that the check of the reward function draws on


class Answer(NamedTuple):
    group: Hashable
    prompt: Prompt
    columns: Mapping[str, Any]
    completion: Any  # text or messages
    ids: np.ndarray  # of its tokens
    rewards: Rewards  # by name, each times its weight

    @property
    def reward(self) -> float | None:
        scored = [value for value in self.rewards.values() if value is not None]
        return sum(scored) if scored else None


def as_arguments(answers: Sequence[Answer]) -> dict[str, Any]:
    """For a call of the guard."""
    names = dict.fromkeys(name for answer in answers for name in answer.columns)
    # One object for each token id, since a large step has millions of tokens. The guard keeps tuples without a copy.
    numbers = np.arange(1 + max((answer.ids.max(initial=0) for answer in answers), default=0)).astype(object)
    return {name: [answer.columns.get(name) for answer in answers] for name in names} | {
        "prompts": [answer.prompt for answer in answers],
        "completions": [answer.completion for answer in answers],
        "completion_ids": [tuple(numbers[answer.ids].tolist()) for answer in answers],
        "rewards": [answer.rewards for answer in answers],
    }


def by_group(answers: Sequence[Answer]) -> list[list[int]]:
    """The places of each group's completions."""
    places: dict[Hashable, list[int]] = {}
    for n, answer in enumerate(answers):
        places.setdefault(answer.group, []).append(n)
    return list(places.values())


def without_media(messages: Any) -> Any:
    """Images, videos and sounds keep their place and lose their data, which the guard cannot read or log."""

    def bare(part: Mapping[str, Any]) -> Mapping[str, Any]:
        if part["type"] in TEXT_PARTS:
            return part
        # Of Shunt's tasks, only images can be parts of a prompt.
        return {"type": part["type"]} if "image" in part["type"] else {"type": "text", "text": f"[{part['type']}]"}

    if isinstance(messages, str):
        return messages
    return [
        {**message, "content": list(map(bare, parts))} if are_parts(parts := message.get("content")) else dict(message)
        for message in messages
    ]


def some_rows(dataset: Any, seed: int) -> list[Mapping[str, Any]]:
    return [dataset[n] for n in random.Random(seed).sample(range(len(dataset)), min(len(dataset), TASKS))]
