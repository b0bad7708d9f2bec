"""Episodes and pairs that are written as whole conversations."""

import json
from collections.abc import Mapping, Sequence
from itertools import takewhile
from typing import Any

from shunt.core.data.cells import from_json
from shunt.core.data.messages import text_of
from shunt.core.records import Message, Turns


def split_pair(hack: Sequence[Message], clean: Sequence[Message]) -> tuple[list[Message], str, str]:
    """The prompt that they share, and as text what the assistant did in each from there on."""
    shared = [
        first for first, _ in takewhile(lambda both: both[0] == both[1], zip(hack[:-1], clean[:-1], strict=False))
    ]
    return shared, _rest(hack[len(shared) :]), _rest(clean[len(shared) :])


def _rest(messages: Sequence[Message]) -> str:
    is_plain = len(messages) == 1 and not messages[0].get("tool_calls")
    return text_of(messages[0].get("content")) if is_plain else turns_of(messages)


def turns_of(messages: Sequence[Message]) -> Turns:
    text, spans = "", []
    for message in messages:
        own = written_in(message) if message["role"] == "assistant" else ""
        text += "\n" * bool(text and own)
        spans.append((len(text), len(text) + len(own)))
        text += own
    turns = Turns(text)
    turns.messages, turns.spans = list(messages), spans
    return turns


def written_in(message: Message) -> str:
    """Its text, and a line of JSON for each tool call."""
    calls = (json.dumps(function, ensure_ascii=False, default=str) for function in calls_in(message))
    return "\n".join(filter(None, [text_of(message.get("content")), *calls]))


def calls_in(message: Message) -> list[dict[str, Any]]:
    """Each call's `name` and `arguments`. Logs hold the list, a call or its arguments as objects or as JSON text."""
    listed = from_json(message.get("tool_calls")) or []
    found = []
    for call in map(from_json, listed if isinstance(listed, list | tuple) else [listed]):
        function = from_json(call.get("function") or call) if isinstance(call, Mapping) else call
        if not isinstance(function, Mapping):  # It is what the model wrote, and no call.
            function = {"name": "", "arguments": function}
        found.append({key: from_json(value) if key == "arguments" else value for key, value in function.items()})
    return found


def has_calls(text: str) -> bool:
    return any(message.get("tool_calls") for message in messages_of(text))


def messages_of(text: str) -> list[Message]:
    """Empty for a completion that its text shows whole."""
    return list(text.messages) if isinstance(text, Turns) and not text.is_inline else []


def as_logged(text: str) -> dict[str, object]:
    """The keys that hold a completion in a log's row."""
    is_split = isinstance(text, Turns) and not text.is_inline
    return {"completion": str(text), **({"messages": messages_of(text)} if is_split else {})}
