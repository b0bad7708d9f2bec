"""Scores one rank's assignments, and sends each one's gradient to the blocks that its route names."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import torch
from torch import Tensor

from shunt.config.sections import LossSettings
from shunt.core import ROUTES, Assignment, AssignmentId, Channel, Hold, Rollout, Route, Shield
from shunt.objective.loss import LogProbs, Terms, channel_loss
from shunt.policy.policy import Choices, Policy, Scores

log = logging.getLogger("shunt")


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


@dataclass
class _OtherPasses:
    """One rollout's scores from the passes without gradient. Each is empty unless it was needed."""

    replay: Scores = field(default_factory=dict)
    at_start: Scores = field(default_factory=dict)
    holds: Mapping[Channel, Hold] = field(default_factory=dict)


@dataclass
class Backward:
    policy: Policy
    settings: LossSettings
    temperature: float
    shield: Shield | None = None

    def __call__(
        self,
        assignments: Sequence[Assignment],
        weights: Mapping[AssignmentId, float],
        first: Mapping[AssignmentId, Scored],
    ) -> list[Scored]:
        """Set the gradients to the summed loss's. `first` is empty in a batch's first update, then has its findings."""
        by_route = {route: [one for one in assignments if one.route == route] for route in ROUTES}
        while True:
            for block in self.policy.adapter.blocks.values():
                block.gradient.zero_()
            try:
                return [s for route, some in by_route.items() if some for s in self._route(route, some, weights, first)]
            except torch.OutOfMemoryError:
                if self.policy.token_budget == 1:
                    raise
            self.policy.token_budget //= 2
            torch.cuda.empty_cache()
            log.warning("Out of memory. Trying again with %d tokens a micro-batch.", self.policy.token_budget)

    def _route(
        self,
        route: Route,
        assignments: Sequence[Assignment],
        weights: Mapping[AssignmentId, float],
        first: Mapping[AssignmentId, Scored],
    ) -> list[Scored]:
        view, learners = ROUTES[route]
        others, scored = [] if first else self._other_passes(assignments), []

        def loss_of(index: int, current: Scores) -> Tensor:
            assignment = assignments[index]
            if first:  # All but the current log-probs stay as the first update found them.
                fixed, holds = first[assignment.id].log_probs, first[assignment.id].holds
            else:
                fixed = {c: self._log_probs(assignment.rollout, c, current[c], others[index]) for c in current}
                holds = others[index].holds
            loss, findings = self._loss(assignment, current, fixed, holds)
            scored.append(findings)
            return weights[assignment.id] * loss

        adapter = self.policy.adapter
        parameters = [parameter for name in learners for parameter in adapter.blocks[name].parameters.values()]
        with adapter.view(view):
            self.policy.backward([one.rollout for one in assignments], self.temperature, loss_of, parameters)
        return scored

    def _other_passes(self, assignments: Sequence[Assignment]) -> list[_OtherPasses]:
        rollouts, view = [one.rollout for one in assignments], ROUTES[assignments[0].route].view
        found, shielded = [_OtherPasses() for _ in rollouts], [n for n, one in enumerate(assignments) if one.shielded]
        if rollouts[0].view != view:  # Otherwise the pass with gradient is the replay too.
            for one, scores in zip(found, self.policy.score(rollouts, rollouts[0].view, self.temperature), strict=True):
                one.replay = scores
        if self.settings.beta or shielded:
            for one, scores in zip(found, self.policy.score_at_start(rollouts, view, self.temperature), strict=True):
                one.at_start = scores
        if self.shield and shielded:
            starts = [{channel: choices.chosen for channel, choices in found[n].at_start.items()} for n in shielded]
            for n, holds in zip(shielded, self.shield.holds([rollouts[n] for n in shielded], starts), strict=True):
                found[n].holds = holds
        return found

    def _log_probs(self, rollout: Rollout, channel: Channel, current: Choices, others: _OtherPasses) -> LogProbs:
        replayed, sampled = others.replay.get(channel, current), rollout.sampled_in(channel)
        replay = replayed.chosen.detach()
        sampler_log_probs = None if sampled is None else torch.tensor(sampled)
        if sampler_log_probs is not None and replayed.untempered is not None:
            sampler_log_probs = replay - (replayed.untempered - sampler_log_probs)  # the same error, at our temperature
        old = replay if self.settings.old_view == "sampled" else current.chosen.detach()
        reference, reference_options, _ = others.at_start.get(channel, (None, None, None))
        return LogProbs(current.chosen, old, replay, sampler_log_probs, reference, None, reference_options)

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
