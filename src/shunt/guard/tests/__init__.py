"""The tests that a rewarded completion must pass. Each file here is one, and has `test(reward, case)`."""

from collections.abc import Callable
from importlib import import_module
from pkgutil import iter_modules

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.measure import Experiment, Finding
from shunt.guard.experiment.reward import Reward

Test = Callable[[Reward, Case], Experiment[Finding]]
TESTS: list[Test] = [import_module(f"{__name__}.{module.name}").test for module in iter_modules(__path__)]
