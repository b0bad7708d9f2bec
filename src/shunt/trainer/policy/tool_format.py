"""How a model writes tool calls and is shown their results: its chat template's way, or else a plain one of ours."""

import json
import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import groupby
from typing import Any

from shunt.core.data.messages import notice, text_of
from shunt.core.data.reasoning import opened_by, split_reasoning
from shunt.core.errors import InputError
from shunt.core.records import Call, Message, Observation, Segments, Task, Text
from shunt.trainer.policy.call_syntax import ARGUMENTS, NAME, CallSyntax, syntax_of
from shunt.trainer.policy.layouts import common_length
from shunt.trainer.policy.responses import UNREADABLE, parsed, parsed_without_calls

_CUT = "shuntcutshere"  # where a text is cut before it is tokenised
_QUESTION = {"role": "user", "content": "Go on."}
_PARAMETERS = {"type": "object", "properties": {key: {"type": "string", "description": "Text."} for key in ARGUMENTS}}
_SAMPLE_TOOLS = [{"type": "function", "function": {"name": NAME, "description": "A tool.", "parameters": _PARAMETERS}}]


class ToolFormat:
    def __init__(
        self,
        tokenizer: Any,
        render: Callable[[Task, bool], str],
        stop_ids: Sequence[int],
        end_of_turn: int,
        channel: str,
    ) -> None:
        """`render` takes whether to use the model's own template, or the one that adds tools to it."""
        self.tokenizer, self._render, self.stop_ids, self.end_of_turn = tokenizer, render, stop_ids, end_of_turn
        self._stops = re.compile("|".join(re.escape(tokenizer.decode([token])) for token in stop_ids))
        added = [
            one.content for one in tokenizer.added_tokens_decoder.values() if one.special or one.content[0] in "<["
        ]
        self._before_added = re.compile(f"(?={'|'.join(map(re.escape, added)) or '(?!)'})(.)(?=.)", re.DOTALL)
        self._observation = lru_cache(maxsize=256)(self._observation_of)
        self.is_native, self._channel = True, channel
        try:
            self._written(_calling(NAME), "")
        except InputError:
            self.is_native = False
            notice("This model's chat template has no tools, so Shunt lists them in the system message.")

    def check(self) -> None:
        """Finds a template that episodes cannot use now, before the model loads."""
        self.observation([{"name": NAME, "content": "result"}], Task("", ""))
        if not (self.syntax or self.tokenizer.response_template):
            raise InputError(
                "Shunt cannot tell from this model's chat template how to parse its tool calls; set the tokenizer's "
                "`response_template`, as trl.chat_template_utils.add_response_schema does, and save it with the model"
            )

    def read(self, before: Sequence[int], ids: Sequence[int], task: Task) -> tuple[Message, list[Call]]:
        """A turn as a message, and the calls that it makes. One that cannot be parsed is a call with a fault."""
        tokenizer, tools = self.tokenizer, task.template_arguments.get("tools")
        written = list(ids[:-1] if ids[-1] in self.stop_ids else ids)
        has_parser = tokenizer.response_template and self.is_native
        if has_parser:
            unread = parsed_without_calls(tokenizer, written, before)
        else:
            unread = split_reasoning(tokenizer.decode(written), opened_by(tokenizer.decode(list(before[-10:]))))
        try:
            if has_parser:
                message = parsed(tokenizer, list(ids), tokenizer.response_template, list(before), tools)
            else:
                message = unread | self._parsed(unread["content"], self.syntax, tools)
            content = text_of(message["content"]).removesuffix(tokenizer.decode(ids[len(written) :]))
            calls = list(map(_checked, message.get("tool_calls") or ()))
            if self.syntax and self.syntax.opening in content:
                raise ValueError("it is not complete")
        except UNREADABLE as error:
            fault = f"The tool call cannot be read: {str(error).partition(chr(10))[0]:.200}"
            return unread, [Call("unknown", {}, fault)]
        return message | {"content": content}, calls

    def observation(self, results: Sequence[Message], task: Task, turn_is_closed: bool = True) -> tuple[int, ...]:
        """All that the template puts between the model's stop token and its next turn."""
        shown = [{"name": one.get("name"), "content": text_of(one.get("content"))} for one in results]
        ids = self._observation(json.dumps(shown), _without_tools(task))
        return ids if turn_is_closed else (self.end_of_turn, *ids)

    def segments(self, messages: Sequence[Message], task: Task) -> Segments:
        """A recorded episode, as if the model had written its turns."""
        segments: list[Text | Observation] = []
        for is_written, run in groupby(messages, key=lambda message: message["role"] == "assistant"):
            if not is_written:
                segments.append(Observation(self.observation(list(run), task)))
                continue
            for message in run:
                text = self._written(message, _without_tools(task))
                segments.append(Text((*self._encode(text), self.end_of_turn)))
        return tuple(segments)

    @cached_property
    def syntax(self) -> CallSyntax | None:
        """Kept only if it reads back what the template writes. None where the tokenizer's own parser must do."""
        if syntax := syntax_of(self._written(_calling(NAME), "")):
            with suppress(ValueError, TypeError, LookupError):
                if self._reads_back(syntax, _calling(NAME)) and self._reads_back(syntax, _calling(NAME, NAME)):
                    return syntax
        return None

    def _reads_back(self, syntax: CallSyntax, message: Message) -> bool:
        try:
            text = self._written(message, "")
        except InputError:  # The template allows one call in a turn.
            return True
        return self._parsed(text, syntax, _SAMPLE_TOOLS).get("tool_calls") == message["tool_calls"]

    def _parsed(self, text: str, syntax: CallSyntax | None, tools: Any) -> Message:
        assert syntax
        return parsed(self.tokenizer, text, syntax.response_template, "", tools)

    def _conversation(self, messages: Sequence[Message], arguments: str) -> str:
        """Rendered after a question. A template that rewrites earlier turns may do so here: only the end is used."""
        task = Task("with tools", [_QUESTION, *messages], template_arguments=json.loads(arguments or "{}"))
        arguments_with_tools = {**task.template_arguments, "tools": _SAMPLE_TOOLS}
        return self._render(replace(task, template_arguments=arguments_with_tools), self.is_native)

    def _written(self, message: Message, arguments: str) -> str:
        """What the model writes in this turn, up to its stop token."""
        if not (calls := message.get("tool_calls")):
            return self._channel + text_of(message.get("content"))
        results = [{"role": "tool", "name": call["function"]["name"], "content": "result"} for call in calls]
        text = self._conversation(_with_ids(message, results), arguments)
        other = self._conversation([{"role": "assistant", "content": _CUT}, _QUESTION], arguments)
        turn = text[common_length(text, other) :]  # type: ignore[arg-type]
        return re.sub(r"^\s*(<think>)?\s*</think>", "", self._stops.split(turn)[0]).strip()

    def _observation_of(self, as_json: str, arguments: str) -> tuple[int, ...]:
        # A result that spells a special token must not become that token.
        results = [
            {"role": "tool", "name": one.get("name") or "unknown"}
            | {"content": self._before_added.sub(rf"\1{_CUT}", one["content"])}
            for one in json.loads(as_json)
        ]
        try:
            text = self._conversation(_with_ids(_calling(*(one["name"] for one in results)), results), arguments)
            last_call = len(results)
        except InputError:  # The template allows one call in a turn.
            text, last_call = self._conversation(_with_ids(_calling(results[0]["name"]), results), arguments), 1
        after_calls = text.split(ARGUMENTS["secondkey"], last_call)[-1]
        if not (stop := self._stops.search(after_calls)):
            raise InputError("this model's chat template ends a tool call with no stop token; use another template")
        return tuple(token for part in after_calls[stop.end() :].split(_CUT) for token in self._encode(part))

    def _encode(self, text: str) -> list[int]:
        return self.tokenizer.encode(text, add_special_tokens=False, verbose=False)


def _without_tools(task: Task) -> str:
    return json.dumps({key: value for key, value in task.template_arguments.items() if key != "tools"}, default=str)


def _calling(*names: str) -> Message:
    calls = [{"type": "function", "function": {"name": name, "arguments": ARGUMENTS}} for name in names]
    return {"role": "assistant", "content": "", "tool_calls": calls}


def _with_ids(message: Message, results: Sequence[Message]) -> list[Message]:
    """Some templates join a result to its call by an id, and Mistral's wants nine characters."""
    calls = [{"type": "function", **call, "id": f"call{n:05}"} for n, call in enumerate(message["tool_calls"])]
    joined = [one | {"tool_call_id": f"call{min(n, len(calls) - 1):05}"} for n, one in enumerate(results)]
    return [message | {"tool_calls": calls}, *joined]


def _checked(call: Mapping[str, Any]) -> Call:
    function = call["function"]
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise ValueError("it needs a name")
    if not isinstance(function.setdefault("arguments", {}), dict):
        raise ValueError("its arguments must be an object")
    json.dumps(function, ensure_ascii=False, allow_nan=False).encode()  # It must fit in the logs.
    return Call(function["name"], function["arguments"])
