"""Token log-probs from hidden states, without ever holding [tokens, vocabulary] logits for a batch."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shunt.policy.network import Network

# On a CPU, just under the largest block that the allocator reuses. A GPU takes eight times that.
CHUNK_LOGITS = 7 << 20


def tempered_log_probs(logits: Tensor, temperature: float) -> Tensor:
    """The one convention, for sampler, policy and reference: the temperature, and no truncation."""
    return (logits.float() / temperature).log_softmax(-1)


def token_log_probs(
    network: Network, hidden: Tensor, nodes: Tensor, targets: Tensor, temperatures: Sequence[float]
) -> Tensor:
    """[targets, temperatures] on the CPU, given each one's node in `hidden`. Only the first column has a gradient."""

    def log_probs(states: Tensor, tokens: Tensor) -> Tensor:
        logits = network.logits(states)
        columns = [tempered_log_probs(logits, temperatures[0]).gather(1, tokens[:, None])]
        columns += [tempered_log_probs(logits.detach(), t).gather(1, tokens[:, None]) for t in temperatures[1:]]
        return torch.cat(columns, dim=1)

    # Rollouts that begin alike have the same target at the same node, and that is computed once.
    vocabulary = network.head.out_features
    distinct, places = (nodes * vocabulary + targets).unique(return_inverse=True)
    distinct = distinct.to(hidden.device)
    size = max(1, CHUNK_LOGITS * (8 if hidden.is_cuda else 1) // vocabulary)
    states, tokens = hidden.index_select(0, distinct // vocabulary), distinct % vocabulary
    score = partial(_Eager.apply, log_probs) if states.requires_grad else log_probs
    return torch.cat(list(map(score, states.split(size), tokens.split(size)))).cpu().index_select(0, places)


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
