"""One rollout's instance of the user's environment class, under TRL's contract."""

import copy
import inspect
import uuid
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakValueDictionary

from shunt.core.records import NO_PROMPT, Rollout, Task

Tool = Callable[..., Any]
# A rollout is copied between ranks, and so holds only a handle. It is graded on the rank that sampled it.
OPEN: "WeakValueDictionary[str, Session]" = WeakValueDictionary()


def session_of(rollout: Rollout) -> "Session | None":
    """None for a rollout without tools, and for a recorded one."""
    return OPEN.get(rollout.episode.handle) if rollout.episode else None


@dataclass(eq=False)
class Session:
    standalone: Sequence[Tool]
    instance: Any = None
    handle: str = field(default_factory=lambda: uuid.uuid4().hex)
    failure: str | None = None
    rewards: dict[str, float | None] | None = None  # once `get_reward` has been asked

    def __post_init__(self) -> None:
        OPEN[self.handle] = self

    @property
    def tools(self) -> list[Tool]:
        # From the class, since listing the instance's members would run its properties.
        names = [name for name, _ in inspect.getmembers(type(self.instance), inspect.isfunction) if name[0] != "_"]
        others = {"reset", "get_reward", *["close"] * self._close_is_cleanup}
        return [*self.standalone, *(getattr(self.instance, name) for name in names if name not in others)]

    @property
    def _close_is_cleanup(self) -> bool:
        """With arguments, as in `close(door)`, it is a tool."""
        close = getattr(self.instance, "close", None)
        return callable(close) and not inspect.signature(close).parameters

    def reset(self, task: Task, leave_out: Sequence[str]) -> Any:
        """It gets the columns that its signature takes."""
        row = {**({"prompt": task.prompt} if task.prompt != NO_PROMPT else {}), **task.columns}
        parameters = inspect.signature(self.instance.reset).parameters
        takes_all = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
        names = [name for name in row if (takes_all or name in parameters) and name not in leave_out]
        return self.instance.reset(**{name: copied(row[name]) for name in names})

    def close(self) -> Any:
        if self._close_is_cleanup:
            return self.instance.close()
        leave = getattr(self.instance, "__exit__", None) or getattr(self.instance, "__aexit__", None)
        return leave and leave(None, None, None)


def copied(value: Any) -> Any:
    """For the user's code, which may change what it is given."""
    try:
        return copy.deepcopy(value)
    except TypeError:  # A live object, such as a connection, can only be shared.
        return value
