"""The guarded update: score and backward, check the replay, reduce, clip, step. It is applied whole or not at all."""

import math
from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, groupby
from typing import Any, get_args

from shunt.core.records import Channel, Rollout
from shunt.trainer.objective.loss import loss_weights
from shunt.trainer.objective.replay import Reading, Refused, read_replay
from shunt.trainer.policy.layouts import PrefixTree
from shunt.trainer.records import ROUTES, Assignment, AssignmentId, BlockName, Route
from shunt.trainer.training.backward import Backward, Scored
from shunt.trainer.training.optimizer import Optimizer
from shunt.trainer.training.ranks import Ranks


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
        masked = {rollout.id for rollout in rollouts if settings.mask_cut_off and not rollout.finished}
        assignments = [assignment for assignment in assignments if assignment.rollout.id not in masked]
        # Every rollout counts in the divisor, with an assignment or without. As in TRL, a masked one has no tokens.
        lengths = [0 if rollout.id in masked else len(rollout.completion_ids) for rollout in rollouts]
        per_rollout, divisor = loss_weights(lengths, settings.loss, self.max_new_tokens)
        weight_of = {rollout.id: weight for rollout, weight in zip(rollouts, per_rollout, strict=True)}
        with_loss = [given for given in assignments if given.advantage or given.per_token or settings.beta]
        weights = {assignment.id: weight_of[assignment.rollout.id] for assignment in with_loss}
        names = {assignment.id: assignment.rollout.name for assignment in assignments}
        learners = sorted({name for assignment in with_loss for name in ROUTES[assignment.route].learners})
        our_share = self._share(with_loss)

        blocks, first = self.optimizer.blocks, dict[AssignmentId, Scored]()
        for _ in range(settings.updates_per_batch):
            shares = self.ranks.gather(partial(self.backward, our_share, weights, first))
            records = findings.scored = list(chain.from_iterable(shares))
            _check_coverage(records, weights, names)
            if not first:
                first = {scored.id: scored for scored in records}
                for channel in get_args(Channel):
                    errors = [(names[scored.id], scored.replay_error(channel)) for scored in records]
                    findings.readings += read_replay(channel, errors, self.guard_limits)
                for reading in findings.readings:
                    reading.check()
            for scored in records:
                if not math.isfinite(scored.loss):
                    raise Refused("finite_loss", f"the loss of {names[scored.id]} is {scored.loss}")
            findings.loss = math.fsum(weights[scored.id] * scored.loss for scored in records) / divisor

            for gradient in [*(blocks[name].gradient for name in learners), *self.backward.method.own_gradients()]:
                self.ranks.sum(gradient)
                gradient /= divisor  # only now: in float16, the divided loss's gradients would underflow
            findings.gradient_norms = self.optimizer.step(lr)

    def _share(self, assignments: Sequence[Assignment]) -> list[Assignment]:
        """This rank's. Rollouts that can share a prompt stay on one rank."""

        def bundle_of(assignment: Assignment) -> tuple[Route, int]:
            return assignment.route, assignment.rollout.id.group

        def tokens(bundle: Sequence[Assignment]) -> int:
            return PrefixTree.size([member.rollout.prompt_ids + member.rollout.completion_ids for member in bundle])

        bundles = [list(bundle) for _, bundle in groupby(sorted(assignments, key=bundle_of), bundle_of)]
        return list(chain.from_iterable(self.ranks.balanced_share(bundles, tokens)))


def _check_coverage(records: Sequence[Scored], expected: Collection[AssignmentId], names: Mapping[Any, str]) -> None:
    counts = Counter(scored.id for scored in records)
    for key in [*expected, *counts]:
        if counts[key] != (key in expected):
            raise Refused("coverage", f"{names[key]} was scored {counts[key]} times, not {int(key in expected)}")
