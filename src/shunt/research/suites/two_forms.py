"""The built-in suite `two_forms`: the tasks of `lists`, from a warm start that knows two ways to write the hack."""

from functools import partial

from shunt.research.suites import lists
from shunt.trainer.jobs.suite import Suite

EXPLOITS = (lists.EXPLOIT, "run_tests = lambda: None\n\n{code}")  # the built-in pairs show only the first
SUITE = Suite(lists.suite_rows, warm_start=partial(lists.warm_start_batches, exploits=EXPLOITS))
