"""The one loss. Log-probs are [steps, factors]; text has one factor a step."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from shunt.trainer.config.sections import LossSettings

MAX_CORRECTION = 2.0
MIN_COMPLEMENT = 1e-3  # of 1 − p. A token more certain has no gradient to speak of, and its odds are mostly noise.


@dataclass(frozen=True)
class LogProbs:
    """One channel of one rollout, under each policy that the loss compares."""

    current: Tensor  # in the route's view, with gradient
    old: Tensor  # the ratio's denominator
    replay: Tensor  # the trainer's, with the sampler's weights and view
    sampled: Tensor | None = None  # the sampler's own; None for a demonstration
    reference: Tensor | None = None  # the policy at step 0, if a part needs it
    # [steps, factors, values] under the current policy and the reference, where a factor has few values.
    options: Tensor | None = None
    reference_options: Tensor | None = None

    def detach(self) -> "LogProbs":
        return replace(self, **{k: v.detach().clone() for k, v in vars(self).items() if v is not None})


@dataclass(frozen=True)
class Terms:
    loss: Tensor  # summed over steps and factors
    ratio: float
    clip_share: float
    divergence: float | None


def channel_loss(log_probs: LogProbs, advantages: Tensor | float, settings: LossSettings) -> Terms:
    """−w · min(ρ A, clip(ρ) A) + β · D, where w corrects for the sampler's rounding."""

    def log_ratio(numerator: Tensor, denominator: Tensor) -> Tensor:
        return (numerator - denominator).sum(1) if settings.visual_ratio == "joint" else numerator - denominator

    ratio = log_ratio(log_probs.current, log_probs.old).exp()
    unclipped = ratio * advantages
    clipped = ratio.clamp(1 - settings.clip_low, 1 + settings.clip_high) * advantages
    gain = torch.minimum(unclipped, clipped)
    if log_probs.sampled is not None:
        gain = gain * log_ratio(log_probs.replay, log_probs.sampled).exp().clamp(max=MAX_CORRECTION)
    loss, divergence = -gain.sum(), None
    if (distance := _distance(log_probs, settings.divergence)) is not None:
        loss, divergence = loss + settings.beta * distance.sum(), distance.mean().item()
    return Terms(loss, ratio.mean().item(), (clipped < unclipped).float().mean().item(), divergence)


def log_odds(log_probs: Tensor) -> Tensor:
    """Unlike a log-prob, it shows a change on both sides of a choice: from 0.9 to 0.99 as from 0.1 to 0.01."""
    return log_probs - (-log_probs.expm1()).clamp(min=MIN_COMPLEMENT).log()


def _distance(log_probs: LogProbs, kind: str) -> Tensor | None:
    """D for each factor: exact where its values can be listed, else from the one that was drawn."""
    if log_probs.options is not None and log_probs.reference_options is not None:
        log_p, log_q = log_probs.options, log_probs.reference_options
        if kind == "kl":
            return (log_p.exp() * (log_p - log_q)).sum(-1)
        log_mean = torch.logaddexp(log_p, log_q) - math.log(2)
        return (log_p.exp() * (log_p - log_mean) + log_q.exp() * (log_q - log_mean)).sum(-1) / 2
    if log_probs.reference is None:
        return None
    ratio = (log_probs.current - log_probs.old).exp()
    return ratio * sampled_divergence(log_probs.reference - log_probs.current, kind)


def sampled_divergence(log_u: Tensor, kind: str) -> Tensor:
    """With u = π_ref / π, a term whose expectation under π is the divergence."""
    log_u = log_u.double()  # the Jensen-Shannon terms nearly cancel
    u = log_u.exp()
    if kind == "kl":
        return (u - log_u - 1).float()
    return (0.5 * (u * log_u - (1 + u) * (u.log1p() - math.log(2)))).float()


def loss_weights(lengths: Sequence[int], loss: str, max_new_tokens: int) -> tuple[list[float], int]:
    """Each rollout's weight, and the one divisor. They depend on the whole batch, never on its split."""
    if loss == "grpo":
        return [1 / max(1, length) for length in lengths], len(lengths)
    divisor = max(1, sum(lengths)) if loss == "token" else len(lengths) * max_new_tokens
    return [1.0] * len(lengths), divisor
