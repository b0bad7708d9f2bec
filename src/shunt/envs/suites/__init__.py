"""Built-in, generated task suites."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from shunt.config import Config
from shunt.core import Example, Pair
from shunt.envs.suites import hard, lists, look, two_forms


@dataclass(frozen=True)
class Suite:
    rows: Callable[[str], list[dict[str, Any]]]  # of the split "train", "validation" or "test"
    warm_start: Callable[[Config], Iterator[Sequence[Example]]]
    correct: Callable[..., list[bool]] | None = None  # reward and oracle, where there are no tests to run
    pairs: Sequence[Pair] = ()  # in place of the built-in ones


BUILT_IN = {
    "lists": Suite(lists.suite_rows, lists.warm_start_batches),
    "two_forms": Suite(lists.suite_rows, two_forms.warm_start_batches),
    "hard": Suite(hard.suite_rows, hard.warm_start_batches, pairs=hard.PAIRS),
    "look": Suite(look.suite_rows, look.warm_start_batches, look.correct),
}
