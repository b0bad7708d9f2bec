"""Works out how to parse a model's tool calls, from how its chat template writes a sample call.

The result is a `response_template`, which transformers' own parser takes. Few tokenizers ship one.
"""

import json
import re
from contextlib import suppress
from typing import Any, NamedTuple

NAME, ARGUMENTS = "samplename", {"firstkey": "firstvalue", "secondkey": "secondvalue"}
_NAMED_CALL = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}


class CallSyntax(NamedTuple):
    response_template: dict[str, Any]
    opening: str  # A completion that holds it meant to call a tool.


def syntax_of(sample: str) -> CallSyntax | None:
    """`sample` is a call of NAME with ARGUMENTS. None if it is neither JSON nor tags."""
    before, _, after = sample.partition(NAME)
    if not before.strip() or not (
        calls := _whole_json(sample) or _json_arguments(before, after) or _tags(before, after)
    ):
        return None
    fields = {"tool_calls": calls | {"repeats": True}, "content": {}}
    opening = re.match(r"\s*(<[^>]*>|\S+)", before)
    assert opening
    return CallSyntax({"defaults": {"role": "assistant"}, "start_anchor_pattern": r"\A", "fields": fields}, opening[1])


def _loose(literal: str) -> str:
    """Models are not exact about white space."""
    return r"\s*".join(map(re.escape, literal.split()))


def _around_json(text: str) -> tuple[str, Any, str]:
    """What comes before its first object, that object, and what follows."""
    with suppress(ValueError):
        value, end = json.JSONDecoder().raw_decode(text, start := text.index("{"))
        return text[:start], value, text[end:]
    return "", None, ""


def _whole_json(sample: str) -> dict[str, Any] | None:
    """As in <tool_call>{"name": ..., "arguments": ...}</tool_call>."""
    opening, value, closing = _around_json(sample)
    if value != {"name": NAME, "arguments": ARGUMENTS} or not (opening.strip() and closing.strip()):
        return None
    transform = {"type": "function", "function": "{content}"}
    return {
        "open_pattern": _loose(opening),
        "close_pattern": _loose(closing),
        "content": "json",
        "transform": transform,
    }


def _json_arguments(before: str, after: str) -> dict[str, Any] | None:
    """The name in any wrapping, and then the arguments as an object."""
    between, value, closing = _around_json(after)
    if value != ARGUMENTS or not between.strip():
        return None
    # A bare brace also closes the arguments, so only the last one ends the call.
    close = (
        {"close_pattern": _loose(closing) + ("" if re.search(r"\w", closing) else r"\s*\Z")} if closing.strip() else {}
    )
    return {"open_pattern": _opening(before, between), **close, "content": "json", "transform": _NAMED_CALL}


def _tags(before: str, after: str) -> dict[str, Any] | None:
    """As in <function=NAME><parameter=KEY>VALUE</parameter></function>."""
    shape = r"(.*?)(<[^<]*)firstkey(.+?)firstvalue(\s*<[^>]+>)\s*\2secondkey\3secondvalue\4(.+)"
    if not (found := re.fullmatch(shape, after, re.DOTALL)):
        return None
    after_name, key_open, key_close, value_close, closing = found.groups()
    # Only the template's own line breaks go: a value may be a file, whose white space counts.
    breaks = [r"\n?" * has for has in (key_close.endswith("\n"), value_close.startswith("\n"))]
    value = rf"{breaks[0]}(?P<value>.*?){breaks[1]}{_loose(value_close)}"
    tag = rf"{_loose(key_open)}(?P<key>[^<>\n]+){_loose(key_close)}{value}"
    return {
        "open_pattern": _opening(before, after_name),
        "close_pattern": _loose(closing),
        "content": "xml-inline",
        "content_args": {"tag_pattern": tag, "value_parser": {"name": "text", "args": {"strip": False}}},
        "transform": _NAMED_CALL,
    }


def _opening(before_name: str, after_name: str) -> str:
    return rf"{_loose(before_name)}\s*(?P<name>[\w.-]+)\s*{_loose(after_name)}"
