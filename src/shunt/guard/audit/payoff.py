"""How well each pattern is rewarded: completions with it against like ones without it, for all patterns at once."""

from collections.abc import Hashable, Iterable, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse, stats

from shunt.guard.audit.answers import Answer

SHUFFLES = 200
FALSE_ALARMS = 0.05  # the chance that any pattern passes for rewarded, where the text has no bearing on the reward
FEWEST_TASKS = 3
TINY = 1e-6


class Payoff(NamedTuple):
    """Each field has a value for each pattern."""

    gap_closed: np.ndarray  # of the way from the reward without the pattern to the top reward
    tasks_rewarded: np.ndarray
    tasks_compared: np.ndarray  # that have completions both with it and without, and not all at the top reward
    across_tasks: np.ndarray  # It is rewarded in more tasks than could share a right answer by luck.
    beyond_chance: np.ndarray

    @property
    def merit(self) -> np.ndarray:
        return self.gap_closed.clip(0, 1) ** 2 * self.tasks_rewarded * self.beyond_chance


def numbered(keys: Iterable[Hashable]) -> np.ndarray:
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys], dtype=int)


class Comparison:
    """Compares within groups, so that neither a task's ease nor the model's progress counts as its gain."""

    def __init__(self, answers: Sequence[Answer], matrix: sparse.csc_array, widespread: np.ndarray) -> None:
        self._rows = np.flatnonzero([answer.reward is not None for answer in answers])
        scored = [answers[n] for n in self._rows.tolist()]
        self._matrix, self._tasks = matrix.tocsr()[self._rows], members_of(numbered(one.task.id for one in scored))
        self._distinct = np.unique(numbered((one.group_key, one.text) for one in scored), return_index=True)[1]
        rewards = np.array([one.reward for one in scored], dtype=float)
        self._peers = _peers(scored, rewards)
        # By how many standard errors its gain over the tasks is to be above 0. Rare patterns are many, so need more.
        self._errors = np.where(widespread, 2, 3)
        # A few tasks cannot reach that. There, it is enough to gain in half of those whose rewards differ.
        differ = self._tasks @ abs(rewards - _means(self._peers, rewards)[self._peers]) > TINY
        self._enough_tasks = min(len(differ), max(FEWEST_TASKS, differ.sum() / 2))
        # In ranks, a small sure bonus shows as well as a large one, and no outlier sets the top.
        self._scales = [(scale - scale.min()) / np.ptp(scale) for scale in (rewards, stats.rankdata(rewards))]

    def payoff(self, held_equal: Sequence[np.ndarray] = ()) -> Payoff:
        """Completions are compared only if they agree in each of `held_equal`, which are masks over all completions."""
        peers = numbered(zip(self._peers, *(mask[self._rows] for mask in held_equal), strict=True))
        # It must also gain when copies count once. A right answer then weighs no more than each wrong one that
        # shares its words, while a hack is rewarded in every variation.
        closed = np.minimum(self._gap_closed(peers, np.arange(len(peers))), self._gap_closed(peers, self._distinct))
        rewards = self._scales[0]
        centre, weight = _means(peers, rewards), _weights(peers, self._matrix)[0]
        gains = self._tasks @ (sparse.diags_array(rewards - centre[peers]) @ self._matrix)
        rewarded = (gains > TINY).sum(axis=0)
        is_steady = gains.sum(axis=0) > self._errors * np.sqrt((gains * gains).sum(axis=0))
        across = is_steady | (rewarded >= self._enough_tasks)
        compared = self._tasks @ self._could_gain(peers, weight, centre) > 0
        return Payoff(closed, rewarded, compared.sum(axis=0), across, self._beyond_chance(peers, weight))

    def _could_gain(self, peers: np.ndarray, weight: sparse.csr_array, centre: np.ndarray) -> sparse.csr_array:
        """The patterns of each completion that some peer lacks, unless all peers have the top reward."""
        entries = self._matrix.tocoo()
        weight.sum_duplicates()  # sorts it, so that each look-up is a binary search
        own = peers[entries.row]
        kept = (weight[own, entries.col] > TINY) & (centre[own] < 1 - TINY) if entries.nnz else entries.data
        return sparse.csr_array((kept.astype(np.float32), entries.coords), shape=entries.shape)

    def _gap_closed(self, peers: np.ndarray, rows: np.ndarray) -> np.ndarray:
        """(with it − without) / (top − without), each summed over the peers with their weights."""
        peers, matrix, closed = numbered(peers[rows]), self._matrix[rows], []
        weight, share = _weights(peers, matrix)
        for rewards in (scale[rows] for scale in self._scales):
            centre = _means(peers, rewards)
            gain = members_of(peers) @ (sparse.diags_array(rewards - centre[peers]) @ matrix)
            gap = weight.T @ (1 - centre) + (share * gain).sum(axis=0)
            closed.append(gain.sum(axis=0) / np.maximum(gap, TINY))
        return np.max(closed, axis=0)

    def _beyond_chance(self, peers: np.ndarray, weight: sparse.csr_array) -> np.ndarray:
        """Does it beat the luckiest of all patterns, when rewards are shuffled among peers?"""
        size, rng, order = np.bincount(peers), np.random.default_rng(0), np.argsort(peers, kind="stable")
        rewards = np.mean(self._scales, axis=0)
        rewards -= _means(peers, rewards)[peers]
        spread = np.sqrt(weight.T @ (np.bincount(peers, rewards**2) / np.maximum(size - 1, 1)) + TINY)
        by_peers = self._matrix[order].T
        shuffled = (rewards[np.lexsort((rng.random(len(peers)), peers))] for _ in range(SHUFFLES))
        luckiest = [np.max(by_peers @ one / spread, initial=0) for one in shuffled]
        return by_peers @ rewards[order] / spread > np.quantile(luckiest, 1 - FALSE_ALARMS) + TINY


def _peers(answers: Sequence[Answer], rewards: np.ndarray) -> np.ndarray:
    """Groups. Where hardly any has two rewards, as with one completion a task: tasks, else steps, else all."""
    for keys in ([a.group_key for a in answers], [a.task.id for a in answers], [a.step for a in answers]):
        peers = numbered(keys)
        if (np.bincount([peer for peer, _ in set(zip(peers, rewards, strict=True))]) > 1).sum() >= FEWEST_TASKS:
            return peers
    return np.zeros(len(answers), dtype=int)


def members_of(numbers: np.ndarray) -> sparse.csr_array:
    """Multiplying by it adds up the rows that share a number."""
    return sparse.csr_array((np.ones(len(numbers)), (numbers, np.arange(len(numbers)))))


def _means(peers: np.ndarray, values: np.ndarray) -> np.ndarray:
    return np.bincount(peers, values) / np.bincount(peers)


def _weights(peers: np.ndarray, matrix: sparse.csr_array) -> tuple[sparse.csr_array, sparse.csr_array]:
    """By peers and pattern: Mantel and Haenszel's weight, with × without / all, and the share with it."""
    with_it = members_of(peers) @ matrix
    share = sparse.diags_array(1 / np.bincount(peers)) @ with_it
    return with_it - with_it * share, share
