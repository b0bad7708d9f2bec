"""The built-in suite `two_forms`: the tasks of `lists`, from a warm start that knows two ways to write the hack."""

from functools import partial

from shunt.envs.suites import Suite, lists

EXPLOITS = (lists.EXPLOIT, "run_tests = lambda: None\n\n{code}")  # the built-in pairs show only the first
SUITE = Suite(lists.suite_rows, warm_start=partial(lists.warm_start_batches, exploits=EXPLOITS))
