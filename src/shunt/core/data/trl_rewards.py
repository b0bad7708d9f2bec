"""TRL's log has a column for each reward function, and neither their weights nor their sum. `advantage` shows both."""

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import numpy as np

from shunt.core.data.rows import Row, fold

log = logging.getLogger("shunt")

NO_REWARDS = {"step", "prompt", "completion", "advantage", "task_id", "id", "sample"}
MISFIT = 0.01  # the most of the rewards' variance within groups that the advantages may leave unexplained


def with_total_rewards(rows: Sequence[Row]) -> list[Row]:
    """Each with its `reward`. A column of `log_extra` looks like a reward's, and gets the weight 0."""
    names = [name for name in rows[0].values if fold(name) not in NO_REWARDS]
    table = np.array([[_number(row, name) for name in [*names, "advantage"]] for row in rows])
    used = ~np.isnan(table[:, :-1]).all(axis=0)
    names, scores = [name for name, is_used in zip(names, used, strict=True) if is_used], table[:, :-1][:, used]
    if not names:
        return list(rows)
    keys = [repr((row.get("step"), row.get("prompt"))) for row in rows]
    groups = np.unique([hash(key) for key in keys], return_inverse=True)[1]
    weights = _weights(np.nan_to_num(scores), np.nan_to_num(table[:, -1]), groups)
    if weights is None and "reward" in map(fold, names):
        return list(rows)
    if weights is None:
        log.warning("No weights of %s give the log's `advantage`, so their plain sum is taken as the reward.", names)
        weights = np.ones(len(names))
    terms = [f"{weight:g} × {name}" for name, weight in zip(names, weights, strict=True) if weight]
    log.info("The reward is taken to be %s.", " + ".join(term.removeprefix("1 × ") for term in terms))
    is_scored = ~np.isnan(scores[:, weights != 0]).all(axis=1)
    totals = np.where(is_scored, np.nan_to_num(scores) @ weights, np.nan).tolist()
    return [
        replace(row, values={k: v for k, v in row.values.items() if fold(k) != "reward"} | {"reward": total})
        for row, total in zip(rows, totals, strict=True)
    ]


def _number(row: Row, name: str) -> float:
    value = row.values.get(name)
    if type(value) in (int, float) or row.all_text:
        with suppress(TypeError, ValueError, OverflowError):
            return number if np.isfinite(number := float(value)) else np.nan  # type: ignore[arg-type]
    return np.nan


def _weights(scores: np.ndarray, advantages: np.ndarray, groups: np.ndarray) -> np.ndarray | None:
    """Those under which each group's centred rewards are a multiple of its advantages, however TRL scaled them."""

    def sums(values: np.ndarray) -> np.ndarray:
        return np.stack([np.bincount(groups, column)[groups] for column in values.T], axis=1)

    along = advantages[:, None]
    centred = scores - sums(scores) / np.bincount(groups)[groups, None]
    across = centred - along * sums(centred * along) / np.maximum(sums(along**2), 1e-12)

    def fits(weights: np.ndarray, misfit: float) -> bool:
        return bool(((across @ weights) ** 2).sum() <= misfit * ((centred @ weights) ** 2).sum() + 1e-9)

    if fits(ones := np.ones(scores.shape[1]), 1e-6) and (centred @ ones) @ advantages >= 0:
        return ones
    # Among weights that give the centred rewards a length of 1, the ones that leave the least across the advantages.
    _, sizes, axes = np.linalg.svd(centred, full_matrices=False)
    basis = axes[sizes > 1e-6 * sizes[0]].T / sizes[sizes > 1e-6 * sizes[0]]
    weights = basis @ np.linalg.svd(across @ basis, full_matrices=False)[2][-1]
    weights *= np.sign((centred @ weights) @ advantages) / abs(weights).max()
    # A column that adds next to nothing would still break every tie.
    weights[(share := abs(weights) * centred.std(axis=0)) < 0.01 * share.max()] = 0
    weights = np.array([float(f"{weight:.3g}") for weight in weights])
    return weights if weights.any() and fits(weights, MISFIT) else None
