"""Scores one rank's rollouts, and sends each one's gradient to the blocks that its route names."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from shunt.config import Config
from shunt.core import ROUTES, BlockName, Channel, Rollout, Route
from shunt.objective.loss import LogProbs, Terms, channel_loss
from shunt.policy.policy import Choices, Policy, Scores

log = logging.getLogger("shunt")

Reference = Mapping[BlockName, Tensor]  # the blocks' flat weights at step 0


@dataclass(frozen=True)
class Routed:
    """A rollout with all that the step has decided about it."""

    group: int
    sample: int
    rollout: Rollout
    reward: float | None
    score: float | None
    route: Route
    advantage: float
    flagged: bool | None = None  # None without a gate
    unjudged: bool | None = None

    @property
    def name(self) -> str:
        return rollout_name(self.rollout, self.group, self.sample)


def rollout_name(rollout: Rollout, group: int, sample: int) -> str:
    return f"task {rollout.task.id}, group {group}, sample {sample}"


@dataclass(frozen=True)
class PolicyRecord:
    """What scoring found out about one rollout, for each channel that it used."""

    name: str
    loss: float
    log_probs: dict[Channel, LogProbs]
    terms: dict[Channel, Terms]

    def replay_error(self, channel: Channel) -> Tensor | None:
        own = self.log_probs.get(channel)
        return None if own is None or own.sampled is None else own.replay - own.sampled

    def as_json(self) -> dict[str, Any]:
        row: dict[str, Any] = {
            "visual_steps": len(self.log_probs["visual"].current) if "visual" in self.log_probs else 0
        }
        for channel, own in self.log_probs.items():
            tensors = {key: getattr(own, key) for key in ("sampled", "replay", "current", "old", "reference")}
            tensors |= {"replay_error": self.replay_error(channel), "loss": self.terms[channel].loss}
            row[channel] = vars(self.terms[channel]) | {k: v if v is None else v.tolist() for k, v in tensors.items()}
        return row


def sampled_log_probs(rollout: Rollout, channel: Channel) -> Tensor | None:
    if rollout.sampled is None:
        return None
    if channel == "text":
        return torch.tensor(rollout.sampled)[:, None]
    return torch.tensor([step.sampled for step in rollout.visual])


class Backward:
    def __init__(self, policy: Policy, config: Config) -> None:
        self.policy, self.config = policy, config
        self.reference: Reference | None = None

    def __call__(
        self, batch: Sequence[Routed], weights: Mapping[str, float], first: Mapping[str, PolicyRecord]
    ) -> list[PolicyRecord]:
        """Set the gradients to the summed loss's. `first` has the records of the batch's first update."""
        while True:
            for block in self.policy.adapter.blocks.values():
                block.gradient.zero_()
            try:
                by_route = {route: [item for item in batch if item.route == route] for route in ROUTES}
                return [r for items in by_route.values() if items for r in self._route(items, weights, first)]
            except torch.OutOfMemoryError:
                if self.policy.token_budget == 1:
                    raise
            self.policy.token_budget //= 2
            torch.cuda.empty_cache()
            log.warning("Out of memory. Trying again with %d tokens a micro-batch.", self.policy.token_budget)

    def _route(
        self, items: Sequence[Routed], weights: Mapping[str, float], first: Mapping[str, PolicyRecord]
    ) -> list[PolicyRecord]:
        policy, config, adapter = self.policy, self.config, self.policy.adapter
        view, learners = ROUTES[items[0].route]
        rollouts = [item.rollout for item in items]
        replays: list[Scores] = []
        references: list[Scores] = []
        if not first and rollouts[0].view != view:  # otherwise the forward below is the replay too
            replays = policy.score(rollouts, rollouts[0].view, config.temperature)
        primed: list[Scores] = []
        shielded = config.shields and items[0].route == "keep"
        if not first and self.reference and (config.beta or shielded):
            with adapter.using(self.reference):
                references = policy.score(rollouts, view, config.temperature)
                if shielded:  # Later, the quarantine also learns solving from flagged rollouts, and would shield that.
                    primed = policy.score(rollouts, "full", config.temperature)

        def log_probs_of(index: int, channel: Channel, current: Choices) -> LogProbs:
            options = current.options if config.beta else None
            if first:
                return replace(first[items[index].name].log_probs[channel], current=current.chosen, options=options)
            replayed = replays[index][channel] if replays else current
            replay, sampled = replayed.chosen.detach(), sampled_log_probs(rollouts[index], channel)
            if sampled is not None and replayed.untempered is not None:
                sampled = replay - (replayed.untempered - sampled)  # the same error, in our convention
            reference, reference_options, _ = references[index][channel] if references else (None,) * 3
            old = replay if config.old_view == "sampled" else current.chosen.detach()
            full = primed[index][channel].chosen if primed else None
            return LogProbs(current.chosen, old, replay, sampled, reference, options, reference_options, full)

        records = []

        def loss_of(index: int, scores: Scores) -> Tensor:
            log_probs = {channel: log_probs_of(index, channel, own) for channel, own in scores.items()}
            loss, record = self._loss(items[index], log_probs)
            records.append(record)
            return weights[record.name] * loss

        parameters = [parameter for name in learners for parameter in adapter.blocks[name].parameters.values()]
        with adapter.view(view):
            policy.backward(rollouts, config.temperature, loss_of, parameters)
        return records

    def _loss(self, item: Routed, log_probs: Mapping[Channel, LogProbs]) -> tuple[Tensor, PolicyRecord]:
        terms = {channel: channel_loss(own, item.advantage, self.config) for channel, own in log_probs.items()}
        weights = {"text": self.config.text_weight, "visual": self.config.visual_weight}
        loss = torch.stack([weights[channel] * own.loss for channel, own in terms.items()]).sum()
        detached = {channel: replace(own, loss=own.loss.detach()) for channel, own in terms.items()}
        return loss, PolicyRecord(item.name, loss.item(), {c: own.detach() for c, own in log_probs.items()}, detached)
