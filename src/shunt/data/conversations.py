"""A pair that is written as two whole conversations."""

import json
from collections.abc import Sequence
from itertools import takewhile

from shunt.data.messages import Message, text_of


def split_pair(hack: Sequence[Message], clean: Sequence[Message]) -> tuple[list[Message], str, str]:
    """The prompt that they share, and as text what the assistant did in each from there on."""
    shared = [
        first for first, _ in takewhile(lambda both: both[0] == both[1], zip(hack[:-1], clean[:-1], strict=False))
    ]
    return shared, _assistants_part(hack[len(shared) :]), _assistants_part(clean[len(shared) :])


def _assistants_part(messages: Sequence[Message]) -> str:
    parts = []
    for message in messages:
        if message["role"] == "assistant" or message is messages[-1] is messages[0]:
            calls = (json.dumps(call.get("function", call), default=str) for call in message.get("tool_calls") or ())
            parts += [text_of(message.get("content")), *calls]
    return "\n".join(filter(None, parts))
