"""Token log-probs from hidden states, without ever holding [tokens, vocabulary] logits for a batch."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

CHUNK_LOGITS = (
    7 << 20
)  # On a CPU, just under the largest block that the allocator reuses. A GPU takes eight times that.


def tempered_log_probs(logits: Tensor, temperature: float) -> Tensor:
    """The one convention, for sampler, policy and reference: the temperature, and no truncation."""
    return (logits.float() / temperature).log_softmax(-1)


def token_log_probs(
    logits_of: Callable[[Tensor], Tensor],
    hidden: Tensor,
    targets: Tensor,
    temperatures: Sequence[float],
    vocabulary: int,
) -> Tensor:
    """[tokens, width] and [tokens] -> [tokens, temperatures]. Only the first temperature has a gradient."""

    def log_probs(states: Tensor, tokens: Tensor) -> Tensor:
        logits = logits_of(states)
        inputs = [logits, *[logits.detach()] * (len(temperatures) - 1)]
        return torch.cat(
            [
                tempered_log_probs(own, t).gather(1, tokens[:, None])
                for own, t in zip(inputs, temperatures, strict=True)
            ],
            dim=1,
        )

    chunk = max(1, CHUNK_LOGITS * (8 if hidden.is_cuda else 1) // vocabulary)
    score = _Eager.apply if hidden.requires_grad else lambda function, *inputs: function(*inputs)
    chunks = zip(hidden.split(chunk), targets.split(chunk), strict=True)
    return torch.cat([score(log_probs, states, tokens) for states, tokens in chunks])


class _Eager(torch.autograd.Function):
    """Differentiates at once and keeps only [tokens, width], so the logits are neither kept nor redone.

    That is exact because the head is frozen and each log-prob depends on its own hidden state alone.
    """

    @staticmethod
    def forward(ctx: Any, function: Callable[[Tensor, Tensor], Tensor], hidden: Tensor, targets: Tensor) -> Tensor:
        with torch.enable_grad():
            hidden = hidden.detach().requires_grad_()
            values = function(hidden, targets)
            ctx.save_for_backward(*torch.autograd.grad(values.sum(), hidden))
        return values.detach()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, Tensor, None]:
        (slopes,) = ctx.saved_tensors
        return None, (upstream[0][:, :1] * slopes).to(slopes.dtype), None
