"""Shunt's own trainer needs packages that a plain install leaves out."""

from functools import cache
from importlib import import_module

from packaging.version import Version

from shunt.core.errors import InputError

OLDEST = {"torch": "2.9", "transformers": "5.27"}  # as in the extra `train`


class MissingExtra(InputError, ImportError):
    pass


@cache
def lacking() -> str | None:
    """What keeps Shunt from loading a model here."""
    for name, oldest in OLDEST.items():
        try:
            version = import_module(name).__version__
        except ImportError:
            return f"{name} is not installed"
        if Version(version).release < Version(oldest).release:
            return f"{name} {version} is older than {oldest}"
    return None


def require_train(what: str) -> None:
    if why := lacking():
        raise MissingExtra(
            f"{what} needs the extra `train`, since {why}. In Shunt's clone, run: pip install '.[train]'"
        )
