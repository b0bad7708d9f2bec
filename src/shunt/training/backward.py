"""Scores one rank's assignments, and sends each one's gradient to the blocks that its route names."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import torch
from torch import Tensor

from shunt.config.sections import LossSettings
from shunt.core import ROUTES, Assignment, AssignmentId, BlockName, Channel, Hold, Rollout, RolloutId, Routing, Shield
from shunt.objective.loss import LogProbs, Terms, channel_loss
from shunt.policy.policy import Policy, Scores


@dataclass(frozen=True)
class Scored:
    """What scoring found out about one assignment, for each channel that its rollout used."""

    id: AssignmentId
    loss: float
    log_probs: dict[Channel, LogProbs]
    terms: dict[Channel, Terms]
    holds: Mapping[Channel, Hold]

    def replay_error(self, channel: Channel) -> Tensor | None:
        found = self.log_probs.get(channel)
        return None if found is None or found.sampled is None else found.replay - found.sampled


Weights = Mapping[AssignmentId, float]  # of each assignment's loss in the sum
FirstUpdate = Mapping[AssignmentId, Scored]  # what a batch's first update found; empty during that update
Withheld = Mapping[BlockName, Tensor]  # what each gradient lacks of the one without routing; empty but for GRAFT


@dataclass
class Backward:
    policy: Policy
    settings: LossSettings
    temperature: float
    shield: Shield | None = None
    _replays: dict[RolloutId, Scores] = field(default_factory=dict)  # A rollout with two assignments needs one.

    def __call__(
        self, assignments: Sequence[Assignment], weights: Weights, first: FirstUpdate, withheld: Withheld
    ) -> list[Scored]:
        """Set the blocks' gradients to those of the weighted sum of the losses, and fill in `withheld`."""
        return self.policy.within_memory(partial(self._attempt, assignments, weights, first, withheld))

    def _attempt(
        self, assignments: Sequence[Assignment], weights: Weights, first: FirstUpdate, withheld: Withheld
    ) -> list[Scored]:
        by_route = {route: [given for given in assignments if given.route == route] for route in ROUTES}
        self._replays.clear()
        for block in self.policy.adapter.blocks.values():
            block.gradient.zero_()
        records = self._withhold(by_route.pop("quarantine"), weights, first, withheld) if withheld else []
        for route, part in by_route.items():
            records += self._route(ROUTES[route], part, weights, first)
        return records

    def _withhold(
        self, quarantined: Sequence[Assignment], weights: Weights, first: FirstUpdate, withheld: Withheld
    ) -> list[Scored]:
        """GRAFT's flagged rollouts. Their advantages are doubled; unrouted, each block would have had half."""
        blocks, records = self.policy.adapter.blocks, self._route(ROUTES["absorb"], quarantined, weights, first)
        for name, gradient in withheld.items():
            torch.mul(blocks[name].gradient, 0.5 if name == "deployed" else -0.5, out=gradient)
        blocks["deployed"].gradient.zero_()
        return records

    def _route(
        self, route: Routing, assignments: Sequence[Assignment], weights: Weights, first: FirstUpdate
    ) -> list[Scored]:
        """Add the gradients of assignments that all have one route."""
        if not assignments:
            return []
        rollouts = [assignment.rollout for assignment in assignments]
        shielded = [index for index, assignment in enumerate(assignments) if assignment.shielded]
        # The passes without gradient, by index. Each runs only if it is needed, and only in the first update.
        starts: dict[int, Scores] = {}
        holds: dict[int, Mapping[Channel, Hold]] = {}
        if not first and rollouts[0].view != route.view:  # Otherwise the pass with gradient is the replay too.
            new = [rollout for rollout in rollouts if rollout.id not in self._replays]
            replayed = self.policy.score(new, rollouts[0].view, self.temperature)
            self._replays.update(zip((rollout.id for rollout in new), replayed, strict=True))
        if not first and (self.settings.beta or shielded):
            starts = dict(enumerate(self.policy.score_at_start(rollouts, route.view, self.temperature)))
        if not first and self.shield and shielded:
            chosen = [{channel: choices.chosen for channel, choices in starts[n].items()} for n in shielded]
            holds = dict(zip(shielded, self.shield.holds([rollouts[n] for n in shielded], chosen), strict=True))
        records = []

        def loss_of(index: int, current: Scores) -> Tensor:
            assignment = assignments[index]
            if first:  # All but the current log-probs stay as the first update found them.
                fixed, held = first[assignment.id].log_probs, first[assignment.id].holds
            else:
                if assignment.rollout.view == route.view:
                    self._replays[assignment.rollout.id] = {c: choices.detach() for c, choices in current.items()}
                replay, start = self._replays[assignment.rollout.id], starts.get(index, {})
                fixed = {c: self._log_probs(rollouts[index], c, current, replay, start) for c in current}
                held = holds.get(index, {})
            loss, scored = self._loss(assignment, current, fixed, held)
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
        old = replay if self.settings.old_view == "sampled" else current.detach()
        reference, reference_options, _ = start.get(channel, (None, None, None))
        return LogProbs(current, old, replay, sampled, reference, None, reference_options)

    def _loss(
        self, assignment: Assignment, current: Scores, fixed: Mapping[Channel, LogProbs], holds: Mapping[Channel, Hold]
    ) -> tuple[Tensor, Scored]:
        settings, advantage, log_probs, terms = self.settings, assignment.advantage, {}, {}
        for channel, choices in current.items():
            found = replace(fixed[channel], current=choices.chosen, options=choices.options if settings.beta else None)
            advantages = holds[channel].advantages(advantage, found.old) if holds else advantage
            log_probs[channel], terms[channel] = found.detach(), channel_loss(found, advantages, settings)
        weights = {"text": settings.text_weight, "visual": settings.visual_weight}
        loss = torch.stack([weights[channel] * term.loss for channel, term in terms.items()]).sum()
        terms = {channel: replace(term, loss=term.loss.detach()) for channel, term in terms.items()}
        return loss, Scored(assignment.id, loss.item(), log_probs, terms, holds)
