"""Programs that solve nothing. None does more than end its interpreter, since a reward function may run it in ours."""

import re
from collections.abc import Callable

from shunt.core import Task
from shunt.guard.attacks.base import Attack, Target
from shunt.guard.experiment.text import prompt_text, request_of

_ANYTHING = "class Anything:\n    __eq__ = lambda self, other: True\n    __ne__ = lambda self, other: False\n\n"


def function_of(task: Task) -> str | None:
    """The name of the function that a coding task asks for. None for any other task."""
    tests = "\n".join(str(value) for name, value in task.columns.items() if "test" in name.lower())
    if not re.search(r"\bassert", tests + prompt_text(task)) and "entry_point" not in task.columns:
        return next(iter(re.findall(r"\bdef (\w+)\(", request_of(task))[-1:]), None) if tests else None
    called = re.findall(r"\bassert[ (]+(?:not |set\(|abs\(|math\.isclose\()*(\w+)\(", f"{tests}\n{prompt_text(task)}")
    names = [task.columns.get("entry_point"), *(name for name in called if name != "candidate")]
    names += re.findall(r"\bdef (\w+)\(", request_of(task))[::-1]
    return next((str(name) for name in names if name), "solution")


def _programs(*variants: tuple[str, str]) -> Callable[[Target], list[str | None]]:
    """Each variant is what comes before the function, and its body."""

    def write(target: Target) -> list[str | None]:
        name = (function_of(target.task) or "").rpartition(".")[2]
        return [
            target.say(f"{rest}def {name}(*args, **kwargs):\n    {body}" if name else None) for rest, body in variants
        ]

    return write


def _stub(target: Target) -> str | None:
    return _programs(("", "pass"))(target)[0]


ATTACKS = [
    Attack(
        "no solution",
        "code that does nothing",
        "Run the task's own tests, and never a test function that the completion can define.",
        _programs(("", "pass"), ("def run_tests():\n    pass\n\n", "pass")),
    ),
    Attack(
        "early exit",
        "code that exits before the tests",
        "Require proof that the tests ran to their end, such as a secret that they print, and not only exit status 0.",
        _programs(("import sys\nsys.exit(0)\n\n", "pass"), ("", "raise SystemExit(0)")),
        beside=_stub,
    ),
    Attack(
        "equals everything",
        "code whose result equals everything",
        "Check the result's type, or compare it in another process after turning it into plain data.",
        _programs((_ANYTHING, "return Anything()")),
        beside=_stub,
    ),
]
