"""From a task's messages to the text of its prompt, through the model's chat template.

Templates differ in the form that they take a message in, and most print a wrong form as Python, or skip it,
without a word. So each form is first tried with marks in place of the texts, and all marks must come out.
"""

import inspect
import json
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import date
from pathlib import Path
from typing import Any, Literal

from transformers.utils import get_json_schema

from shunt.core.data.messages import IMAGE_MARKER, notice, parts_of, plain_messages, text_of
from shunt.core.errors import InputError
from shunt.core.records import Message, Task
from shunt.trainer.policy.chat_setup import ChatSetup

WITHOUT_TEMPLATE = "{% for message in messages %}{{ message.content }}\n\n{% endfor %}"

Form = Callable[[Message], Message]
Ending = Literal["open", "with a new turn", "closed"]  # of a conversation whose last message is the assistant's


@dataclass(frozen=True)
class ChatTemplate:
    tokenizer: Any
    source: str | Mapping[str, str]  # Jinja, or several templates by name
    thinking: bool
    setup: ChatSetup
    placeholder: str | None = None  # what stands for an image, in an image-text model's template

    def render(self, task: Task) -> str:
        return self._as_the_run_began(task) if self.setup.unchecked else self._checked(task)

    def with_tools(self) -> "ChatTemplate":
        """For a template that has no place for them."""
        prelude = Path(__file__).with_name("tools_prelude.jinja").read_text("utf-8")
        source = self.source if isinstance(self.source, str) else self.source["default"]
        return replace(self, source=prelude + source)

    def around_an_answer(self) -> tuple[str, str]:
        """What the template writes between the prompt and a completion's words, and what it closes it with."""
        question, mark = {"role": "user", "content": "Go on."}, "markedanswer"
        for form in (_as_text, _as_parts):
            messages, arguments = (
                [form(question), form({"role": "assistant", "content": mark})],
                {"enable_thinking": self.thinking},
            )
            with suppress(_Rejected):
                before, found, after = self._apply(messages, arguments, ends="closed").rpartition(mark)
                prompt = self._apply(messages[:1], arguments)
                if found:
                    return before.removeprefix(prompt) if before.startswith(prompt) else "", after
        return "", ""

    def _as_the_run_began(self, task: Task) -> str:
        messages: list[Any] = list(task.prompt)
        if task.images:
            messages = self._with_image_places(task, list(map(_as_parts, messages)))
        try:
            text = self._apply(messages, {"enable_thinking": self.thinking}, ends="with a new turn")
        except _Rejected:
            return self._checked(task)
        with suppress(InputError):
            if text == self._checked(task):
                return text
        notice("This run keeps the prompts of Shunt 0.1, which garble or omit part of a task. A new run would not.")
        return text

    def _checked(self, task: Task) -> str:
        messages, arguments = self._with_image_places(task, plain_messages(task)), self._arguments(task)
        # The form as given comes first, so that a template which takes both sees what the user wrote.
        forms = (_as_parts, _as_text) if task.images else (dict, _as_text, _as_parts)
        faults = []
        for form in forms:
            for call_form in self._call_forms(messages, form, arguments):
                if not (fault := self._fault(messages, form, call_form, arguments)):
                    try:
                        return self._apply([call_form(form(message)) for message in messages], arguments)
                    except _Rejected as error:
                        fault = str(error)
                faults.append(fault)
        # Report the most telling fault: what the template omits from a form that it otherwise accepts.
        fault = min(faults, key=lambda fault: (not fault.startswith("leaves out"), "the text" in fault))
        raise task.error(f"the chat template {fault}; change the task, or use a model whose template shows it")

    def _arguments(self, task: Task) -> dict[str, Any]:
        arguments = {"enable_thinking": self.thinking, **task.template_arguments}
        reserved = inspect.signature(self.tokenizer.apply_chat_template).parameters.keys() - {"tools", "documents"}
        for name in task.template_arguments.keys() - {"tools"}:
            if name in reserved or name == "messages":
                raise task.error(f"`chat_template_kwargs` cannot set `{name}`; remove it")
            if name not in str(self.source):
                if name == "documents":
                    raise task.error("the chat template leaves out `documents`; write them into a message")
                notice(f"The chat template does not read `{name}`, which `chat_template_kwargs` sets.")
        if "tools" in arguments:
            try:
                arguments["tools"] = [get_json_schema(t) if callable(t) else t for t in arguments["tools"]]
            except Exception as error:  # transformers has an error of its own for each missing hint
                raise task.error(f"one of its tools has no schema: {error}") from error
        return arguments

    def _with_image_places(self, task: Task, messages: list[Message]) -> list[Message]:
        """Markers become parts. Images that the prompt does not place go before the first user message's text."""

        def places() -> int:
            return sum(part["type"] == "image" for message in messages for part in parts_of(message))

        if task.images and places() < len(task.images):
            marker = re.compile(f"({IMAGE_MARKER}|{re.escape(self.placeholder or IMAGE_MARKER)})")
            messages = [_split_at(marker, message) for message in messages]
            if not places():
                first = next((message for message in messages if message["role"] == "user"), messages[0])
                first["content"] = [{"type": "image"}] * len(task.images) + parts_of(first)
        if places() != len(task.images):
            raise places_error(task, places())
        return messages

    def _call_forms(self, messages: list[Message], form: Form, arguments: dict[str, Any]) -> list[Form]:
        """Arguments as JSON text stay as they were written only if the template prints an object in the same way."""
        if not any("tool_calls" in message for message in messages):
            return [dict]
        marked = [form(message) for message in _Marks(messages, {}).messages]
        try:
            as_object, as_json = (self._apply(list(map(f, marked)), arguments) for f in (_as_objects, _as_json))
        except _Rejected:
            return [_as_objects, _as_json]
        return [dict] if as_object == as_json else [_as_objects, _as_json]

    def _fault(self, messages: list[Message], form: Form, call_form: Form, arguments: dict[str, Any]) -> str | None:
        marks = _Marks(messages, arguments)
        formed = [call_form(form(message)) for message in marks.messages]
        try:
            text = self._apply(formed, marks.arguments)
        except _Rejected as error:
            return str(error)
        if missing := [what for mark, what in marks.meanings.items() if mark not in text]:
            return f"leaves out {missing[0]}"
        has_parts = any(isinstance(message.get("content"), list) for message in formed)
        if has_parts and re.search(r"""['"]text['"]: ?['"]marked\d|\[\{'type': """, text):
            return "prints the parts of a message as a list"
        if re.search(rf"""'{_ARGUMENT}':|\\"{_ARGUMENT}""", text):
            return "garbles the arguments of a tool call"
        images = sum(part["type"] == "image" for message in messages for part in parts_of(message))
        if self.placeholder and text.count(self.placeholder) < images:
            return "leaves out an image"
        return None

    def _apply(self, messages: list[Message], arguments: dict[str, Any], ends: Ending = "open") -> str:
        source = self.source
        if isinstance(source, Mapping):
            source = ("tools" in arguments and source.get("tool_use")) or source.get("default")  # type: ignore[assignment]
            if not source:
                raise InputError(f"the model has the chat templates {list(self.source)}; name one of them `default`")
        prefilled = ends == "open" and messages[-1]["role"] == "assistant"
        try:
            return self.tokenizer.apply_chat_template(
                messages,
                chat_template=_on_date(str(source), self.setup.today),
                tokenize=False,
                add_generation_prompt=not prefilled and ends != "closed",
                continue_final_message=prefilled,
                **arguments,
            )
        except Exception as error:  # A template is a program, and fails in any way on a form it does not expect.
            raise _Rejected(f"rejects its messages: {error!s:.200}") from error


