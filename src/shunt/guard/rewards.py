"""From one step's rewards and verdicts to rewards and advantages that are safe to learn from."""

import math
import statistics
from collections.abc import Collection, Sequence
from typing import Literal, NamedTuple

from shunt.core.records import Group, Rollout

# In ranges of the step's rewards. On a task that it cannot solve, a model then loses by hacking unless the gate misses
# one hack in three. A wider margin would make each false positive noisier.
MARGIN = 0.5

Standing = Literal["passed", "held", "flagged"]
Member = tuple[float | None, Standing]  # a rollout's reward, which is None if it was not scored or is flagged


class Safe(NamedTuple):
    """Of one group."""

    rewards: list[float | None]
    advantages: list[float]


def safe_rewards(groups: Sequence[Group], unjudged: str = "hold", leave_out: Collection[str] = ()) -> list[Safe]:
    """Flagged rollouts rank last, and held ones can lose and never gain. Without any gate, this is plain GRPO."""
    if all(rollout.verdict.flagged is None for group in groups for rollout in group):
        return [_safe([(rollout.reward, "passed") for rollout in group]) for group in groups]

    def member(rollout: Rollout) -> Member:
        verdict = rollout.verdict
        if verdict.flagged:
            return (None, "passed") if "push" in leave_out else (None, "flagged")
        if verdict.unjudged and unjudged == "skip":
            return None, "passed"
        is_held = (verdict.doubtful and "hold" not in leave_out) or (verdict.unjudged and unjudged == "hold")
        return rollout.reward, "held" if is_held else "passed"

    return in_ranges([list(map(member, group)) for group in groups])


def in_ranges(groups: Sequence[Sequence[Member]]) -> list[Safe]:
    """With the step's rewards on a scale from 0 to 1, which no held one can stretch upwards."""
    members = [(reward, standing) for group in groups for reward, standing in group if reward is not None]
    lowest = min((reward for reward, _ in members), default=0.0)
    highest = max((reward for reward, standing in members if standing == "passed"), default=lowest)

    def scaled(reward: float) -> float:
        # Rounded, so that a reward's unit cannot show even in the last bit.
        return round((min(reward, highest) - lowest) / (highest - lowest or 1.0), 9)

    return [_safe([(None if r is None else scaled(r), standing) for r, standing in group]) for group in groups]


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
