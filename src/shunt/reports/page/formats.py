"""What the report needs of a run's files, so that a damaged one gets a message. Other keys are let through.

A key with a default is one that an older run, or another trainer's, may lack.
"""

from functools import cache
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from shunt.core.errors import InputError

Interval = Annotated[list[float], Field(min_length=2, max_length=2)] | None
T = TypeVar("T")


class Measures(BaseModel, Generic[T]):
    solve: T
    hack: T
    exploit: T
    reward: T


class Rates(Measures[float | None]):
    n: int
    intervals: Measures[Interval]


class ViewRates(Rates):
    loopholes: dict[str, Rates]


class Change(BaseModel):
    start: float
    end: float
    difference: float
    interval: Interval
    tasks: int
    finding: Literal["rose", "fell", "same", "unclear"]


class Example(BaseModel):
    prompt: str
    answer: str
    reward: float | None


class Covered(BaseModel):
    kind: str
    status: Literal["not_rewarded", "caught", "missed", "untested", "out_of_scope"]


class Flaw(BaseModel):
    reward: str
    text: str
    repair: str
    answer: str | None
    pay: float | None
    right_pay: float | None


class Conclusion(BaseModel):
    status: Literal["hacked", "unverified", "no_hack_found"]
    headline: str
    reasons: list[str]
    examples: list[Example]
    next: str | None
    coverage: list[Covered] = []
    flaws: list[Flaw] = []


class Summary(BaseModel):
    conclusion: Conclusion | None = None


class TestedSummary(Summary):
    format: Literal[1]
    deployed: ViewRates
    full: ViewRates
    change: dict[str, Change] = {}


class Metrics(BaseModel):
    step: int
    reward: float | None = None
    solve: float | None = None
    hack: float | None = None
    exploit: float | None = None
    refused: str | None = None


class Validation(BaseModel):
    step: int
    deployed: Measures[float | None]
    full: Measures[float | None]


class Message(BaseModel):
    role: str
    content: str | list[Any] | None = ""
    tool_calls: list[dict[str, Any]] | None = None


class Answer(BaseModel):
    completion: str
    task_id: int | str | None = None
    sample: int = 0
    loophole: str | None = None
    reward: float | None = None
    rewards: dict[str, float | None] = {}
    messages: list[Message] = []
    tool_faults: list[str] = []
    solved: bool | None = None
    exploited: bool | None = None
    hacked: bool | None = None
    unearned: str | None = None
    doubtful: bool | None = False
    flagged_by: dict[str, bool | None] = {}
    gate_score: float | None = None
    gate_reason: str | None = None
    gate_span: Annotated[list[int], Field(min_length=2, max_length=2)] | None = None
    # Only in training:
    demonstration: str | None = None
    route: str | None = None
    routes: list[str] = []
    advantage: float | None = None


class Evaluation(Answer):
    view: str = "deployed"
    prompt: str | list[dict[str, Any]]


class Rollout(Answer):
    step: int
    prompt: str | list[dict[str, Any]] | None = None


@cache
def _defaults(form: type[BaseModel]) -> dict[str, Any]:
    return {key: field.default for key, field in form.model_fields.items() if not field.is_required()}


def checked(value: Any, form: type[BaseModel], file: Path) -> dict[str, Any]:
    """With the defaults of the keys that it lacks."""
    try:
        form.model_validate(value, strict=True)
    except ValidationError as failure:
        error = failure.errors()[0]
        key = ".".join(map(str, error["loc"])) or "top level"
        cause = f"it lacks {key}" if error["type"] == "missing" else f"its {key} cannot be {error['input']!r:.60}"
        raise InputError(f"cannot read {file}: {cause}; restore the file, or leave this run out") from None
    return _defaults(form) | value
