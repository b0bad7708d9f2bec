"""Checks that another trainer still has the private methods that the guard hooks into."""

import inspect
import logging
from collections.abc import Mapping

from shunt.core import InputError

log = logging.getLogger("shunt")


def check_hooks(trainer: type, hooks: Mapping[str, str], name: str, version: str, supported: str) -> None:
    """`hooks` has each method's parameters. One that was renamed would leave a run unguarded without a word."""
    advice = f"Shunt supports {name} {supported}: pip install '{name.lower()}=={supported}.*'"
    for method, parameters in hooks.items():
        found = getattr(trainer, method, None)
        if not found or list(inspect.signature(found).parameters) != ["self", *filter(None, parameters.split(", "))]:
            raise InputError(f"{name} {version} has no `{method}({parameters})`, which the guard needs. {advice}")
    if not f"{version}.".startswith(f"{supported}."):
        log.warning(
            "The guard is untested on %s %s, though it has the methods that it needs. %s", name, version, advice
        )
