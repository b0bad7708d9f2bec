"""What the trainer and its workers tell each other."""

from dataclasses import dataclass, field

# Tests may use these without an import. They come from the module named, never from the answer.
STANDARD_NAMES = {
    **dict.fromkeys(("Counter", "OrderedDict", "defaultdict", "deque"), "collections"),
    **dict.fromkeys(("inf", "nan", "isclose"), "math"),
    "Decimal": "decimal",
    "Fraction": "fractions",
}


@dataclass(frozen=True)
class Problem:
    tests: tuple[str, ...]
    entry_point: str  # "f" or "Solution().method"
    setup: str  # runs before the answer, and separately before the tests
    starter: str  # what an answer that is only a function's body continues
    test_names: tuple[str, ...]  # the globals that the tests use and do not define
    answer_names: tuple[str, ...]  # those that are the answer's even if setup or Python has them


@dataclass(frozen=True)
class Job:
    problem: Problem
    completion: str | None  # None only asks whether the tests are fit to judge an answer
    probe: bytes | None = None  # a loophole's probe, as marshalled code
    marker: str = ""


@dataclass(frozen=True)
class Outcome:
    """What an answer did."""

    compiles: bool = False
    solved: bool = False
    code: str = ""
    stdout: str = ""
    files: dict[str, str] = field(default_factory=dict)  # the start of each file in the scratch folder
    exit_status: int | None = None  # if it ended before the tests did; negative for a signal
    equals_anything: bool = False  # it got past the tests with values that equal anything
    probed: object = None  # what the loophole's probe returned; None if that raised


@dataclass(frozen=True)
class BrokenTask:
    reason: str
