"""Opens the environment of a job with tools, from what the user gave."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pkgutil import resolve_name
from typing import Any

from shunt.core.errors import InputError
from shunt.core.records import Limits
from shunt.core.settings import EpisodeSettings
from shunt.core.user.loading import load_object
from shunt.core.user.sessions import Tool
from shunt.core.user.tools import ToolEnvironment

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
    sandbox: Sequence[Any] = (),
) -> Iterator[ToolEnvironment]:
    """`factory` is a class, its name, a dict of classes or `workspace`. Only a model needs the tools' schemas.

    `sandbox` has the arguments for the workspace's `Sandbox`.
    """

    def loaded(value: Any) -> Any:
        return load_object(value) if isinstance(value, str) else value

    with ExitStack() as stack:
        if factory == "workspace":
            factory = stack.enter_context(resolve_name("shunt.envs.workspace:open_factory")(*sandbox))
        factory, tools = loaded(factory), list(map(loaded, tools))
        factories = factory if isinstance(factory, Mapping) else {None: factory} if factory else {}
        for given in (given for given in [*factories.values(), *tools] if not callable(given)):
            raise InputError(f"{given!r:.80} cannot be called; give a class as the environment, and functions as tools")
        environment = ToolEnvironment(factories, tools, schema_of, settings, limits)
        stack.callback(environment.release)
        yield environment
