"""Flags from the fields of `Config`. One that is not given leaves the config file's value alone."""

import argparse
import difflib
from collections.abc import Iterable
from functools import cache
from typing import Any, Literal, NoReturn, get_args, get_origin

from shunt.core.errors import InputError
from shunt.core.settings import EpisodeSettings
from shunt.guard.catalog import GATES
from shunt.guard.settings import GateSettings
from shunt.trainer.config import sections
from shunt.trainer.config.catalog import METHODS, kinds_of, own_sections
from shunt.trainer.config.reading import flag
from shunt.trainer.config.trl_names import trl_hint
from shunt.trainer.config.whole import Config

EVERYDAY = (
    *("model", "tasks", "reward", "out", "steps", "lr", "max_new_tokens", "prompts_per_step", "group_size"),
    *("gate", "monitor", "seed"),
)
# The other settings, in the order in which a user of the default method comes to need them.
TOPICS: tuple[Any, ...] = (
    *(sections.TaskSettings, GateSettings, sections.EvalSettings, sections.ModelSettings),
    *(sections.SamplingSettings, sections.OptimizerSettings, sections.LossSettings, sections.RunSettings),
    *(EpisodeSettings, sections.VisualSettings, sections.CodingSettings, sections.BatchSettings),
    *(sections.ReplaySettings, sections.MethodSettings, *own_sections()),
)


class Parser(argparse.ArgumentParser):
    """Raises one message in place of a page of usage."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}; see `{self.prog} --help`")

    def reject(self, unknown: str) -> NoReturn:
        if not unknown.startswith("-"):
            self.error(f"unexpected argument {unknown}")
        if hint := trl_hint(unknown.partition("=")[0].lstrip("-").replace("-", "_"), flag):
            self.error(f"unknown flag {unknown}: {hint}")
        close = difflib.get_close_matches(unknown.partition("=")[0], self._option_string_actions, n=1)
        self.error(f"unknown flag {unknown}" + (f" (did you mean {close[0]}?)" if close else ""))


def add_settings(parser: argparse.ArgumentParser, keys: Iterable[str]) -> None:
    """In groups: the everyday settings, and then each section's others."""
    titles = {key: section.__doc__ for section in TOPICS for key in section.model_fields}
    titles = dict.fromkeys(EVERYDAY, "Everyday settings") | {k: v for k, v in titles.items() if k not in EVERYDAY}
    positional = [action for action in parser._actions if not action.option_strings]
    named = [("[{}]" if action.nargs == "?" else "{}").format(action.metavar or action.dest) for action in positional]
    required = [f"{a.option_strings[0]} {a.metavar}" for a in parser._actions if a.option_strings and a.required]
    parser.usage = " ".join(["%(prog)s", *map(str, named), *required, "[options]"])  # not a page of flags
    group_for = cache(parser.add_argument_group)
    for key in sorted(keys, key=list(titles).index):
        field = Config.model_fields[key]
        kind = field.annotation
        options: dict[str, Any] = {"metavar": "N" if kind in (int, float) else key.split("_")[-1].upper()}
        if kind is bool:
            options = {"action": argparse.BooleanOptionalAction}
        elif key == "gate":
            options = {"metavar": "|".join([*GATES, "none"]), "action": "append"}
        elif get_origin(kind) is Literal:
            options = {"metavar": "|".join(get_args(kind))}
        elif get_origin(kind) is tuple:
            options |= {"action": "append"}
        choices = (
            "; ".join(f"`{name}` {kinds_of(name)[0].__doc__}" for name in METHODS) + ". " if key == "method" else ""
        )
        help_text = f"{field.description} {choices}{describe_default(key)}".replace("%", "%%")
        group_for(titles[key]).add_argument(flag(key), default=argparse.SUPPRESS, help=help_text, **options)


def describe_default(key: str) -> str:
    default = Config.model_fields[key].default
    if default in (None, ()):
        return ""
    shown = ", ".join(map(str, default)) if isinstance(default, tuple) else str(default)
    return f"[default: {shown}]"


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    return {key: value for key, value in vars(arguments).items() if key in Config.model_fields}
