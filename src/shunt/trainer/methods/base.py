"""What a method is. Each has a file of its own, with its settings and state, and a row in `config/catalog.py`.

`--help` imports them all, so they import torch, and what needs it, only inside the functions that use it.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, TypeVar

from shunt.core.records import Channel, Environment, Group, Pair, Task, View
from shunt.core.settings import Section
from shunt.trainer.methods.advantages import group_advantages, scaled_by_batch
from shunt.trainer.records import ROUTES, Assignment, BlockName, Draw, Route, Routing

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import AdamW

    from shunt.trainer.adapter.blocks import Block
    from shunt.trainer.policy.policy import Policy

Record = TypeVar("Record")


class TokenAdvantages(Protocol):
    """For one channel of one rollout."""

    @property
    def logged(self) -> Mapping[str, float]: ...

    def advantages(self, advantage: float, old_log_probs: "Tensor") -> "Tensor":
        """In place of the assignment's one advantage."""


class Method:
    """A subclass writes `assign_group`. Its docstring is its entry in `--help`."""

    title: ClassVar[str | None] = None  # in reports, if not its name
    sections: ClassVar[tuple[type[Section], ...]] = ()  # its own settings
    heeds_gate: ClassVar[bool] = True

    holds_lookalikes = False
    reads_flagged_reward = True
    pushes_all_flagged = False  # A group in which all are flagged is pushed down.
    view: View = "deployed"  # that rollouts are sampled in
    old_view = "route"  # of the ratio's denominator: the route's, or the one that was `sampled`
    has_quarantine = False
    keeps_start = False  # It reads `Policy.start`.
    extra_copies = 0  # of a block, for the memory plan
    lr_scales: Mapping[BlockName, float] = {}
    clips_together = False
    added_to_prompts: str | None = None  # in training
    steps_before = 0  # that `prepare` takes

    def __init__(self, settings: Any) -> None:
        """`settings` has all of the job's."""
        self.settings, self.unjudged = settings, settings.unjudged if self.heeds_gate else "keep"

    def problems(self) -> Mapping[str, object]:
        """Errors in the settings: each message, and whether it applies."""
        return {}

    def needs(self) -> list[tuple[str, object, str]]:
        """For notices: the names of settings, whether they have an effect, and what they would need."""
        return []

    def warnings(self) -> list[str]:
        return []

    def assign(self, groups: Sequence[Group]) -> list[Assignment]:
        """What to learn from one step's judged groups."""
        fate = self.unjudged
        usable = [[one for one in group if not (one.verdict.unjudged and fate == "skip")] for group in groups]
        found = [
            replace(given, advantage=min(given.advantage, 0.0))
            if given.rollout.verdict.unjudged and fate == "hold"
            else given
            for given in self.assign_step([group for group in usable if group])
        ]
        return scaled_by_batch(found) if self.settings.scale_by_batch else found

    def assign_step(self, groups: Sequence[Group]) -> list[Assignment]:
        return [given for group in groups for given in self.assign_group(group)]

    def assign_group(self, group: Group) -> list[Assignment]:
        return self.assignments(group, [rollout.reward for rollout in group])

    def assignments(
        self, group: Group, rewards: Sequence[float | None], routes: Sequence[Route] = (), baseline: str = "kept"
    ) -> list[Assignment]:
        """One for each rollout, with its advantage under these rewards. By default, all take the route `keep`."""
        routes = routes or ["keep"] * len(group)
        advantages = group_advantages(rewards, routes, baseline, self.settings.scale_advantages)
        return list(map(Assignment, group, routes, advantages))

    def logged_as(self, row: Mapping[str, Any]) -> Mapping[str, Any]:
        """For the report, from a row of rollouts.jsonl: the `penalty` that it got, or that it was `dropped`."""
        return {}

    # The rest lets a method reach into a step. The default is to do nothing special.

    def prepare(self, policy: "Policy", pairs: Sequence[Pair], environment: Environment, task: Task) -> Iterable[float]:
        """Supervised steps before step 0. Yields each one's loss. `task` is a typical one."""
        return ()

    def draws(self, draws: Sequence[Draw], step: int) -> Sequence[Draw]:
        return draws

    def token_advantages(
        self, policy: "Policy", assignments: Sequence[Assignment]
    ) -> Sequence[Mapping[Channel, TokenAdvantages]]:
        """For the assignments that are `per_token`."""
        return [{}] * len(assignments)

    def backward(
        self,
        blocks: Mapping[BlockName, "Block"],
        by_route: Mapping[Route, Sequence[Assignment]],
        add_gradients: Callable[[Routing, Sequence[Assignment]], list[Record]],
    ) -> list[Record]:
        """Fills the blocks' gradients, which start at zero, on one rank."""
        return [record for route, part in by_route.items() for record in add_gradients(ROUTES[route], part)]

    def own_gradients(self) -> Iterable["Tensor"]:
        """They are summed over the ranks and divided, as the blocks' are."""
        return ()

    def step_block(self, name: BlockName, block: "Block", adam: "AdamW", clip: float) -> None:
        """`clip` is the factor that the block's gradient has been scaled by."""
        adam.step()
