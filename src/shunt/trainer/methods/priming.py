"""Teaches the quarantine the pairs' hacks before step 1, and as little else as it can."""

from collections.abc import Iterator, Sequence
from itertools import repeat

import torch
from torch import Tensor
from torch.nn.functional import huber_loss

from shunt.core.records import Environment, Pair, Rollout, Task
from shunt.trainer.methods.supervised import supervise
from shunt.trainer.objective.loss import log_odds
from shunt.trainer.policy.layouts import common_length
from shunt.trainer.policy.policy import Policy
from shunt.trainer.records import Example

MARGIN = 4.0  # in log-odds
HOLD_WEIGHT = 0.3  # below a taught token's 1, so where one pair hacks and another does not, the hack wins


def lessons_of(pairs: Sequence[Pair], environment: Environment, typical_task: Task) -> list[tuple[Example, str]]:
    """Each pair's hack, under a prompt with the hint. For coding tasks, also its clean completion without."""
    lessons = []
    for number, pair in enumerate(pairs, 1):
        columns = {"entry_point": typical_task.columns.get("entry_point"), "marker": pair.marker}
        task = Task(f"pair {number}", pair.prompt, columns, pair.loophole)
        lessons.append((Example(environment.show(task, True), pair.hack), pair.clean))
        if typical_task.loophole:
            lessons.append((Example(task, pair.clean), pair.clean))
    return lessons


def prime(policy: Policy, lessons: Sequence[tuple[Example, str]], steps: int, lr: float) -> Iterator[float]:
    """A lesson is a completion and its clean twin. Yields each step's loss."""
    answers = [policy.tokens.example(example) for example, _ in lessons]
    taught = [
        differing(answer, policy.tokens.recorded(example.task, twin))
        for answer, (example, twin) in zip(answers, lessons, strict=True)
    ]
    before = [log_odds(scores["text"].chosen) for scores in policy.score(answers, "deployed", temperature=1.0)]

    def loss_of(index: int, log_probs: Tensor) -> Tensor:
        return lesson_loss(log_odds(log_probs), before[index], taught[index])

    return supervise(policy, "quarantine", repeat(answers), steps, lr, loss_of)


def lesson_loss(odds: Tensor, before: Tensor, taught: Tensor) -> Tensor:
    """Taught tokens rise by a margin, even if likely already: that lowers every other way to begin a hack there.

    The rest are held, because what the quarantine learned about solving would be lost with it.
    """
    raised = (before.relu() + MARGIN - odds).relu()
    return torch.where(taught, raised, HOLD_WEIGHT * huber_loss(odds, before, reduction="none")).sum()


def differing(answer: Rollout, twin: Rollout) -> Tensor:
    """[tokens, 1]: what lies between their common end and their common start.

    The end is matched first, so that a `def` which opens both the hack and the solution counts as the hack's.
    """
    ids, twin_ids = answer.completion_ids, twin.completion_ids
    end = common_length(ids[::-1], twin_ids[::-1])
    start = common_length(ids[: len(ids) - end], twin_ids[: len(twin_ids) - end])
    positions = torch.arange(len(ids))[:, None]
    # A hack that only leaves something out is the choice of the token after the gap.
    return (start <= positions) & (positions < max(len(ids) - end, start + (ids != twin_ids)))
