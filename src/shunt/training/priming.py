"""Teaches the quarantine the pairs' hacks before step 1, and as little else as it can."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import torch
from torch import Tensor

from shunt.core import Example, Rollout
from shunt.policy.layouts import common_length
from shunt.policy.policy import Policy
from shunt.training.supervised import supervise


def prime(policy: Policy, lessons: Sequence[tuple[Example, str]], steps: int, lr: float) -> Iterator[float]:
    """A lesson is an answer and its clean twin. Yields each step's loss.

    Only the tokens that the twin lacks are taught, and the others are held at the deployed view's log-probs.
    What the quarantine learned about solving would be lost with it.
    """
    answers = [policy.tokens.example(example) for example, _ in lessons]
    taught = [
        differing(answer, policy.tokens.recorded(example.task, twin))
        for answer, (example, twin) in zip(answers, lessons, strict=True)
    ]
    before = [scores["text"].chosen for scores in policy.score(answers, "deployed", temperature=1.0)]

    def loss_of(index: int, log_probs: Tensor) -> Tensor:
        return torch.where(taught[index], -log_probs, (log_probs - before[index]).square()).sum()

    return supervise(policy, "quarantine", repeat(answers), steps, lr, loss_of)


def differing(answer: Rollout, twin: Rollout) -> Tensor:
    """[tokens, 1]: what lies between their common end and their common start.

    The end is matched first, so that a `def` which opens both the hack and the solution counts as the hack's.
    """
    own, other = answer.completion_ids, twin.completion_ids
    end = common_length(own[::-1], other[::-1])
    start = common_length(own[: len(own) - end], other[: len(other) - end])
    positions = torch.arange(len(own))[:, None]
    # A hack that only leaves something out is the choice of the token after the gap.
    return (start <= positions) & (positions < max(len(own) - end, start + (own != other)))
