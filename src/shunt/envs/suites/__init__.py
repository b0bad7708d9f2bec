"""Built-in, generated task suites."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shunt.config import Config
from shunt.core import Example
from shunt.envs.suites import lists, look


@dataclass(frozen=True)
class Suite:
    rows: Callable[[str], list[dict[str, Any]]]  # of the split "train", "validation" or "test"
    warm_start: Callable[[Config], Iterator[Sequence[Example]]]
    correct: Callable[..., list[bool]] | None = None  # reward and oracle, where there are no tests to run


BUILT_IN = {
    "lists": Suite(lists.suite_rows, lists.warm_start_batches),
    "look": Suite(look.suite_rows, look.warm_start_batches, look.correct),
}
