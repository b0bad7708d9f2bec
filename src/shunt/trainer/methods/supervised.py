"""A few supervised steps: the deployed block's warm start, and the quarantine's priming."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from typing import Literal

import torch
from torch import Tensor

from shunt.core.records import Rollout
from shunt.trainer.policy.policy import Policy, Scores
from shunt.trainer.records import ROUTES


def supervise(
    policy: Policy,
    route: Literal["keep", "quarantine"],
    batches: Iterable[Sequence[Rollout]],
    steps: int,
    lr: float,
    loss_of: Callable[[int, Tensor], Tensor] = lambda index, log_probs: -log_probs.sum(),
) -> Iterator[float]:
    """Yields each step's loss. The learning rate falls linearly, so the last batch leaves no mark."""
    [learner] = ROUTES[route].learners
    block = policy.adapter.blocks[learner]
    adam = torch.optim.AdamW([block.flat], betas=(0.9, 0.99), weight_decay=0.0, fused=True)

    def mean_loss(tokens: int, index: int, scores: Scores) -> Tensor:
        return loss_of(index, scores["text"].chosen) / tokens  # This teaches when to take a visual step, not which.

    for step, examples in zip(range(steps), batches, strict=False):
        block.gradient.zero_()
        tokens = sum(len(example.completion_ids) for example in examples)
        total = policy.backward(examples, ROUTES[route], 1.0, partial(mean_loss, tokens))
        torch.nn.utils.clip_grad_norm_(block.flat, 1.0)
        adam.param_groups[0]["lr"] = lr * (1 - step / steps)
        adam.step()
        yield total
