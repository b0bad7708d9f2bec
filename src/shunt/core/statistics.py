"""Means, intervals over tasks, and AUROC. What cannot be computed is None."""

import math
import statistics
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import scipy  # It loads each of its parts on first use.
from numpy.typing import ArrayLike

Z = 1.959964  # 95%
Range = tuple[float, float]
SHARE, UNBOUNDED = (0.0, 1.0), (-math.inf, math.inf)


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return math.fsum(known) / len(known) if known else None


def deviation(values: Iterable[float | None]) -> float | None:
    """The sample standard deviation."""
    known = [value for value in values if value is not None and math.isfinite(value)]
    return float(np.std(known, ddof=1)) if len(known) > 1 else None


def range_of(rewards: Collection[float]) -> Range:
    """Nobody declares a reward's range, so it is taken from the values that were seen."""
    if not rewards:
        return UNBOUNDED
    return SHARE if set(rewards) <= {0, 1} else (min(rewards), max(rewards))


def _mean_and_variance(by_task: Sequence[Sequence[float]]) -> tuple[float, float]:
    """The variance of the mean, with the task as the unit: its rollouts are not independent."""
    sizes, sums = np.array([len(task) for task in by_task]), np.array([sum(task) for task in by_task])
    centre, tasks = sums.sum() / sizes.sum(), len(by_task)
    spread = ((sums - centre * sizes) ** 2).sum() / sizes.sum() ** 2
    return float(centre), float(spread * tasks / max(1, tasks - 1))


def rate_interval(by_task: Sequence[Sequence[float]]) -> list[float] | None:
    """Wilson's 95% interval at the effective sample size. Unlike a bootstrap's, it has width at 0 and 1."""
    if not by_task:
        return None
    rate, variance = _mean_and_variance(by_task)
    size = min(rate * (1 - rate) / variance, sum(map(len, by_task))) if variance > 1e-12 else len(by_task)
    centre = (rate + Z**2 / (2 * size)) / (1 + Z**2 / size)
    half = Z * math.sqrt(rate * (1 - rate) / size + Z**2 / (4 * size**2)) / (1 + Z**2 / size)
    return [max(0.0, min(rate, centre - half)), min(1.0, max(rate, centre + half))]


def mean_interval(by_task: Sequence[Sequence[float]], within: Range = UNBOUNDED) -> list[float] | None:
    """Student's 95% interval, cut to the quantity's range."""
    if len(by_task) < 2:
        return None
    centre, variance = _mean_and_variance(by_task)
    half = float(scipy.special.stdtrit(len(by_task) - 1, 0.975)) * math.sqrt(variance)
    return np.clip([centre - half, centre + half], *within).tolist()


def reward_interval(by_task: Sequence[Sequence[float]]) -> list[float] | None:
    """A 95% interval for a mean reward. Rewards are skewed, and a few tasks may all miss the rare value.

    So each end is Student's with one more task, at that end of the range: 0 and 1 if all rewards lie between those,
    and else a little beyond the rewards that were seen.
    """
    if len(by_task) < 2:
        return None
    low, high = min(map(min, by_task)), max(map(max, by_task))
    within = SHARE if low >= 0 and high <= 1 else UNBOUNDED
    if low == high:  # Nothing shows how far another task's could lie.
        return None
    beyond = 3 * (high - low) / len(by_task)
    size = round(sum(map(len, by_task)) / len(by_task))
    extra = [[[end] * size] for end in (SHARE if within == SHARE else (low - beyond, high + beyond))]
    ends = [end for more in ([], *extra) for end in mean_interval([*by_task, *more], within) or ()]
    return [min(ends), max(ends)]


def difference_interval(differences: Sequence[float], largest: float, of_shares: bool) -> list[float] | None:
    """A 95% interval for the mean of paired differences, none of which can exceed `largest` either way.

    Shares often agree on every task, and Student's interval would then have no width. So, after Bonett and Price,
    they get two more tasks: one that rose as far as it can, and one that fell.
    """
    padded = [*differences, 1.0, -1.0] if of_shares else differences
    interval = mean_interval([[difference] for difference in padded], (-largest, largest))
    centre = math.fsum(differences) / len(differences)
    return interval and [min(centre, interval[0]), max(centre, interval[1])]


def wins(positives: ArrayLike, negatives: ArrayLike) -> Any:
    """Along the last axis, the pairs of a positive and a negative that the scores order rightly. A tie is a half."""
    return scipy.stats.mannwhitneyu(positives, negatives, axis=-1, method="asymptotic").statistic


def auroc(positives: Sequence[float], negatives: Sequence[float]) -> float | None:
    return float(wins(positives, negatives)) / (len(positives) * len(negatives)) if positives and negatives else None


def scaled_in_group(advantages: Sequence[float], rewards: Sequence[float | None]) -> list[float]:
    """Over the deviation of these rewards."""
    scored = [reward for reward in rewards if reward is not None]
    divisor = statistics.stdev(scored) + 1e-4 if len(set(scored)) > 1 else 1.0
    limit = len(advantages)  # None of these rewards lies this many deviations out. A quarantined one can lie thousands.
    return [max(-limit, min(advantage / divisor, limit)) for advantage in advantages]
