"""Chat messages, in the shapes that TRL, verl, OpenAI's API and `datasets` give them, brought to one."""

import inspect
import logging
import re
from collections.abc import Mapping
from functools import cache
from typing import Any

from shunt.core.data.cells import from_json, without_nulls
from shunt.core.data.rows import Row
from shunt.core.records import Message, Task

log = logging.getLogger("shunt")

MAX_TEXT_CHARACTERS = 4_000_000  # about a million tokens; a tokenizer needs gigabytes for more
IMAGE_MARKER = "<image>"  # how verl and ms-swift place an image in a text, whatever the model
ROLES = ("system", "developer", "user", "assistant", "tool")
TEXT_PARTS = ("text", "input_text", "output_text")
IMAGE_PARTS = ("image", "image_url", "input_image", "image_pil")


def are_messages(value: object) -> bool:
    def is_message(message: object) -> bool:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            return False
        content = message.get("content")
        if isinstance(content, list):
            return are_parts(content) or message["role"] == "tool"
        return isinstance(content, str) or (content is None and bool(message.get("tool_calls")))

    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_message, value))


class Shown(list[Any]):
    """A list that a tool returned, with the text that the model was shown for it."""

    def __init__(self, items: list[Any], text: str) -> None:
        super().__init__(items)
        self.text = text


def are_parts(content: object) -> bool:
    return isinstance(content, list | tuple) and all(isinstance(part, Mapping) and "type" in part for part in content)


def text_of(content: Any) -> str:
    """The text in a message's content. That may be a list of typed parts or, from a tool, a list of anything."""
    if content is None or isinstance(content, str):
        return content or ""
    if isinstance(content, Shown):
        return content.text
    return "".join(part.get("text") or "" for part in content) if are_parts(content) else str(content)


def text_fault(text: str) -> str | None:
    """Why no tokenizer should get this text, or None if it is fine."""
    if len(text) > MAX_TEXT_CHARACTERS:
        return f"is too long: {len(text):,} characters, and the limit is {MAX_TEXT_CHARACTERS:,}"
    if re.search("[\ud800-\udfff]", text):
        return "holds half of a surrogate pair, which is not text"
    return None


def check_text(row: Row, name: str, text: str) -> None:
    if fault := text_fault(text):
        raise row.error(f"`{name}` {fault}. Correct it, or remove the row.")


def parts_of(message: Message) -> list[dict[str, Any]]:
    content = message.get("content", [])
    return [{"type": "text", "text": content}] if isinstance(content, str) else content


def plain_messages(task: Task) -> list[Message]:
    """A copy without null keys, with one name for each kind of part and one form of tool call.

    `task.prompt` itself stays as it was read: rewards get it, and the split hashes it.
    """
    if not are_messages(task.prompt):
        raise task.error('its prompt must be text, or messages: [{"role": "user", "content": "..."}]')
    messages = []
    for given in task.prompt:
        message = {key: value for key, value in dict(given).items() if value is not None and value != []}  # type: ignore[arg-type]
        if (role := message["role"]) not in ROLES:
            notice(f"The role {role!r:.40} goes to the chat template as written. The usual ones: {', '.join(ROLES)}.")
        for key in message.keys() & {"images", "image", "audio", "video", "function_call"}:
            raise task.error(f"a message has `{key}`, which is not shown; use parts of `content`, or `tool_calls`")
        if role == "tool" and not are_parts(message.get("content", [])):
            message["content"] = text_of(message["content"])
        if isinstance(message.get("content"), list):
            message["content"] = [_plain_part(task, without_nulls(part)) for part in message["content"]]
        if calls := from_json(message.pop("tool_calls", None)):
            calls = calls if isinstance(calls, list) else [calls]
            message["tool_calls"] = [_plain_call(task, call) for call in calls]
        else:
            message.setdefault("content", [])
        messages.append(message)
    if "tool_calls" in messages[-1]:
        raise task.error("its prompt ends with a tool call; add the tool's result as a message with the role `tool`")
    return messages


def _plain_part(task: Task, part: dict[str, Any]) -> dict[str, Any]:
    kind = part.get("type")
    if kind in IMAGE_PARTS:
        return {"type": "image"}
    if kind in TEXT_PARTS and isinstance(part.get("text"), str):
        return part | {"type": "text"}
    if kind == "thinking" and isinstance(part.get("thinking"), str):
        return part
    if kind in TEXT_PARTS:
        raise task.error("a text part of its prompt has no `text`; write it, or remove the part")
    raise task.error(f"its prompt has a part of type {kind!r:.40}, and Shunt shows only text and images; remove it")


def _plain_call(task: Task, call: Any) -> dict[str, Any]:
    call = from_json(call)
    if isinstance(call, Mapping) and call.get("function") is None:  # the short form: a name and arguments
        call = {"type": "function", "id": call.get("id"), "function": {k: call.get(k) for k in ("name", "arguments")}}
    function = call["function"] if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise task.error('write each tool call as {"type": "function", "function": {"name": ..., "arguments": ...}}')
    arguments = function.get("arguments") or {}
    if not isinstance(from_json(arguments), Mapping):
        raise task.error(f"the arguments of its call of {function['name']!r} are no JSON object: {arguments!r:.60}")
    call = without_nulls(call)
    call["function"]["arguments"] = without_nulls(arguments) if task.null_padded else arguments
    return call


def template_arguments(row: Row) -> dict[str, Any]:
    """What the row gives the chat template beside its messages: TRL's `tools` and `chat_template_kwargs`."""
    arguments = from_json(row.nested("chat_template_kwargs")) or {}
    if not isinstance(arguments, Mapping):
        raise row.error('`chat_template_kwargs` must be an object, such as {"enable_thinking": true}.')
    arguments = {name: value for name, value in arguments.items() if value is not None}
    given = from_json(row.nested("tools")) or arguments.pop("tools", None) or []
    tools = [from_json(tool) for tool in (given if isinstance(given, list | tuple) else [given])]
    if tools and all(isinstance(tool, Mapping) or inspect.isroutine(tool) for tool in tools):
        # In a schema, these two keys may really be null.
        arguments["tools"] = without_nulls(tools, keep=() if row.null_padded else ("default", "const"))
    elif any(isinstance(tool, Mapping) or re.match(r"[\s\[]*\{", str(tool)) for tool in tools):
        raise row.error(f"`tools` is {given!r:.80}. Make it a list of JSON schemas, one for each tool.")
    elif tools:
        notice("The column `tools` holds no JSON schemas, so the model is not shown it.")
    return without_nulls(arguments) if row.null_padded else arguments


def check_prompt(row: Row, task: Task) -> None:
    """Refuse a prompt that cannot be shown, such as one with a place for the video or sound that verl's rows have."""
    prompt = task.prompt
    text = prompt if isinstance(prompt, str) else "".join(text_of(m.get("content")) for m in plain_messages(task))
    check_text(row, "prompt", text)
    for kind in ("video", "audio"):
        if str(row.get(f"{kind}s", kind)) not in ("None", "nan", "", "[]"):
            if f"<{kind}>" in text:
                raise row.error(f"this task has {kind}, and Shunt shows only text and images. Remove it.")
            notice(f"The tasks have a column of {kind}, which the model is not shown.")


@cache
def notice(text: str) -> None:
    """Said once, however many rows it holds for."""
    log.warning("%s", text)
