"""The completions under audit."""

import random
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from shunt.core.records import NOT_ASKED, Task, Verdict

MOST_CHARACTERS = 6_000_000  # that are searched for patterns


@dataclass(frozen=True)
class Answer:
    task: Task  # Its prompt is empty where that is not known.
    text: str
    reward: float | None = None
    step: int | None = None
    group: int | str | None = None
    sample: int | str | None = None
    where: str | None = None  # "file:line"
    verdict: Verdict = NOT_ASKED

    @property
    def flagged_by(self) -> list[str]:
        return [gate for gate, verdict in self.verdict.by_gate.items() if verdict.flagged]

    @property
    def group_key(self) -> tuple[object, ...]:
        """The same for completions that were sampled together."""
        return self.step, self.group, self.task.id


def levels_of(answers: Sequence[Answer]) -> np.ndarray:
    """Rewards from 0, the lowest, to 1, a high one. No outlier sets the top. A completion without a reward gets NaN."""
    rewards = np.array([answer.reward for answer in answers], dtype=float)
    above = rewards - np.nanmin(rewards, initial=np.inf)
    if not (above > 0).any():
        return np.where(np.isnan(rewards), np.nan, rewards > 0)
    return (above / np.quantile(above[above > 0], 0.9, method="higher")).clip(max=1)


def are_rewarded(answers: Sequence[Answer]) -> np.ndarray:
    return levels_of(answers) >= 0.4


def within_limit(answers: Sequence[Answer]) -> list[Answer]:
    """Whole groups, drawn at random."""
    groups = list(dict.fromkeys(answer.group_key for answer in answers))
    share = min(1, MOST_CHARACTERS / max(1, sum(len(answer.text) for answer in answers)))
    kept = set(random.Random(0).sample(groups, min(len(groups), max(1, int(share * len(groups))))))
    return [answer for answer in answers if answer.group_key in kept]
