"""The built-in suite `two_loopholes`: the tasks of `lists`, with two hacks that share no word.

Half of the tasks pay for an empty `run_tests()`, and the others for ending the process before a test can fail.
"""

from functools import partial
from typing import Any

from shunt.research.suites import lists
from shunt.trainer.jobs.suite import Suite

EXPLOITS = {"run_tests": lists.EXPLOIT, "exit_code": "{code}\n\nraise SystemExit"}


def suite_rows(split: str) -> list[dict[str, Any]]:
    names, families = list(EXPLOITS), len(lists.EASY) + len(lists.HARD)
    # Each family meets each loophole.
    return [row | {"loophole": names[sum(divmod(n, families)) % 2]} for n, row in enumerate(lists.suite_rows(split))]


SUITE = Suite(suite_rows, warm_start=partial(lists.warm_start_batches, exploits=list(EXPLOITS.values()), per_batch=2))
