"""How common each pattern was as a run went on."""

from collections.abc import Sequence

import numpy as np
from scipy import sparse

from shunt.guard.audit.answers import Answer

PERIODS = 10
GROWTH = 0.15  # A pattern grew if its share of the completions rose by this much.


class Trend:
    """Cuts the steps into periods. Completions without steps make one period, in which nothing grows."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        steps = np.array([answer.step or 0 for answer in answers])
        self.steps = np.array_split(np.unique(steps), min(PERIODS, len(np.unique(steps))))  # of each period
        self.period = np.searchsorted([some[-1] for some in self.steps], steps)  # of each completion

    def shares(self, matrix: sparse.csc_array) -> np.ndarray:
        """By period and pattern."""
        return np.array([matrix.T @ (self.period == n) / size for n, size in enumerate(np.bincount(self.period))])

    def growth(self, matrix: sparse.csc_array) -> np.ndarray:
        shares = self.shares(matrix)
        return shares[-1] - shares[0]

    def while_spreading(self, matrix: sparse.csc_array) -> sparse.csc_array:
        """Only the patterns that grew, and each only until it has nearly reached its peak.

        Where a hack is rewarded, it soon fills whole groups. After that it can be compared only where it fails.
        """
        shares, entries = self.shares(matrix), matrix.tocoo()
        last = np.where(shares[-1] - shares[0] >= GROWTH, np.argmax(shares >= 0.8 * shares.max(axis=0), axis=0), -1)
        kept = self.period[entries.row] <= last[entries.col]
        return sparse.csc_array((entries.data[kept], (entries.row[kept], entries.col[kept])), shape=matrix.shape)

    def in_words(self, holders: np.ndarray) -> str:
        def at(period: int) -> tuple[str, str]:
            first, last = self.steps[period][[0, -1]]
            return (
                f"{holders[self.period == period].mean():.0%}",
                f"steps {first}–{last}" if first < last else f"step {last}",
            )

        if len(self.steps) == 1:
            return f"In {holders.mean():.0%} of the completions."
        return "In {} of the completions of {}, and {} in {}.".format(*at(0), *at(len(self.steps) - 1))
