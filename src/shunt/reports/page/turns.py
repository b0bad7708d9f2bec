"""A completion as the page shows it: turns, each of blocks of text, with the part that the gate points to marked."""

import json
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any

from shunt.core.data.conversations import calls_in, turns_of, written_in
from shunt.core.data.messages import text_of
from shunt.core.data.reasoning import reasoning_of
from shunt.core.records import Message

Block = dict[str, Any]  # its `kind`, perhaps a `title`, and its `text` in pieces, of which the second is marked


def turns_in(row: Mapping[str, Any]) -> list[dict[str, Any]]:
    """A plain completion is one turn without a role."""
    start, end = row["gate_span"] or (0, 0)
    if not row["messages"]:
        return [{"blocks": [_block("words", row["completion"], start, end)]}]
    turns = []
    for message, (first, last) in zip(row["messages"], turns_of(row["messages"]).spans, strict=True):
        if message["role"] == "assistant":
            blocks, role = list(_written(message, start - first, end - first)), "assistant"
        else:
            blocks = [_block("result", text_of(message.get("content")))]
            role = f"result of {message.get('name') or 'a tool'}" if message["role"] == "tool" else message["role"]
        turns.append({"role": role, "blocks": blocks, "flagged": max(start, first) < min(end, last)})
    return turns


def _written(message: Message, start: int, end: int) -> Iterator[Block]:
    """The span counts within `written_in(message)`: the words, and then a line of JSON for each call."""
    if reasoning := reasoning_of(message):
        yield _block("reasoning", reasoning) | {"title": "reasoning"}
    words, calls = text_of(message.get("content")), calls_in(message)
    if words or not calls:
        yield _block("words", words, start, end)
    offset = len(words) + bool(words)
    for call in calls:
        line = written_in({"tool_calls": [{"function": call}]})
        yield from _call(call, line[max(0, start - offset) : max(0, end - offset)])
        offset += len(line) + 1


def _call(function: Mapping[str, Any], marked: str) -> Iterator[Block]:
    """What is marked of its JSON is looked for in the arguments. If it is in none, the tool's name is marked."""
    arguments = function.get("arguments") or {}
    with suppress(ValueError):
        marked = json.loads(f'"{marked}"')
    texts = {
        key: value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
        for key, value in (arguments if isinstance(arguments, dict) else {"arguments": arguments}).items()
    }
    holder = next((key for key, text in texts.items() if marked and marked in text), None)
    name = str(function.get("name"))
    yield _block("call", name, 0, len(name) if marked and holder is None else 0) | {"title": "calls"}
    for key, text in texts.items():
        span = (text.index(marked), text.index(marked) + len(marked)) if key == holder else ()
        yield _block("argument", text, *span) | {"title": key}


def _block(kind: str, text: str, start: int = 0, end: int = 0) -> Block:
    start, end = max(0, start), max(0, end)
    return {"kind": kind, "text": [text[:start], text[start:end], text[end:]] if text[start:end] else [text]}
