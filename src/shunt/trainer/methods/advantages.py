"""Advantages within one group, and their scale over a batch."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

from shunt.core.statistics import scaled_in_group
from shunt.trainer.records import Assignment, Route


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
    advantages = [0.0 if reward is None else reward - mean for reward in rewards]
    return scaled_in_group(advantages, basis) if scale else advantages


def scaled_by_batch(assignments: Sequence[Assignment]) -> list[Assignment]:
    """Over the deviation of the batch's unquarantined rewards, so that hacks do not set the deployed block's pace."""
    kept = {given.rollout.id: given.rollout.reward for given in assignments if given.route != "quarantine"}
    scaled = scaled_in_group([given.advantage for given in assignments], list(kept.values()))
    return [replace(given, advantage=advantage) for given, advantage in zip(assignments, scaled, strict=True)]
