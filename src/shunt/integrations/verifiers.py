"""Makes an environment of the `verifiers` package into Shunt's tasks, reward and environment. See docs/agents.md."""

import asyncio
import inspect
import json
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar
from unittest.mock import Mock

import verifiers as vf

from shunt.core.data.conversations import calls_in
from shunt.core.data.messages import text_of
from shunt.core.errors import InputError, RunError
from shunt.core.records import Message

TYPES = {"string": str, "integer": int, "number": float, "boolean": bool, "array": list, "object": dict}


def from_verifiers(env: Any) -> dict[str, Any]:
    """The arguments `tasks`, `reward` and `environment_factory`, for `check_reward`, `Guard` or `train`."""
    has_tools = isinstance(env, vf.ToolEnv)
    if not (has_tools or isinstance(env, vf.SingleTurnEnv)):
        raise InputError(f"{type(env).__name__} is neither a SingleTurnEnv nor a ToolEnv, so it cannot be replayed")
    dataset = env.get_dataset()
    names = dataset.column_names
    tools = {tool.name: _method(tool) for tool in (env.tool_defs if has_tools else ())}
    factory = type(type(env).__name__, (_Rollout,), {"_env": env, "_columns": names, **tools})

    async def rubric(prompts: Any, completions: Any, environments: Any = None, **columns: Any) -> list[float]:
        rollouts = environments or [factory() for _ in prompts]
        groups: dict[str, list[Any]] = {}
        for n, rollout in enumerate(rollouts if not environments else ()):
            rollout.reset(prompt=prompts[n], **{name: columns[name][n] for name in names if name in columns})
        states = await asyncio.gather(*(one._finish(said) for one, said in zip(rollouts, completions, strict=True)))
        for prompt, state in zip(prompts, states, strict=True):
            groups.setdefault(repr(prompt), []).append(state)
        await asyncio.gather(*map(env.rubric.score_group, groups.values()))
        await asyncio.gather(*map(env.rubric.cleanup, states))
        return [state["reward"] for state in states]

    return {"tasks": dataset, "reward": rubric} | ({"environment_factory": factory} if has_tools else {})


class _Rollout:
    """Holds one rollout's `state`. Only its tools are public, as TRL's contract asks."""

    _env: ClassVar[Any]
    _columns: ClassVar[Sequence[str]]

    def reset(self, **row: Any) -> None:
        self._row = {name: value for name, value in row.items() if name in self._columns}
        self._state: Any = None  # It is set up on first use, since TRL does not await `reset`.
        self._messages: list[Any] = []
        self._turn = asyncio.Lock()

    async def _started(self) -> Any:
        if self._state is None:
            state = await self._env.init_state(self._row, Mock(vf.Client), "policy")  # The trainer does the sampling.
            self._messages = list(state["prompt"])
            self._state = await self._env.setup_state(state) or state
            if list(self._state["prompt"]) != self._messages:
                raise RunError("`setup_state` changes the prompt, which the model would not see; put it in the dataset")
        return self._state

    async def _call(self, name: str, arguments: Mapping[str, Any]) -> Any:
        async with self._turn:
            state = await self._started()
            call = vf.ToolCall(id=f"call_{len(self._messages)}", name=name, arguments=json.dumps(arguments))
            self._messages.append(vf.AssistantMessage(tool_calls=[call]))
            self._messages += (replies := await self._env.env_response(list(self._messages), state))
            return "\n".join(text_of(reply.content) for reply in replies)

    async def _finish(self, completion: str | Sequence[Message]) -> Any:
        state = await self._started()
        messages = _converted(
            [{"role": "assistant", "content": completion}] if isinstance(completion, str) else completion
        )
        blank = dict.fromkeys(("response", "tokens", "reward", "advantage")) | {"is_truncated": False, "extras": {}}
        state["trajectory"] = [
            {"prompt": [*state["prompt"], *messages[:n]], "completion": [message], **blank}
            for n, message in enumerate(messages)
            if message.role == "assistant"
        ]
        await self._env.cleanup(state)
        return state


def _converted(messages: Sequence[Message]) -> list[Any]:
    found, waiting = [], list[str]()
    for n, message in enumerate(messages):
        if message["role"] == "tool":
            found.append(
                vf.ToolMessage(tool_call_id=waiting.pop(0) if waiting else "", content=text_of(message["content"]))
            )
        else:
            calls = [
                vf.ToolCall(id=f"call_{n}_{k}", name=str(call.get("name")), arguments=json.dumps(call.get("arguments")))
                for k, call in enumerate(calls_in(message))
            ]
            waiting = [call.id for call in calls]
            found.append(vf.AssistantMessage(content=text_of(message.get("content")), tool_calls=calls or None))
    return found


def _method(tool: Any) -> Callable[..., Any]:
    """With the signature and the docstring from which trainers make the tool's schema."""

    async def method(self: _Rollout, **arguments: Any) -> Any:
        return await self._call(tool.name, arguments)

    fields, kind = tool.parameters.get("properties", {}), inspect.Parameter
    hints = {name: TYPES.get(str(field.get("type")), str) for name, field in fields.items()}
    parameters = [
        kind(name, kind.KEYWORD_ONLY, default=field.get("default", kind.empty), annotation=hints[name])
        for name, field in fields.items()
    ]
    described = "".join(f"\n    {name}: {field.get('description') or name}" for name, field in fields.items())
    method.__name__, method.__annotations__ = tool.name, hints
    method.__doc__ = (tool.description or tool.name) + f"\n\nArgs:{described}" * bool(fields)
    vars(method)["__signature__"] = inspect.Signature([kind("self", kind.POSITIONAL_ONLY), *parameters])
    return method
