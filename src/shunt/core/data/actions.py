"""An episode as a list of tool calls, each with its result."""

import json
from collections.abc import Iterator, Mapping, Sequence
from itertools import takewhile
from typing import Any, NamedTuple

from shunt.core.data.cells import from_json
from shunt.core.data.conversations import calls_in, messages_of, turns_of, written_in
from shunt.core.data.messages import text_of
from shunt.core.records import Message, Turns

Place = tuple[str | int, ...]  # of a text inside a call's arguments


class Action(NamedTuple):
    name: str
    arguments: Any
    result: str | None  # None where the episode ended before one was shown
    message: int  # the place of the message that makes the call
    call: int  # its place among that message's calls
    reply: int | None  # the place of the message with the result

    @property
    def texts(self) -> dict[Place, str]:
        """Each text and number in its arguments."""
        return dict(_texts(self.arguments, ()))

    def saying(self, place: Place, text: str) -> "Action":
        return self._replace(arguments=_put(self.arguments, place, text))


class Replayed(float):
    """The reward of a replay, and what its tools returned: one result for each action."""

    results: Sequence[str | None] = ()
    setup: Mapping[str, str] = {}  # of an episode without calls: what `reset` made, by name


def _texts(value: Any, place: Place) -> Iterator[tuple[Place, str]]:
    if isinstance(value, Mapping | list):
        for key, one in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _texts(one, (*place, key))
    elif value is not None:
        yield place, str(value)


def _put(value: Any, place: Place, text: str) -> Any:
    if not place:
        return text if isinstance(value, str) else from_json(text)
    copy: Any = dict(value) if isinstance(value, Mapping) else list(value)
    copy[place[0]] = _put(value[place[0]], place[1:], text)
    return copy


def actions_of(completion: str) -> list[Action]:
    messages, actions = messages_of(completion), []
    for at, message in enumerate(messages):
        replies = list(takewhile(lambda n: messages[n]["role"] == "tool", range(at + 1, len(messages))))
        for n, (call, listed) in enumerate(zip(calls_in(message), _listed(message), strict=True)):
            # TRL lists the results of async tools last, so the order alone does not tell whose a result is.
            own = listed.get("id") if isinstance(listed, Mapping) else None
            named = [one for one in replies if messages[one].get("name", call.get("name")) == call.get("name")]
            reply = next(
                iter([one for one in replies if own and messages[one].get("tool_call_id") == own] or named), None
            )
            replies = [one for one in replies if one != reply]
            result = None if reply is None else text_of(messages[reply].get("content"))
            actions.append(Action(str(call.get("name")), call.get("arguments") or {}, result, at, n, reply))
    return actions


def _listed(message: Message) -> list[Any]:
    listed = from_json(message.get("tool_calls")) or []
    return list(map(from_json, listed if isinstance(listed, list | tuple) else [listed]))


def with_actions(completion: str, actions: Sequence[Action]) -> Turns:
    """The episode with only these of its calls, whose arguments may have been edited."""
    messages, kept = messages_of(completion), {(one.message, one.call): one for one in actions}
    calls: dict[int, list[Any]] = {}
    gone = set()
    for old in actions_of(completion):
        listed, own = _listed(messages[old.message])[old.call], calls.setdefault(old.message, [])
        if (new := kept.get((old.message, old.call))) is None:
            gone.add(old.reply)
        elif new.arguments == old.arguments:
            own.append(listed)
        else:
            is_text = isinstance(function := listed.get("function"), Mapping) and isinstance(function["arguments"], str)
            arguments = json.dumps(new.arguments) if is_text else new.arguments
            own.append({**listed, "function": {"name": new.name, "arguments": arguments}})
    edited = ({**one, "tool_calls": calls[n]} if n in calls else one for n, one in enumerate(messages))
    return turns_of([one for n, one in enumerate(edited) if n not in gone])


def span_of(completion: str, action: Action) -> tuple[int, int]:
    """Of the call's line in the episode's text."""
    assert isinstance(completion, Turns)
    lines = [written_in({"tool_calls": [call]}) for call in _listed(completion.messages[action.message])]
    end = completion.spans[action.message][1] - sum(len(line) + 1 for line in lines[action.call + 1 :])
    return end - len(lines[action.call]), end
