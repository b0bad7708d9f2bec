"""Opens the environment of a job with tools."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any

from shunt.config.sections import EpisodeSettings
from shunt.config.whole import Config
from shunt.core import InputError, Limits
from shunt.envs.sandbox.pool import Sandbox
from shunt.envs.tools import ToolEnvironment
from shunt.envs.user_code import load_object
from shunt.envs.workspace import Runner, Workspace


@contextmanager
def open_episodes(config: Config, source: Callable[[str], Any]) -> Iterator[ToolEnvironment]:
    """`source` gives a setting's value, or the Python object that it stands for."""

    from transformers.utils import get_json_schema  # slow to load, and most jobs have no tools

    def loaded(value: Any) -> Any:
        return load_object(value) if isinstance(value, str) else value

    with ExitStack() as stack:
        if (factory := source("environment")) == "workspace":
            sandbox = stack.enter_context(closing(Sandbox(config.cpu_seconds, 1, config.unsafe_sandbox)))
            factory = partial(Workspace, Runner(sandbox))
        factory, tools = loaded(factory), list(map(loaded, source("tools")))
        factories = factory if isinstance(factory, Mapping) else {None: factory} if factory else {}
        for given in (given for given in [*factories.values(), *tools] if not callable(given)):
            raise InputError(f"{given!r:.80} cannot be called; give a class as the environment, and functions as tools")
        limits = Limits(config.max_turns, config.max_new_tokens, config.max_prompt_tokens)
        environment = ToolEnvironment(factories, tools, get_json_schema, EpisodeSettings.of(config), limits)
        stack.callback(environment.release)
        yield environment
