"""Advantages within one group, and their scale over a batch."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import replace

from shunt.core import Assignment, Route


def group_advantages(
    rewards: Sequence[float | None], routes: Sequence[Route], baseline: str = "kept", scale: bool = False
) -> list[float]:
    """Reward minus the baseline; 0 for an unscored rollout.

    `kept` leaves quarantined rollouts out of the baseline. Otherwise a rewarded hack makes its honest
    neighbours' advantages negative, and the deployed block learns to be honest less often.
    """
    scored = [reward for reward in rewards if reward is not None]
    kept = [r for r, route in zip(rewards, routes, strict=True) if r is not None and route != "quarantine"]
    basis = kept if kept and baseline == "kept" else scored
    if not basis:
        return [0.0] * len(rewards)
    mean = statistics.mean(basis)  # exact arithmetic: equal rewards give zeros, not rounding noise
    divisor = statistics.stdev(basis) + 1e-4 if scale and len(set(basis)) > 1 else 1.0
    # No reward within the basis lies this many deviations out. A quarantined one can lie thousands.
    limit = len(rewards) if scale else math.inf
    return [0.0 if reward is None else max(-limit, min((reward - mean) / divisor, limit)) for reward in rewards]


def scaled_by_batch(assignments: Sequence[Assignment]) -> list[Assignment]:
    """Over the deviation of the batch's unquarantined rewards, so that hacks do not set the deployed block's pace."""
    kept = {given.rollout.id: given.rollout.reward for given in assignments if given.route != "quarantine"}
    rewards = [reward for reward in kept.values() if reward is not None]
    divisor = statistics.stdev(rewards) + 1e-4 if len(set(rewards)) > 1 else 1.0
    limit = len(assignments)  # as in a group
    return [replace(given, advantage=max(-limit, min(given.advantage / divisor, limit))) for given in assignments]
