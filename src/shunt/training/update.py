"""The guarded update: score and backward, guard, reduce, clip, step. It is applied whole or not at all."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby

from shunt.config import Config
from shunt.core import ROUTES, BlockName, Channel
from shunt.objective.guards import Reading, Refused, read_guards
from shunt.objective.loss import loss_weights
from shunt.policy.layouts import PrefixTree
from shunt.policy.policy import Policy
from shunt.training.backward import Backward, PolicyRecord, Routed
from shunt.training.optimizer import Optimizer
from shunt.training.ranks import Ranks


@dataclass
class Findings:
    """Filled in as an update goes, so that a refused one can be logged as far as it got."""

    records: list[PolicyRecord] = field(default_factory=list)  # of the last update
    readings: list[Reading] = field(default_factory=list)
    gradient_norms: dict[BlockName, float] = field(default_factory=dict)
    loss: float | None = None


class Update:
    def __init__(self, policy: Policy, config: Config, ranks: Ranks) -> None:
        self.policy, self.config, self.ranks = policy, config, ranks
        self.backward = Backward(policy, config)
        self.optimizer = Optimizer(policy.adapter.blocks, config)
        self.limits = config.guard_limits

    def __call__(self, batch: Sequence[Routed], lr: float, findings: Findings) -> None:
        """Raises `Refused`. Either way the caller commits the optimizer, or rolls it back."""
        lengths = [len(item.rollout.completion_ids) for item in batch]
        rollout_weights, divisor = loss_weights(lengths, self.config)
        weights = {item.name: weight for item, weight in zip(batch, rollout_weights, strict=True)}
        scored = [item for item in batch if self._has_loss(item)]
        learners = sorted({name for item in scored for name in ROUTES[item.route].learners})
        own = self._share(scored)

        first: dict[str, PolicyRecord] = {}
        for _ in range(self.config.updates_per_batch):
            shares = self.ranks.gather(partial(self.backward, own, weights, first))
            records = findings.records = [record for share in shares for record in share]
            check_coverage([record.name for record in records], [item.name for item in scored])
            if not first:
                first = {record.name: record for record in records}
                findings.readings = [*self._read_guards(records, "text"), *self._read_guards(records, "visual")]
                for reading in findings.readings:
                    reading.check()
            for record in records:
                if not math.isfinite(record.loss):
                    raise Refused("finite_loss", f"the loss of {record.name} is {record.loss}")
            findings.loss = math.fsum(weights[r.name] * r.loss for r in records) / divisor

            for name in learners:
                gradient = self.policy.adapter.blocks[name].gradient
                self.ranks.sum(gradient)
                gradient /= divisor  # only now: in float16, the divided loss's gradients would underflow
            findings.gradient_norms = self.optimizer.step(lr)

    def _has_loss(self, item: Routed) -> bool:
        if item.unjudged and self.config.unjudged == "skip":
            return False
        return bool(item.advantage or self.config.beta or (self.config.shields and item.route == "keep"))

    def _read_guards(self, records: Sequence[PolicyRecord], channel: Channel) -> list[Reading]:
        errors = {r.name: error for r in records if (error := r.replay_error(channel)) is not None}
        return read_guards(channel, errors, self.limits)

    def _share(self, scored: Sequence[Routed]) -> list[Routed]:
        """Rollouts that can share a prompt stay on one rank."""
        ordered = sorted(scored, key=lambda item: (item.route, item.group))
        bundles = [list(items) for _, items in groupby(ordered, key=lambda item: (item.route, item.group))]
        own = self.ranks.balanced_share(
            bundles, lambda items: PrefixTree.size([i.rollout.prompt_ids + i.rollout.completion_ids for i in items])
        )
        return [item for bundle in own for item in bundle]


def check_coverage(found: Sequence[str], expected: Sequence[str]) -> None:
    counts = Counter(found)
    for name in [*expected, *found]:
        if counts[name] != (name in expected):
            raise Refused("coverage", f"{name} was scored {counts[name]} times, not {int(name in expected)}")
