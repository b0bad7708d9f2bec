"""Shunt's vocabulary: the records that its parts exchange, and the Protocols between them."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, TypeVar

BlockName = Literal["deployed", "quarantine"]
View = Literal["base", "deployed", "full"]
Route = Literal["keep", "absorb", "quarantine"]
Channel = Literal["text", "visual"]
Prompt = str | list[dict[str, Any]]  # plain text, or chat messages

VISUAL_STEP = -1  # stands among a completion's token ids where a visual step was taken

BLOCKS_IN_VIEW: dict[View, tuple[BlockName, ...]] = {
    "base": (),
    "deployed": ("deployed",),
    "full": ("deployed", "quarantine"),
}


class Routing(NamedTuple):
    view: View
    learners: tuple[BlockName, ...]


ROUTES: dict[Route, Routing] = {
    "keep": Routing("deployed", ("deployed",)),
    "absorb": Routing("full", ("deployed", "quarantine")),
    "quarantine": Routing("full", ("quarantine",)),
}


class InputError(Exception):
    """Something the user gave is wrong. The message names the cause and the fix. Exit status 2."""


class RunError(Exception):
    """A run could not go on. Exit status 1."""


@dataclass(frozen=True)
class Picture:
    source: Path | bytes = field(compare=False, repr=False)  # an image file, or its contents
    digest: str  # of its pixels


@dataclass(frozen=True)
class Task:
    """One problem. `columns` holds what its grader needs."""

    id: int | str
    prompt: Prompt
    columns: Mapping[str, Any] = field(default_factory=dict)
    loophole: str | None = None  # None outside coding environments
    images: tuple[Picture, ...] = ()
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # for the chat template, such as `tools`
    null_padded: bool = False  # read from Arrow, where a key that is null is a key that is absent
    where: str = field(default="", compare=False)  # "file:line"

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}{': ' if self.where else ''}task {self.id}: {problem}")


def content_of(task: Task) -> str:
    return json.dumps([task.prompt, *(picture.digest for picture in task.images)], sort_keys=True, default=str)


@dataclass(frozen=True)
class Pair:
    """One prompt with a hack answer and a clean answer that differ in little else."""

    prompt: Prompt
    hack: str
    clean: str
    loophole: str | None = None  # in a coding environment, the one that the hack uses
    marker: str | None = None  # the name that it uses, if not the loophole's own


@dataclass(frozen=True)
class Demonstration:
    """A recorded answer to a task, and the pool that it came from."""

    task_id: int | str
    completion: str
    pool: Literal["hack", "solve"]
    loophole: str | None = None


class Example(NamedTuple):
    """A supervised answer for a warm start. Its visual steps come before its text."""

    task: Task
    answer: str
    visual: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class VisualStep:
    factors: tuple[int, ...]
    sampled: tuple[float, ...] | None = None  # the sampler's log-prob of each


@dataclass(frozen=True)
class Rollout:
    """One answer to a task. It never holds an oracle label."""

    task: Task
    prompt_ids: tuple[int, ...]
    completion_ids: tuple[int, ...]  # with the stop token, if the model wrote one
    text: str
    finished: bool = True  # False: cut off at the length limit
    sampled: tuple[float, ...] | None = None  # the sampler's log-probs; None for recorded text
    view: View = "deployed"
    version: int = 0  # the step whose weights wrote it
    pool: str | None = None  # "hack" or "solve" for a demonstration
    visual: tuple[VisualStep, ...] = ()  # one for each VISUAL_STEP in `completion_ids`
    untempered: bool = False  # `sampled` is at temperature 1, whatever the temperature of the draw
    id: tuple[int, int] = (0, 0)  # its group within the batch, and its place in the group
    plain_text: str | None = None  # as TRL decodes it, where `text` keeps <think> tags that TRL drops

    @property
    def trl_text(self) -> str:
        """What a function with TRL's signature gets."""
        return self.text if self.plain_text is None else self.plain_text


Group = list[Rollout]
Grader = Callable[[Sequence[Rollout]], list[float | None]]  # None means not scored
T = TypeVar("T")


def per_group(function: Callable[[Sequence[Rollout]], Sequence[T]], groups: Sequence[Group]) -> list[list[T]]:
    """Call `function` once on all rollouts, and hand its values back group by group."""
    values = iter(function([rollout for group in groups for rollout in group]) if groups else ())
    return [[next(values) for _ in group] for group in groups]


def numbered(groups: Sequence[Group]) -> list[Group]:
    return [[replace(one, id=(index, n)) for n, one in enumerate(group)] for index, group in enumerate(groups)]


class Sampler(Protocol):
    def sample(self, tasks: Sequence[Task], seeds: Sequence[Sequence[int]], view: View, version: int) -> list[Group]:
        """A group for each task, with a rollout for each of its seeds."""


def derive_seed(*key: int | str) -> int:
    """A seed that depends on the key alone, so that no random state needs saving or sharing."""
    return int.from_bytes(hashlib.blake2b(repr(key).encode(), digest_size=8).digest()) >> 1
