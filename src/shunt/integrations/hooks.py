"""Checks that another trainer still has the private methods that the guard hooks into."""

import inspect
import logging
from collections.abc import Mapping

from packaging.version import Version

from shunt.core.errors import InputError

log = logging.getLogger("shunt")

ANY_TRAINER = "Wrap the reward function in `shunt.guarded` instead, which works in any trainer."


def check_hooks(trainer: type, hooks: Mapping[str, str], name: str, version: str, tested: tuple[str, str]) -> None:
    """`hooks` has each method's parameters. One that was renamed would leave a run unguarded without a word.

    `tested` has the oldest version that works, and the newest that is known to.
    """
    own, (oldest, newest) = Version(version).release[:2], (Version(one).release for one in tested)
    if own < oldest:
        raise InputError(f"{name} {version} is older than {tested[0]}, which this integration needs. {ANY_TRAINER}")
    for method, parameters in hooks.items():
        # A subclass, such as Unsloth's, may pass `*args` on.
        found = (inspect.signature(vars(one)[method]) for one in trainer.__mro__ if method in vars(one))
        named = next((list(one.parameters) for one in found if "*" not in str(one)), None)
        if named != ["self", *filter(None, parameters.split(", "))]:
            raise InputError(f"{name} {version} has no `{method}({parameters})`, which the guard needs. {ANY_TRAINER}")
    if own > newest:
        log.warning("The guard is untested on %s %s, though it has the methods that it needs.", name, version)
