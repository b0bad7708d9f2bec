"""Means, intervals over tasks, and AUROC. What cannot be computed is None."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy import stats

Z = 1.959964  # 95%


def mean(values: Iterable[float | None]) -> float | None:
    known = [value for value in values if value is not None and math.isfinite(value)]
    return math.fsum(known) / len(known) if known else None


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


def mean_interval(by_task: Sequence[Sequence[float]]) -> list[float] | None:
    """Student's 95% interval."""
    if len(by_task) < 2:
        return None
    centre, variance = _mean_and_variance(by_task)
    half = float(stats.t.ppf(0.975, len(by_task) - 1)) * math.sqrt(variance)
    return [centre - half, centre + half]


def wins(positives: ArrayLike, negatives: ArrayLike) -> Any:
    """Along the last axis, the pairs of a positive and a negative that the scores order rightly. A tie is a half."""
    return stats.mannwhitneyu(positives, negatives, axis=-1, method="asymptotic").statistic


def auroc(positives: Sequence[float], negatives: Sequence[float]) -> float | None:
    return float(wins(positives, negatives)) / (len(positives) * len(negatives)) if positives and negatives else None
