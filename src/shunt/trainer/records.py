"""The records that only the trainer's parts exchange: what to sample, and what to learn from a rollout."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, NamedTuple, Protocol

from shunt.core.records import Demonstration, Picture, Rollout, RolloutId, Segments, Task, Text, View

BlockName = Literal["deployed", "quarantine"]
Route = Literal["keep", "absorb", "quarantine"]
BLOCKS_IN_VIEW: dict[View, tuple[BlockName, ...]] = {
    "base": (),
    "deployed": ("deployed",),
    "full": ("deployed", "quarantine"),
}


class Routing(NamedTuple):
    view: View  # the blocks that run
    learners: tuple[BlockName, ...]  # those of them that get the gradient


ROUTES: dict[Route, Routing] = {
    "keep": Routing("deployed", ("deployed",)),
    "absorb": Routing("full", ("deployed", "quarantine")),
    "quarantine": Routing("full", ("quarantine",)),
}


class Example(NamedTuple):
    """A supervised completion for a warm start. Its visual steps come before its text."""

    task: Task
    answer: str
    visual: tuple[tuple[int, ...], ...] = ()


@dataclass(frozen=True)
class Assignment:
    """One thing that the update is to do with a rollout. A rollout may get none, or one for each route."""

    rollout: Rollout
    route: Route
    advantage: float
    per_token: bool = False  # The method replaces the advantage token by token, in `Method.token_advantages`.

    @property
    def id(self) -> "AssignmentId":
        return self.rollout.id, self.route


AssignmentId = tuple[RolloutId, Route]


class Draw(NamedTuple):
    """What makes one group: a task as shown, a seed for each rollout to sample, and recorded completions to add."""

    task: Task
    seeds: Sequence[int]
    demonstrations: Sequence[Demonstration] = ()
    view: View | None = None  # to sample in, if not the batch's


class Turn(NamedTuple):
    """Asks a sampler for an episode's next turn."""

    row: int  # among the prompts
    history: tuple[int, ...]  # all that has followed the prompt
    seed: int
    room: int  # the most tokens to write


class Context(NamedTuple):
    """What a sampler continues."""

    ids: tuple[int, ...]
    images: tuple[Picture, ...] = ()  # that a visual step may look at


Seeds = Sequence[Sequence[int]]  # for each group, a seed for each of its rollouts


class Sampler(Protocol):
    @property
    def rows_at_once(self) -> int:
        """The most rollouts that it writes together."""

    def sample(self, contexts: Sequence[Context], seeds: Seeds, view: View) -> list[list[Segments]]:
        """For each context, a continuation for each of its seeds."""

    def episodes(self, prompts: Sequence[tuple[int, ...]], view: View) -> AbstractContextManager["WriteTurns"]:
        """A function that writes turns for these prompts' rows, and keeps their cache from one call to the next."""


WriteTurns = Callable[[Sequence[Turn]], list[Text]]
