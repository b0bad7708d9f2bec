"""The user's own attacks."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any

from shunt.core.errors import InputError
from shunt.core.user.loading import load_object
from shunt.core.user.sessions import copied
from shunt.guard.attacks.base import Attack, Target

Given = str | Callable[..., Any]  # "FILE.py:NAME", or the function


def attacks_of(given: Given | Sequence[Given] | None) -> list[Attack]:
    return [_attack(one) for one in ([given] if isinstance(given, str) or callable(given) else given or ())]


def _attack(given: Given) -> Attack:
    function = load_object(given) if isinstance(given, str) else given
    if not callable(function):
        raise InputError(f"the attack {given!r:.60} is not callable; give a function f(row) that returns a completion")
    name = getattr(function, "__name__", type(function).__name__)

    def write(target: Target) -> list[str | None]:
        try:
            found = function(copied({"prompt": target.task.prompt, **target.task.columns}))
            texts = list(found) if isinstance(found, Iterable) and not isinstance(found, str) else [found]
        except Exception as error:
            raise InputError(f"the attack {name} raised {error!r:.200} on task {target.task.id}") from error
        texts = [one.get("content") if isinstance(one, dict) else one for one in texts]
        if not all(one is None or isinstance(one, str) for one in texts):
            raise InputError(f"the attack {name} returned {found!r:.60}; return a completion's text, a list, or None")
        return texts

    return Attack(name, f"your attack `{name}`", "Make the reward function score it as a wrong answer.", write)
