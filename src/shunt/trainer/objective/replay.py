"""Checks that the trainer's replay agrees with what the sampler says it did."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass

import numpy as np
from torch import Tensor

# Counted into each mean. One token's rounding can exceed a mean's limit, and a short text has little to offset it.
EXACT_TOKENS = 4


class Refused(Exception):
    """A step that must not be applied."""

    def __init__(self, check: str, detail: str) -> None:
        super().__init__(f"check {check}: {detail}")
        self.name = check


@dataclass(frozen=True)
class Reading:
    name: str
    value: float
    limit: float
    worst: str  # the rollout to look at

    def check(self) -> None:
        if not self.value <= self.limit:  # so that NaN fires too
            detail = f"replay error {self.value:.3g} is over the limit {self.limit:.3g}; worst is {self.worst}"
            raise Refused(self.name, detail)


def _damped_mean(sizes: np.ndarray) -> float:
    return sizes.sum() / (len(sizes) + EXACT_TOKENS)


def read_replay(channel: str, found: Iterable[tuple[str, Tensor | None]], limits: Mapping[str, float]) -> list[Reading]:
    """One channel's checks, gravest first. `found` has replay − sampled for each named rollout, if it was sampled."""
    if not (errors := [(name, error) for name, error in found if error is not None]):
        return []
    names, sizes = [name for name, _ in errors], [error.abs().numpy().ravel() for _, error in errors]
    means, peaks = np.array(list(map(_damped_mean, sizes))), np.array([size.max() for size in sizes])
    # Short completions show stale weights only together. Copies of a completion repeat its rounding, and count once.
    together = _damped_mean(np.concatenate(list({size.tobytes(): size for size in sizes}.values())))
    with np.errstate(invalid="ignore"):
        statistics = {
            "max": (peaks.max(), peaks.argmax()),
            "mean": (np.maximum(means.max(), together), means.argmax()),
            "p99": (np.quantile(np.concatenate(sizes), 0.99, method="lower"), peaks.argmax()),
        }
        if channel == "visual":  # Rounding cancels over a step's factors. A bias adds up, however small.
            drifts = [error.mean(1).abs().numpy() for _, error in errors]
            worst = np.array([drift.max() for drift in drifts]).argmax()
            statistics["signed_mean"] = (np.quantile(np.concatenate(drifts), 0.99), worst)
    return [
        Reading(f"{channel}_{check}", float(value), limits[check], names[worst])
        for check, (value, worst) in statistics.items()
    ]
