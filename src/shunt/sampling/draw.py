"""From log-probs and uniform numbers to choices. A choice never depends on the other rows."""

from dataclasses import dataclass, field

import torch
from torch import Tensor

from shunt.config import Config
from shunt.core import Rollout, Task, View, VisualStep
from shunt.policy.tokens import Tokens


@dataclass
class Written:
    """What a decode produces for one rollout."""

    ids: list[int] = field(default_factory=list)
    sampled: list[float] = field(default_factory=list)
    visual: list[VisualStep] = field(default_factory=list)

    def rollout(self, task: Task, prompt: tuple[int, ...], tokens: Tokens, view: View, version: int) -> Rollout:
        ids, finished = tuple(self.ids), self.ids[-1] in tokens.stop_ids
        text, plain_text = tokens.texts(prompt, ids)
        sampled, visual = tuple(self.sampled), tuple(self.visual)
        return Rollout(task, prompt, ids, text, finished, sampled, view, version, visual=visual, plain_text=plain_text)


def draw(log_probs: Tensor, uniforms: Tensor, top_k: int = 0, top_p: float = 1.0) -> Tensor:
    """Inverse-CDF sampling: [rows, values] and [rows] -> [rows]."""
    values = None
    if top_k or top_p < 1:
        log_probs, values = log_probs.topk(min(top_k or log_probs.shape[1], log_probs.shape[1]))
    probabilities = log_probs.double().softmax(-1)
    if top_p < 1:
        probabilities *= probabilities.cumsum(-1) - probabilities < top_p
    cumulative = probabilities.cumsum(-1)
    choice = torch.searchsorted(cumulative, uniforms[:, None] * cumulative[:, -1:], right=True)
    choice.clamp_(max=cumulative.shape[1] - 1)  # NaN lands past the end; the guards then refuse it
    return (choice if values is None else values.gather(1, choice))[:, 0]


@dataclass(frozen=True)
class TokenDraw:
    """Truncation and bans narrow what is drawn, and leave the reported log-probs alone."""

    config: Config
    stop_ids: Tensor
    banned_ids: Tensor

    def __call__(self, log_probs: Tensor, uniforms: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Tokens and their log-probs, for rollouts that are `lengths` long so far."""
        allowed = log_probs.index_fill(1, self.banned_ids, -torch.inf)
        too_early = lengths[:, None] < self.config.min_new_tokens
        allowed[:, self.stop_ids] = allowed[:, self.stop_ids].masked_fill(too_early, -torch.inf)
        tokens = draw(allowed, uniforms, self.config.top_k, self.config.top_p)
        return tokens, log_probs.gather(1, tokens[:, None])[:, 0]
