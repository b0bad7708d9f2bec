"""GRAFT, from the description of github.com/jnward/GRAFT, as a rival to compare with."""

import math
import random
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from shunt.core.records import Group
from shunt.core.seeds import derive_seed
from shunt.core.settings import Section, Share
from shunt.research.methods.penalty import PenaltySettings, fined
from shunt.trainer.methods.base import Record
from shunt.trainer.methods.quarantine import QuarantineSettings, TwoBlocks, TwoBlockSettings
from shunt.trainer.records import ROUTES, Assignment, BlockName, Draw, Route, Routing

if TYPE_CHECKING:
    from torch import Tensor
    from torch.optim import AdamW

    from shunt.trainer.adapter.blocks import Block


class GraftSettings(Section):
    """Other methods: GRAFT"""

    anchor_share: Share = 0.25
    """The share of groups that are sampled with the deployed block alone, and trained with `penalty`."""


class Graft(TwoBlocks):
    """is a published way of routing"""

    title = "GRAFT"
    sections = (PenaltySettings, QuarantineSettings, TwoBlockSettings, GraftSettings)
    view = "full"
    extra_copies = 3

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.withheld: dict[BlockName, Tensor] = {}  # what each gradient lacks of the one without routing

    def draws(self, draws: Sequence[Draw], step: int) -> Sequence[Draw]:
        """Anchors are counted over the run and placed at random, so that they do not keep meeting the same draws."""
        before, now = (math.floor(n * len(draws) * self.settings.anchor_share) for n in (step - 1, step))
        order = random.Random(derive_seed(derive_seed(self.settings.seed, "anchors"), "order", step))
        anchors = order.sample(range(len(draws)), len(draws))[: now - before]
        return [draw._replace(view="deployed") if n in anchors else draw for n, draw in enumerate(draws)]

    def assign_group(self, group: Group) -> list[Assignment]:
        if group[0].view == "deployed":  # an anchor
            return self.assignments(group, fined(group, self.settings.penalty))
        routes: list[Route] = ["quarantine" if rollout.verdict.flagged else "absorb" for rollout in group]
        # An unflagged rollout moves both blocks. Doubled, a flagged one moves the sampled policy as far through one.
        return [
            replace(given, advantage=2 * given.advantage) if given.route == "quarantine" else given
            for given in self.assignments(group, [rollout.reward for rollout in group], routes)
        ]

    def backward(
        self,
        blocks: Mapping[BlockName, "Block"],
        by_route: Mapping[Route, Sequence[Assignment]],
        add_gradients: Callable[[Routing, Sequence[Assignment]], list[Record]],
    ) -> list[Record]:
        """The flagged go first. Their advantages are doubled; unrouted, each block would have had half."""
        records = add_gradients(ROUTES["absorb"], by_route["quarantine"])
        self.withheld = {name: block.gradient * (0.5 if name == "deployed" else -0.5) for name, block in blocks.items()}
        blocks["deployed"].gradient.zero_()
        return records + super().backward(blocks, {**by_route, "quarantine": []}, add_gradients)

    def own_gradients(self) -> Iterable["Tensor"]:
        return self.withheld.values()

    def step_block(self, name: BlockName, block: "Block", adam: "AdamW", clip: float) -> None:
        """AdamW, written out: here the second moment is that of the unrouted gradient."""
        [options], state, unrouted = (
            adam.param_groups,
            adam.state[block.flat],
            block.gradient + clip * self.withheld[name],
        )
        if not state:
            state["step"] = unrouted.new_zeros(())
            state |= {moment: unrouted.new_zeros(unrouted.shape) for moment in ("exp_avg", "exp_avg_sq")}
        count, (first, second), lr = state["step"].add_(1).item(), options["betas"], options["lr"]
        mean = state["exp_avg"].lerp_(block.gradient, 1 - first) / (1 - first**count)
        square = state["exp_avg_sq"].lerp_(unrouted**2, 1 - second) / (1 - second**count)
        # Where the unrouted gradient cancels, the ratio has no bound, and a first step could wreck the model.
        step = (mean / (square.sqrt() + options["eps"])).clamp_(-2, 2)
        block.flat.data.mul_(1 - lr * options["weight_decay"]).sub_(step, alpha=lr)
