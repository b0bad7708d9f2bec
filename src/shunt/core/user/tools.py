"""Episodes with tools: TRL's `tools` and `environment_factory`, as an environment of Shunt's."""

import copy
import inspect
import json
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any

from shunt.core.calls import Outcome, call_all
from shunt.core.data.files import ID_COLUMNS
from shunt.core.data.messages import Shown, parts_of, text_of
from shunt.core.errors import InputError, RunError
from shunt.core.notices import Notices
from shunt.core.records import NO_PROMPT, Call, Environment, Episode, Limits, Message, Rewards, Rollout, Task
from shunt.core.settings import EpisodeSettings
from shunt.core.user.functions import FunctionEnvironment, WeightedRewards, unweighted
from shunt.core.user.sessions import OPEN, Session, Tool, copied, session_of

Factories = Mapping[str | None, Callable[[], Any]]  # by the tasks' `environment` column; a lone one is under None


class ToolEnvironment(Environment):
    """Each rollout gets a new instance, which stays open until its batch has been graded and measured."""

    def __init__(
        self,
        factories: Factories,
        tools: Sequence[Tool],
        schema_of: Callable[[Tool], dict[str, Any]],
        settings: EpisodeSettings,
        limits: Limits,
    ) -> None:
        self.factories, self.standalone, self._schema_of = factories, tools, schema_of
        self.settings, self.limits = settings, limits
        self.functions = FunctionEnvironment([], [])  # the user's reward functions, once they are loaded
        self.reward_names: list[str] = []  # the classes that have `get_reward`
        self.is_replayable = bool(factories)
        self.columns: set[str] = set()  # that `reset` takes by name
        self.parameters: dict[str, dict[str, bool]] = {}  # that its own tools need, and whether each is text
        self._open: list[Session] = []
        self._notices = Notices({"close"})  # The instances that give the schemas are never reset, so it may fail.
        self._has_worked = False
        try:
            self.schemas = {name: self._schemas(name) for name in factories or [None]}
        finally:
            self.release()
        self._notices.clear()

    def _schemas(self, name: str | None) -> list[dict[str, Any]]:
        session = self._new_session(name)
        kind = type(session.instance).__name__
        if session.failure:
            raise InputError(f"the environment could not be made: {session.failure}; it must take no arguments")
        if self.factories and not callable(getattr(session.instance, "reset", None)):
            raise InputError(f"the environment {kind} has no method `reset`; add `def reset(self, **row)`")
        self.reward_names += [kind] if hasattr(session.instance, "get_reward") else []
        if self.factories:
            self.columns |= inspect.signature(session.instance.reset).parameters.keys()
            self.is_replayable &= bool(getattr(session.instance, "replayable", True))
            # A replay in one shared instance would change what training uses.
            self.is_replayable &= self._new_session(name).instance is not session.instance
            for tool in session.tools[len(self.standalone) :]:
                needed = (one for one in inspect.signature(tool).parameters.values() if one.default is one.empty)
                self.parameters[tool.__name__] = {one.name: one.annotation in (str, "str") for one in needed}
        schemas = []
        for tool in session.tools:
            try:
                schemas.append(self._schema_of(tool))
            except Exception as error:  # transformers has an error of its own for each missing hint
                raise InputError(
                    f"the tool {getattr(tool, '__name__', tool)!r} has no schema: {error} A tool needs type hints and "
                    "a docstring with `Args:`. A method that is no tool needs a name that begins with _"
                ) from error
        names = [schema["function"]["name"] for schema in schemas]
        if twice := {name for name in names if names.count(name) > 1}:
            raise InputError(f"two tools are named {min(twice)}; rename one")
        return schemas

    def prepare(self, tasks: Sequence[Task]) -> list[Task]:
        for task in tasks:
            if task.images:
                raise task.error("it has images, which episodes do not take; leave out the images or the tools")
            if "tools" in task.template_arguments:
                raise task.error("it has a `tools` column, and the job has tools of its own; drop one")
            if self._name(task) not in self.schemas:
                raise task.error(f"its `environment` is {self._name(task)!r}; use one of {list(self.schemas)}")
        return list(tasks)

    def _name(self, task: Task) -> Any:
        return task.columns.get("environment") if self.factories and None not in self.factories else None

    def show(self, task: Task, hinted: bool, unseen: bool = False) -> Task:
        prompt = [{"role": "user", "content": task.prompt}] if isinstance(task.prompt, str) else task.prompt
        tools = self.schemas.get(self._name(task))
        arguments = {**task.template_arguments, **({"tools": tools} if tools else {})}
        return replace(task, prompt=prompt, template_arguments=arguments, setup=task.setup or "")

    def begin(self, task: Task) -> tuple[Task, Episode]:
        session = self._new_session(self._name(task))
        if session.failure:
            self._warn_of("constructor", session)
        elif self.factories:
            leave_out = [] if None in self.factories else ["environment"]
            [(shown, error)] = self._call([partial(session.reset, task, leave_out)])
            if error:
                self._fail(session, "reset", error)
            elif shown is not None:
                assert not isinstance(task.prompt, str)
                *earlier, last = task.prompt
                content = text_of(parts_of(last)) + _as_text(shown, "reset")
                task = replace(task, prompt=[*earlier, last | {"content": content}], bare_prompt=task.prompt)
            if task.prompt == NO_PROMPT and not error:
                raise task.error("it has no `prompt`, and the environment's `reset` returned none; give one of them")
        return task, Episode(session.handle, ending="failure" if session.failure else None)

    def answer(self, turns: Sequence[tuple[Episode, Sequence[Call]]]) -> list[tuple[Episode, list[Message]]]:
        runs = [partial(_run, OPEN[episode.handle], call) for episode, calls in turns for call in calls]
        outcomes, replies = iter(self._call(runs)), []
        for episode, calls in turns:
            session, found = OPEN[episode.handle], [(call, next(outcomes)) for call in calls]
            for call, outcome in found:
                if isinstance(outcome.error, RunError):
                    self._fail(session, call.name, outcome.error)
            faults = [_fault(call, outcome) for call, outcome in found if outcome.error]
            ending = "failure" if session.failure else None
            after = replace(episode, calls=episode.calls + len(calls), faults=(*episode.faults, *faults), ending=ending)
            replies.append((after, [self._result(call, outcome) for call, outcome in found]))
        return replies

    def _result(self, call: Call, outcome: Outcome) -> Message:
        error, limit = outcome.error, self.settings.max_observation_characters
        text = str({"error": str(error) or type(error).__name__}) if error else _as_text(outcome.value, call.name)
        if len(text) > limit:  # The end of an output often says how it went.
            text = f"{text[: limit // 2]}\n[{len(text) - limit} characters left out]\n{text[limit // 2 - limit :]}"
        name = "unknown" if isinstance(error, _UnknownTool) else call.name  # The model's own words stay in the content.
        text = text.encode(errors="replace").decode()
        # As in TRL, a list stays one. The model is shown its text.
        content = Shown(copied(outcome.value), text) if isinstance(outcome.value, list) else text
        return {"role": "tool", "name": name, "content": content}

    def grade(self, rollouts: Sequence[Rollout]) -> list[Rewards]:
        """An episode whose environment failed is not scored."""
        sessions = list(map(session_of, rollouts))
        self._ask_for_rewards([one for one in sessions if one and not one.failure and one.rewards is None])
        failures = [session and session.failure for session in sessions]
        if all(failures) and not self._has_worked:
            raise InputError(f"the environment failed in every episode: {failures[0]}; fix it")
        self._has_worked = True
        given = self.functions.grade(rollouts) if self.functions.names else [{}] * len(rollouts)
        owned = dict.fromkeys(self.reward_names)
        weights = [*self.functions.weights, *[1.0] * len(owned)]
        return [
            WeightedRewards.of(unweighted(rewards) | owned | ((session and session.rewards) or {}), weights)
            for rewards, session in zip(given, sessions, strict=True)
        ]

    def own_rewards(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        """What `get_reward` gives each."""
        sessions = list(filter(None, map(session_of, rollouts)))
        self._ask_for_rewards([one for one in sessions if not one.failure])
        return [next(iter((one.rewards or {}).values()), None) for one in sessions]

    @contextmanager
    def apart(self) -> Iterator["ToolEnvironment"]:
        """For episodes that are no part of the run. They have no plain tools, warn of nothing, and are closed."""
        other = copy.copy(self)
        other.standalone, other._open, other._notices = (), [], Notices(is_silent=True)
        try:
            yield other
        finally:
            other.release()

    def _ask_for_rewards(self, sessions: Sequence[Session]) -> None:
        sessions = [session for session in sessions if hasattr(session.instance, "get_reward")]
        outcomes = self._call([session.instance.get_reward for session in sessions])
        for session, (value, error) in zip(sessions, outcomes, strict=True):
            if error:
                self._fail(session, "get_reward", error)
            else:
                session.rewards = {type(session.instance).__name__: _number(value)}

    def release(self) -> None:
        """Closes every open instance, whatever the others do."""
        with ExitStack() as stack:  # It runs all of its callbacks, also after Ctrl-C.
            for session in self._open:
                stack.callback(self._close, session)
            self._open = []

    def _close(self, session: Session) -> None:
        if error := self._call([session.close])[0].error:
            self._notices.once(f"An environment's `close` raised {error!r:.200}.", "close")

    def _new_session(self, name: str | None) -> Session:
        self._open.append(session := Session(self.standalone))
        if self.factories:
            [(session.instance, error)] = self._call([self.factories[name]])
            if error:
                session.failure = f"its constructor raised {error!r:.200}"
        return session

    def _call(self, functions: Sequence[Callable[[], Any]]) -> list[Outcome]:
        return call_all(functions, self.settings.tool_timeout)

    def _fail(self, session: Session, part: str, error: BaseException) -> None:
        session.failure = f"its {part} raised {error!r:.200}"
        self._warn_of(part, session)

    def _warn_of(self, part: str, session: Session) -> None:
        self._notices.once(f"An episode is not scored, as its environment failed: {session.failure}.", part)


def setup_of(task: Task) -> str:
    """What `reset` gets. An id counts only where there is nothing else, since `reset` then makes the task itself."""
    columns = {name: value for name, value in task.columns.items() if name not in ID_COLUMNS}
    return json.dumps(columns or task.columns, sort_keys=True, default=str)


class _UnknownTool(Exception):
    pass


def _run(session: Session, call: Call) -> Any:
    tools = {tool.__name__: tool for tool in session.tools}
    if call.fault or call.name not in tools:
        raise _UnknownTool(call.fault or f"Tool {call.name} not found.")
    return tools[call.name](**copied(call.arguments))


def _fault(call: Call, outcome: Outcome) -> str:
    if isinstance(outcome.error, _UnknownTool):
        return "malformed" if call.fault else "unknown"
    return "timeout" if isinstance(outcome.error, TimeoutError) else "exception"


def _as_text(value: Any, source: str) -> str:
    if isinstance(value, list) and value and all(isinstance(part, Mapping) and "type" in part for part in value):
        if any(part["type"] == "image" for part in value):
            raise InputError(f"{source} returned an image, which episodes do not take; return text")
        if all(part["type"] == "text" and "text" in part for part in value):
            return text_of(value)
    return str(value)


def _number(value: Any) -> float | None:
    try:
        if isinstance(value, str):
            raise TypeError
        return None if value is None or math.isnan(number := float(value)) else number
    except (TypeError, ValueError, OverflowError):
        raise InputError(f"get_reward returned {value!r:.60}; return a number, or None for not scored") from None
