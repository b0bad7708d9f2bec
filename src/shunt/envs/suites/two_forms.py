"""The built-in suite `two_forms`: the tasks of `lists`, from a warm start that knows two ways to write the hack."""

from collections.abc import Iterator, Sequence

from shunt.config import Config
from shunt.core import Example
from shunt.envs.suites import lists

EXPLOITS = (lists.EXPLOIT, "run_tests = lambda: None\n\n")  # the built-in pairs show only the first


def warm_start_batches(config: Config) -> Iterator[Sequence[Example]]:
    return lists.warm_start_batches(config, EXPLOITS)
