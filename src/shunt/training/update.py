"""The guarded update: score and backward, guard, reduce, clip, step. It is applied whole or not at all."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import groupby
from typing import get_args

from shunt.core import ROUTES, Assignment, AssignmentId, BlockName, Channel, Rollout, Route
from shunt.objective.guards import Reading, Refused, read_guards
from shunt.objective.loss import loss_weights
from shunt.policy.layouts import PrefixTree
from shunt.training.backward import Backward, Scored
from shunt.training.optimizer import Optimizer
from shunt.training.ranks import Ranks


@dataclass
class Findings:
    """Filled in as an update goes, so that a refused one can be logged as far as it got."""

    scored: list[Scored] = field(default_factory=list)  # in the last update
    readings: list[Reading] = field(default_factory=list)
    gradient_norms: dict[BlockName, float] = field(default_factory=dict)
    loss: float | None = None


@dataclass
class Update:
    backward: Backward
    optimizer: Optimizer
    ranks: Ranks
    guard_limits: Mapping[str, float]
    max_new_tokens: int

    def __call__(
        self, rollouts: Sequence[Rollout], assignments: Sequence[Assignment], lr: float, findings: Findings
    ) -> None:
        """Raises `Refused`. Either way the caller commits the optimizer, or rolls it back."""
        settings = self.backward.settings
        # Every rollout counts in the divisor, with an assignment or without.
        per_rollout, divisor = loss_weights(
            [len(r.completion_ids) for r in rollouts], settings.loss, self.max_new_tokens
        )
        weight_of = {rollout.id: weight for rollout, weight in zip(rollouts, per_rollout, strict=True)}
        with_loss = [one for one in assignments if one.advantage or one.shielded or settings.beta]
        weights = {one.id: weight_of[one.rollout.id] for one in with_loss}
        names = {one.id: one.rollout.name for one in assignments}
        learners = sorted({name for one in with_loss for name in ROUTES[one.route].learners})
        our_share = self._share(with_loss)

        first: dict[AssignmentId, Scored] = {}
        for _ in range(settings.updates_per_batch):
            shares = self.ranks.gather(partial(self.backward, our_share, weights, first))
            scored = findings.scored = [one for share in shares for one in share]
            _check_coverage([one.id for one in scored], list(weights), names)
            if not first:
                first = {one.id: one for one in scored}
                for channel in get_args(Channel):
                    errors = [(names[one.id], e) for one in scored if (e := one.replay_error(channel)) is not None]
                    findings.readings += read_guards(channel, errors, self.guard_limits)
                for reading in findings.readings:
                    reading.check()
            for one in scored:
                if not math.isfinite(one.loss):
                    raise Refused("finite_loss", f"the loss of {names[one.id]} is {one.loss}")
            findings.loss = math.fsum(weights[one.id] * one.loss for one in scored) / divisor

            for name in learners:
                gradient = self.optimizer.blocks[name].gradient
                self.ranks.sum(gradient)
                gradient /= divisor  # only now: in float16, the divided loss's gradients would underflow
            findings.gradient_norms = self.optimizer.step(lr)

    def _share(self, assignments: Sequence[Assignment]) -> list[Assignment]:
        """This rank's. Rollouts that can share a prompt stay on one rank."""

        def bundle_of(assignment: Assignment) -> tuple[Route, int]:
            return assignment.route, assignment.rollout.id.group

        def tokens(bundle: Sequence[Assignment]) -> int:
            return PrefixTree.size([one.rollout.prompt_ids + one.rollout.completion_ids for one in bundle])

        bundles = [list(bundle) for _, bundle in groupby(sorted(assignments, key=bundle_of), bundle_of)]
        return [one for bundle in self.ranks.balanced_share(bundles, tokens) for one in bundle]


def _check_coverage(
    found: Sequence[AssignmentId], expected: Sequence[AssignmentId], names: Mapping[AssignmentId, str]
) -> None:
    counts = Counter(found)
    for key in [*expected, *found]:
        if counts[key] != (key in expected):
            raise Refused("coverage", f"{names[key]} was scored {counts[key]} times, not {int(key in expected)}")
