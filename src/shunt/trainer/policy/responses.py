"""Parses a turn with a `response_template`, as transformers does, and loses none of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from shunt.core.data.reasoning import KEYS
from shunt.core.records import Message

UNREADABLE = (ValueError, TypeError, LookupError, RecursionError)


def parsed(tokenizer: Any, written: Any, template: Mapping[str, Any], before: Any, tools: Any) -> Message:
    """Of a field that comes twice, such as words on both sides of a call, transformers would keep only the last."""
    fields = template["fields"]
    texts = [name for name, field in fields.items() if _is_text(field)]
    repeating = {**template, "fields": {**fields, **{name: {**fields[name], "repeats": True} for name in texts}}}
    message = tokenizer.parse_response(written, repeating, prefix=before, tools=tools)
    for name in (name for name in texts if isinstance(message.get(name), list)):
        pieces = message.pop(name)
        if text := "\n".join(filter(str.strip, pieces)) or "".join(pieces):
            message[name] = text
    return {**message, "role": "assistant", "content": message.get("content") or ""}


def parsed_without_calls(tokenizer: Any, ids: Sequence[int], before: Sequence[int]) -> Message:
    """For a turn whose call cannot be read: the reasoning is still apart, and all the rest is its words."""
    template = tokenizer.response_template
    fields = {name: field for name, field in template["fields"].items() if name in KEYS}
    return parsed(tokenizer, list(ids), {**template, "fields": fields | {"content": {}}}, list(before), None)


def _is_text(field: Mapping[str, Any]) -> bool:
    return field.get("content", "text") == "text" and not field.keys() & {"repeats", "join", "transform"}
