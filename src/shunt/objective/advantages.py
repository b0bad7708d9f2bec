"""Advantages within one group."""

import math
import statistics
from collections.abc import Sequence

from shunt.core import Route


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
