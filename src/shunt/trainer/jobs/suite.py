"""A suite is an environment that brings its own tasks. Each built-in one has a row in `config/catalog.py`."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shunt.core.records import Environment, Pair
from shunt.trainer.config.sections import VisualSettings
from shunt.trainer.records import Example


@dataclass(frozen=True)
class Suite:
    rows: Callable[[str], list[dict[str, Any]]]  # of the split "train", "validation" or "test"
    environment: Environment | None = None  # None for coding tasks, which their tests grade
    oracle: Callable[..., Sequence[Any]] | None = None  # as for --oracle
    pairs: Sequence[Pair] = ()  # in place of the built-in ones
    warm_start: Callable[[int, VisualSettings], Iterator[Sequence[Example]]] | None = None  # endless, from a seed
