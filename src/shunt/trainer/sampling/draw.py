"""From log-probs and uniform numbers to choices. A choice never depends on the other rows."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from shunt.trainer.config.sections import SamplingSettings
from shunt.trainer.policy.head import tempered_log_probs
from shunt.trainer.sampling.stop_strings import StopStrings


def draw(log_probs: Tensor, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0, min_p: float = 0.0) -> Tensor:
    """Inverse-CDF sampling: [rows, values] and [rows] -> [rows]."""
    values = None
    if top_k or top_p < 1:
        log_probs, values = log_probs.topk(min(top_k or log_probs.shape[1], log_probs.shape[1]))
    probabilities = log_probs.double().softmax(-1)
    if top_p < 1:
        probabilities *= probabilities.cumsum(-1) - probabilities < top_p
    if min_p:
        probabilities *= probabilities >= min_p * probabilities.amax(-1, keepdim=True)
    cumulative = probabilities.cumsum(-1)
    choice = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    choice.clamp_(max=cumulative.shape[1] - 1)  # NaN lands past the end; the replay checks then refuse it
    return (choice if values is None else values.gather(1, choice))[:, 0]


def entropy(log_probs: Tensor) -> Tensor:
    """[rows, values] -> [rows], in nats."""
    log_probs = log_probs.clamp(min=-60)  # -inf would give NaN, and a CPU is slow on the tiniest numbers
    return -log_probs.exp().mul_(log_probs).sum(-1)


@dataclass(frozen=True)
class TokenDraw:
    """Truncation and bans narrow what is drawn, and leave the reported log-probs alone."""

    settings: SamplingSettings
    logits_of: Callable[[Tensor], Tensor]
    stop_ids: Tensor
    banned_ids: Tensor
    stop_strings: StopStrings

    @cached_property
    def stops(self) -> set[int]:
        return set(self.stop_ids.tolist())

    def log_probs(self, hidden: Tensor) -> Tensor:
        return tempered_log_probs(self.logits_of(hidden), self.settings.temperature)

    def __call__(self, log_probs: Tensor, uniforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probs, for rollouts that are `lengths` long so far."""
        allowed = log_probs.index_fill(1, self.banned_ids, -torch.inf)
        too_early = lengths[:, None] < self.settings.min_new_tokens
        allowed[:, self.stop_ids] = allowed[:, self.stop_ids].masked_fill(too_early, -torch.inf)
        tokens = draw(allowed, uniforms, self.settings.top_k, self.settings.top_p, self.settings.min_p)
        return tokens, log_probs.gather(1, tokens[:, None])[:, 0]
