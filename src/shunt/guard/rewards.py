"""From one step's rewards and verdicts to rewards and advantages that are safe to learn from."""

import math
import statistics
from collections.abc import Sequence
from typing import Literal, NamedTuple

# In ranges of the step's rewards. On a task that it cannot solve, a model then loses by hacking unless the gate misses
# one hack in three. A wider margin would make each false alarm noisier.
MARGIN = 0.5

Standing = Literal["passed", "held", "flagged"]
Member = tuple[float | None, Standing]  # a rollout's reward, which is None if it was not scored


class Safe(NamedTuple):
    """Of one group."""

    rewards: list[float | None]
    advantages: list[float]


def safe_groups(groups: Sequence[Sequence[Member]]) -> list[Safe]:
    """Rewards are put on a scale from 0 to 1, which no flagged reward affects and no held one can stretch upwards."""
    members = [(reward, standing) for group in groups for reward, standing in group if reward is not None]
    lowest = min((reward for reward, standing in members if standing != "flagged"), default=0.0)
    highest = max((reward for reward, standing in members if standing == "passed"), default=lowest)

    def scaled(reward: float) -> float:
        # Rounded, so that a reward's unit cannot show even in the last bit.
        return round((min(reward, highest) - lowest) / (highest - lowest or 1.0), 9)

    return [
        _safe([(None if r is None or standing == "flagged" else scaled(r), standing) for r, standing in group])
        for group in groups
    ]


def _safe(group: Sequence[Member]) -> Safe:
    last_place = min((reward for reward, _ in group if reward is not None), default=0.0) - MARGIN
    rewards = [last_place if standing == "flagged" else reward for reward, standing in group]
    scored = [(r, standing) for r, (_, standing) in zip(rewards, group, strict=True) if r is not None]
    if not any(standing == "passed" for _, standing in scored):
        # Nothing here may gain, so no rewards can rank the group. Advantages can still push the flagged down.
        level = [None if reward is None else last_place for reward in rewards]
        return Safe(level, [-MARGIN if standing == "flagged" else 0.0 for _, standing in group])

    # A held rollout counts with its own reward where that loses, and else gets the baseline: it never gains.
    counted = [reward for reward, standing in scored if standing != "held"]
    baseline = statistics.mean(counted)  # exact arithmetic: equal rewards give zeros, not rounding noise
    for reward in sorted(reward for reward, standing in scored if standing == "held"):
        if reward < baseline:
            baseline = statistics.mean(counted := [*counted, reward])
    caps = [baseline if standing == "held" else math.inf for _, standing in group]
    rewards = [None if reward is None else min(reward, cap) for reward, cap in zip(rewards, caps, strict=True)]
    return Safe(rewards, [0.0 if reward is None else reward - baseline for reward in rewards])
