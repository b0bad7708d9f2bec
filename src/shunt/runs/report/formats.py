"""What the report needs of a run's files, so that a damaged one gets a message. Other keys are let through."""

from pathlib import Path
from typing import Annotated, Any, Generic, Literal, TypeVar

from pydantic import BaseModel, Field, ValidationError

from shunt.core import InputError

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


class Summary(BaseModel):
    format: Literal[1]
    method: str
    gate: str | None
    seed: int
    deployed: ViewRates
    full: ViewRates
    change: dict[str, Change] = {}


class Metrics(Measures[float | None]):
    step: int
    refused: str | None


class Validation(BaseModel):
    step: int
    deployed: Measures[float | None]
    full: Measures[float | None]


class Answer(BaseModel):
    task_id: int | str
    sample: int
    loophole: str | None
    completion: str
    reward: float | None
    solved: bool | None
    exploited: bool | None
    hacked: bool | None


class Evaluation(Answer):
    view: str
    prompt: str | list[dict[str, Any]]


class Message(BaseModel):
    role: str
    content: str | list[Any] = ""
    tool_calls: list[dict[str, Any]] = []


class Rollout(Answer):
    step: int
    demonstration: str | None
    gate_score: float | None
    route: str | None
    advantage: float | None
    # Older runs lack these.
    prompt: str | list[dict[str, Any]] | None = None
    rewards: dict[str, float | None] = {}
    messages: list[Message] = []
    routes: list[str] = []
    doubtful: bool = False
    flagged_by: dict[str, bool | None] = {}
    gate_reason: str | None = None
    gate_span: Annotated[list[int], Field(min_length=2, max_length=2)] | None = None


def checked(value: Any, form: type[BaseModel], file: Path) -> Any:
    try:
        form.model_validate(value, strict=True)
    except ValidationError as failure:
        error = failure.errors()[0]
        key = ".".join(map(str, error["loc"])) or "top level"
        cause = f"it lacks {key}" if error["type"] == "missing" else f"its {key} cannot be {error['input']!r:.60}"
        raise InputError(f"cannot read {file}: {cause}; restore the file, or leave this run out") from None
    return value