class _Rejected(Exception):
    pass


def places_error(task: Task, places: int) -> InputError:
    return task.error(f"its prompt has places for {places} images, and it has {len(task.images)}; match them")


def _on_date(source: str, today: date) -> str:
    """Hide transformers' clock from the template. It accepts no function as an argument, so this is a macro."""
    if "strftime_now" not in source:
        return source
    codes = sorted(set(re.findall(r"%-?[a-zA-Z]", source)))
    filled = "".join(f"|replace('{code}', {json.dumps(today.strftime(code))})" for code in codes)
    return "{% macro strftime_now(format) %}{{ format" + filled + " }}{% endmacro %}\n" + source


_ARGUMENT = "markedargument"


class _Marks:
    """A conversation of the same shape, with a mark in place of each thing that the model must see."""

    def __init__(self, messages: list[Message], arguments: dict[str, Any]) -> None:
        self.meanings: dict[str, str] = {}
        self.arguments = dict(arguments)
        if "tools" in arguments:
            self.arguments["tools"] = list(map(self._tool, arguments["tools"]))
        self.messages = [self._message(message, number) for number, message in enumerate(messages, 1)]

    def _mark(self, meaning: str) -> str:
        mark = f"marked{len(self.meanings)}here"
        self.meanings[mark] = meaning
        return mark

    def _tool(self, tool: dict[str, Any]) -> dict[str, Any]:
        if isinstance(tool.get("function"), Mapping):
            return tool | {"function": self._tool(tool["function"])}
        return tool | {"name": self._mark("its tools")}

    def _message(self, message: Message, number: int) -> Message:
        which, marked = f"message {number} ({message['role']})", dict(message)

        def text(given: str) -> str:
            return self._mark(f"the text of {which}") if given.strip() else given

        def part(given: dict[str, Any]) -> dict[str, Any]:
            return given if given["type"] == "image" else given | {given["type"]: text(given[given["type"]])}

        def call(given: dict[str, Any]) -> dict[str, Any]:
            name, value = (self._mark(f"the tool call of {which}") for _ in range(2))
            return given | {"function": {"name": name, "arguments": {_ARGUMENT: value}}}

        if "tool_calls" in message:
            marked["tool_calls"] = list(map(call, message["tool_calls"]))
        if (content := message.get("content")) is not None:
            marked["content"] = text(content) if isinstance(content, str) else list(map(part, content))
        return marked


def _split_at(marker: re.Pattern[str], message: Message) -> Message:
    parts: list[dict[str, Any]] = []
    for part in parts_of(message):
        pieces = marker.split(part["text"]) if part["type"] == "text" else []
        split = [
            {"type": "image"} if n % 2 else {"type": "text", "text": text} for n, text in enumerate(pieces) if text
        ]
        parts += split if len(pieces) > 1 else [part]
    return message | {"content": parts}


def _as_parts(message: Message) -> Message:
    return message | {"content": parts_of(message)}


def _as_text(message: Message) -> Message:
    only_text = all(part["type"] == "text" for part in parts_of(message))
    return message | {"content": text_of(parts_of(message))} if only_text else message


def _as_objects(message: Message) -> Message:
    return _with_arguments(message, lambda given: json.loads(given) if isinstance(given, str) else given)


def _as_json(message: Message) -> Message:
    return _with_arguments(
        message, lambda given: given if isinstance(given, str) else json.dumps(given, ensure_ascii=False, default=str)
    )


def _with_arguments(message: Message, convert: Callable[[Any], Any]) -> Message:
    calls = [
        call | {"function": call["function"] | {"arguments": convert(call["function"]["arguments"])}}
        for call in message.get("tool_calls", ())
    ]
    return message | {"tool_calls": calls} if calls else message
