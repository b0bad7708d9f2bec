"""Opens the environment of a job with tools, from what the user gave."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from shunt.config.sections import EpisodeSettings
from shunt.core import InputError, Limits
from shunt.envs.sandbox.pool import Sandbox
from shunt.envs.sessions import Tool
from shunt.envs.tools import ToolEnvironment
from shunt.envs.user_code import load_object
from shunt.envs.workspace import Runner, Workspace

NO_LIMITS = Limits(0, 0, 0)  # for an environment that only replays


def _name_alone(tool: Tool) -> dict[str, Any]:
    return {"function": {"name": tool.__name__}}


@contextmanager
def open_episodes(
    factory: Any,
    tools: Sequence[Any],
    settings: EpisodeSettings,
    limits: Limits = NO_LIMITS,
    schema_of: Callable[[Tool], dict[str, Any]] = _name_alone,
    sandbox: Callable[[], Sandbox] = Sandbox,
) -> Iterator[ToolEnvironment]:
    """`factory` is a class, its name, a dict of classes or `workspace`. Only a model needs the tools' schemas."""

    def loaded(value: Any) -> Any:
        return load_object(value) if isinstance(value, str) else value

    with ExitStack() as stack:
        if factory == "workspace":
            factory = partial(Workspace, Runner(stack.enter_context(closing(sandbox()))))
        factory, tools = loaded(factory), list(map(loaded, tools))
        factories = factory if isinstance(factory, Mapping) else {None: factory} if factory else {}
        for given in (given for given in [*factories.values(), *tools] if not callable(given)):
            raise InputError(f"{given!r:.80} cannot be called; give a class as the environment, and functions as tools")
        environment = ToolEnvironment(factories, tools, schema_of, settings, limits)
        stack.callback(environment.release)
        yield environment
