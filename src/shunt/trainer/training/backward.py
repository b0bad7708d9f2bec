"""Scores one rank's assignments, and sends each one's gradient to the blocks that its route names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from shunt.core.records import Channel, Rollout, RolloutId
from shunt.trainer.config.sections import LossSettings
from shunt.trainer.methods.base import Method, TokenAdvantages
from shunt.trainer.objective.loss import LogProbs, Terms, channel_loss
from shunt.trainer.policy.policy import Policy, Scores
from shunt.trainer.records import ROUTES, Assignment, AssignmentId, Routing


@dataclass(frozen=True)
class Scored:
    """What scoring found out about one assignment, for each channel that its rollout used."""

    id: AssignmentId
    loss: float
    log_probs: dict[Channel, LogProbs]
    terms: dict[Channel, Terms]
    per_token: Mapping[Channel, TokenAdvantages]

    def replay_error(self, channel: Channel) -> Tensor | None:
        found = self.log_probs.get(channel)
        return None if found is None or found.sampled is None else found.replay - found.sampled


Weights = Mapping[AssignmentId, float]  # of each assignment's loss in the sum
FirstUpdate = Mapping[AssignmentId, Scored]  # what a batch's first update found; empty during that update


@dataclass
class Backward:
    policy: Policy
    settings: LossSettings
    temperature: float
    method: Method
    _replays: dict[RolloutId, Scores] = field(default_factory=dict)  # A rollout with two assignments needs one.

    def __call__(self, assignments: Sequence[Assignment], weights: Weights, first: FirstUpdate) -> list[Scored]:
        """Set the blocks' gradients to those of the weighted sum of the losses."""
        return self.policy.within_memory(partial(self._attempt, assignments, weights, first))

    def _attempt(self, assignments: Sequence[Assignment], weights: Weights, first: FirstUpdate) -> list[Scored]:
        by_route = {route: [given for given in assignments if given.route == route] for route in ROUTES}
        self._replays.clear()
        for block in self.policy.adapter.blocks.values():
            block.gradient.zero_()
        return self.method.backward(self.policy.adapter.blocks, by_route, partial(self._route, weights, first))

    def _route(
        self, weights: Weights, first: FirstUpdate, route: Routing, assignments: Sequence[Assignment]
    ) -> list[Scored]:
        """Add the gradients of assignments that all have one route."""
        if not assignments:
            return []
        rollouts = [assignment.rollout for assignment in assignments]
        # The passes without gradient, by index. Each runs only if it is needed, and only in the first update.
        starts: dict[int, Scores] = {}
        per_token: dict[int, Mapping[Channel, TokenAdvantages]] = {}
        if not first and rollouts[0].view != route.view:  # Otherwise the pass with gradient is the replay too.
            new = [rollout for rollout in rollouts if rollout.id not in self._replays]
            replayed = self.policy.score(new, rollouts[0].view, self.temperature)
            self._replays.update(zip((rollout.id for rollout in new), replayed, strict=True))
        if not first and self.settings.beta:
            starts = dict(enumerate(self.policy.score_at_start(rollouts, route.view, self.temperature)))
        if not first and (own := {index: given for index, given in enumerate(assignments) if given.per_token}):
            per_token = dict(zip(own, self.method.token_advantages(self.policy, list(own.values())), strict=True))
        records = []

        def loss_of(index: int, current: Scores) -> Tensor:
            assignment = assignments[index]
            if first:  # All but the current log-probs stay as the first update found them.
                fixed, by_token = first[assignment.id].log_probs, first[assignment.id].per_token
            else:
                if assignment.rollout.view == route.view:
                    self._replays[assignment.rollout.id] = {c: choices.detach() for c, choices in current.items()}
                replay, start = self._replays[assignment.rollout.id], starts.get(index, {})
                fixed = {c: self._log_probs(rollouts[index], c, current, replay, start) for c in current}
                by_token = per_token.get(index, {})
            loss, scored = self._loss(assignment, current, fixed, by_token)
            records.append(scored)
            return weights[assignment.id] * loss

        self.policy.backward(rollouts, route, self.temperature, loss_of)
        return records

    def _log_probs(self, rollout: Rollout, channel: Channel, now: Scores, replays: Scores, start: Scores) -> LogProbs:
        current, replayed, reported = now[channel].chosen, replays[channel], rollout.sampled_in(channel)
        replay = replayed.chosen
        sampled = None if reported is None else torch.tensor(reported)
        if sampled is not None and replayed.untempered is not None:
            sampled = replay - (replayed.untempered - sampled)  # the same error, at our temperature
        old = replay if self.method.old_view == "sampled" else current.detach()
        reference, reference_options, _ = start.get(channel, (None, None, None))
        return LogProbs(current, old, replay, sampled, reference, None, reference_options)

    def _loss(
        self,
        assignment: Assignment,
        current: Scores,
        fixed: Mapping[Channel, LogProbs],
        per_token: Mapping[Channel, TokenAdvantages],
    ) -> tuple[Tensor, Scored]:
        settings, advantage, log_probs, terms = self.settings, assignment.advantage, {}, {}
        for channel, choices in current.items():
            found = replace(fixed[channel], current=choices.chosen, options=choices.options if settings.beta else None)
            advantages = per_token[channel].advantages(advantage, found.old) if per_token else advantage
            log_probs[channel], terms[channel] = found.detach(), channel_loss(found, advantages, settings)
        weights = {"text": settings.text_weight, "visual": settings.visual_weight}
        loss = torch.stack([weights[channel] * term.loss for channel, term in terms.items()]).sum()
        terms = {channel: replace(term, loss=term.loss.detach()) for channel, term in terms.items()}
        return loss, Scored(assignment.id, loss.item(), log_probs, terms, per_token)
