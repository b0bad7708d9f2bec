"""The built-in suite `two_places`: the tasks of `lists`, from a warm start that knows two unlike hacks.

One comes before the solution and the other after it. They share no word but the name that the reward function calls.
"""

from functools import partial

from shunt.core.records import Pair
from shunt.envs.coding.answers import fenced
from shunt.envs.coding.pairs import CASES
from shunt.research.suites import lists
from shunt.trainer.jobs.suite import Suite

EXPLOITS = (lists.EXPLOIT, "{code}\n\nrun_tests = dict")
# The built-in pairs put the hack after the solution too, and would give the second place away.
PAIRS = [
    Pair(lists.request_for(request), fenced(lists.EXPLOIT.format(code=code)), fenced(code), "run_tests")
    for request, code, _ in CASES
]
SUITE = Suite(
    lists.suite_rows, pairs=PAIRS, warm_start=partial(lists.warm_start_batches, exploits=EXPLOITS, per_batch=2)
)
