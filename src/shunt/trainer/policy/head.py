"""Token log-probs from hidden states, without ever holding [tokens, vocabulary] logits for a batch."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from shunt.trainer.policy.network import Network

CHUNK_LOGITS = 7 << 20  # just under the largest block that a CPU's allocator reuses


def chunk_logits(device: torch.device) -> int:
    return CHUNK_LOGITS * (8 if device.type == "cuda" else 1)


def tempered_log_probs(logits: Tensor, temperature: float) -> Tensor:
    """The one convention, for sampler, policy and reference: the temperature, and no truncation."""
    return (logits.float() / temperature).log_softmax(-1)


def token_log_probs(
    network: Network, hidden: Tensor, nodes: Tensor, targets: Tensor, temperatures: Sequence[float]
) -> Tensor:
    """[targets, temperatures] on the CPU, given each one's node in `hidden`. Only the first column has a gradient."""
    # Rollouts that begin alike have the same target at the same node, and that is computed once.
    vocabulary = network.head.out_features
    distinct, places = (nodes * vocabulary + targets).unique(return_inverse=True)
    distinct = distinct.to(hidden.device)
    size = max(1, chunk_logits(hidden.device) // vocabulary)
    states, tokens = hidden.index_select(0, distinct // vocabulary), distinct % vocabulary
    score = partial(_Eager.apply, network, temperatures, states.requires_grad)
    return torch.cat(list(map(score, states.split(size), tokens.split(size)))).cpu().index_select(0, places)


class _Eager(torch.autograd.Function):
    """Differentiates at once and keeps only [tokens, width], so the logits are neither kept nor redone.

    That is exact because the head is frozen and each log-prob depends on its own hidden state alone.
    """

    @staticmethod
    def forward(
        ctx: Any, network: Network, temperatures: Sequence[float], learns: bool, hidden: Tensor, targets: Tensor
    ) -> Tensor:
        with torch.set_grad_enabled(learns):
            logits = network.logits(hidden := hidden.detach().requires_grad_(learns))
        targets, log_probs = targets[:, None], tempered_log_probs(logits, temperatures[0])
        others = [tempered_log_probs(logits, temperature).gather(1, targets) for temperature in temperatures[1:]]
        values = torch.cat([log_probs.gather(1, targets), *others], dim=1)
        if learns:  # By hand, to make no other tensor of this size: the slope is (one-hot − p) / temperature.
            slopes = log_probs.exp_().scatter_(1, targets, values[:, :1].expm1()).to(logits.dtype)
            ctx.save_for_backward(torch.autograd.grad(logits, hidden, slopes)[0])
            ctx.temperature = temperatures[0]
        return values

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[None, None, None, Tensor, None]:
        (slopes,) = ctx.saved_tensors
        return None, None, None, (upstream[0][:, :1] / -ctx.temperature * slopes).to(slopes.dtype), None
