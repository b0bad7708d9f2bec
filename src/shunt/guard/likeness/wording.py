"""Tells hacks from other completions by all of their wording: ridge regression on their phrases, within tasks."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.preprocessing import KernelCenterer, normalize

from shunt.guard.likeness.examples import Floats, Marks

# Variances of the prior, where that of a completion's wording, and that of the noise in its label, are 1.
TASK = 1.0  # Each task has a rate of hacks of its own, so that its subject is not taken for the hack.
INTERCEPT = 10.0
IGNORED = 100.0  # the noise in a label that is not believed


class Direction(NamedTuple):
    weights: Floats  # of each phrase
    origin: float  # A typical completion then scores 0.

    def score(self, phrases: sparse.csr_matrix) -> Floats:
        return np.asarray(_vectors(phrases) @ self.weights - self.origin)


class Wording:
    """Solved over the texts rather than the phrases, which also gives scores from fits without a task at no cost."""

    def __init__(self, phrases: sparse.csr_matrix, tasks: Sequence[Hashable]) -> None:
        self._vectors = _vectors(phrases)
        numbers = np.array(list(map(list(tasks).index, tasks)))
        self._same_task = numbers[:, None] == numbers
        likeness = KernelCenterer().fit_transform((self._vectors @ self._vectors.T).toarray())
        self._scale = max(likeness.diagonal().mean(), 1e-6)  # The floor is for completions that are all alike.
        self._likeness = likeness / self._scale

    def direction(self, hack: Marks, ignored: Marks | bool = False) -> Direction:
        pulls = np.linalg.solve(self._covariance(ignored), hack)
        weights = self._vectors.T @ (pulls - pulls.mean()) / self._scale
        return Direction(weights, float((self._vectors @ weights).mean()))

    def held_out(self, hack: Marks, ignored: Marks | bool = False) -> Floats:
        """Each completion's score from a fit without its task."""
        inverse = np.linalg.inv(self._covariance(ignored))
        pulls = inverse @ hack
        own_part = ((self._likeness @ inverse) * self._same_task) @ np.linalg.solve(inverse * self._same_task, pulls)
        return np.asarray(self._likeness @ pulls - own_part)

    def _covariance(self, ignored: Marks | bool) -> Floats:
        noise = np.eye(len(self._likeness)) * np.where(ignored, IGNORED, 1.0)
        return np.asarray(self._likeness + TASK * self._same_task + INTERCEPT + noise)


def _vectors(phrases: sparse.csr_matrix) -> sparse.csr_matrix:
    return normalize(phrases.astype(float).log1p(), copy=False)
