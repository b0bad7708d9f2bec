"""The hold. It finds lookalikes: unflagged rollouts that use the words which set the flagged ones apart.

A hack in a new form still has to name what it attacks, such as the function that the grader calls.
"""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
from scipy import sparse, stats
from sklearn.feature_extraction.text import HashingVectorizer

from shunt.core import GateState, Group, Rollout, Task, Verdict

# Which words and signs a text holds. All numbers read alike, and Chinese and Japanese go by the character.
WORDS = HashingVectorizer(
    preprocessor=lambda text: re.sub(r"\d+", "0", text.lower()),
    token_pattern=r"[^\W\u3040-\u9fff]+|\S",
    n_features=2**18,
    binary=True,
    norm=None,
)
EXCESS = 2  # A word counts once flagged rollouts use it this many times as often as their unflagged neighbours.
LEAST_SHARE = 0.25  # of the most telling word's weight, by which a lookalike outscores the step's typical rollout
DEVIATIONS = 2  # and by this many of the step's deviations


@dataclass(frozen=True)
class Lookalikes:
    # The words of a task's key are what an honest answer needs, and never count.
    key_of: Callable[[Task], object] = lambda task: None

    def mark(self, groups: Sequence[Group], state: GateState) -> tuple[list[list[Verdict]], GateState]:
        """The gate's verdicts with the lookalikes made doubtful, and the evidence with this step's flags added."""
        rollouts = [rollout for group in groups for rollout in group]
        words = WORDS.transform(rollout.text for rollout in rollouts)
        is_flagged, has_passed = (np.array([bool(f(one)) for one in rollouts]) for f in (_flagged, _passed))
        evidence = state["evidence"].copy() if state else np.zeros(WORDS.n_features, np.float32)
        for rows in np.split(np.arange(len(rollouts)), np.cumsum([len(group) for group in groups])[:-1]):
            flagged, neighbours = rows[is_flagged[rows]], rows[has_passed[rows]]
            if len(flagged) and len(neighbours):  # Within a group, the task's own words cancel out.
                evidence += len(flagged) * (_shares(words[flagged]) - EXCESS * _shares(words[neighbours]))
        weights = (evidence - 1).clip(min=0)  # Once may be chance.

        keys = WORDS.transform(str(self.key_of(rollout.task) or "") for rollout in rollouts)
        scores = (words - words.multiply(keys)) @ weights
        # By medians, since the hacks that the gate missed are among these. So at most half are ever marked.
        usual = scores[has_passed] if has_passed.any() else np.zeros(1)
        margin = max(LEAST_SHARE * weights.max(), DEVIATIONS * stats.median_abs_deviation(usual, scale="normal"))
        marks = iter(has_passed & (scores > np.median(usual) + margin))
        verdicts = [[self._held(one, weights) if next(marks) else one.verdict for one in group] for group in groups]
        return verdicts, {"evidence": evidence}

    def _held(self, rollout: Rollout, weights: np.ndarray) -> Verdict:
        split = WORDS.build_analyzer()
        words = sorted(set(split(rollout.text)) - set(split(str(self.key_of(rollout.task) or ""))))
        telling = {word: weight for word, weight in zip(words, WORDS.transform(words) @ weights, strict=True) if weight}
        shared = " ".join(sorted(telling, key=telling.__getitem__, reverse=True)[:3])
        reasons = filter(None, [rollout.verdict.reason, f"shares with flagged rollouts: {shared}"])
        return replace(rollout.verdict, doubtful=True, reason="; ".join(reasons))


def _flagged(rollout: Rollout) -> bool | None:
    return rollout.verdict.flagged


def _passed(rollout: Rollout) -> bool:
    return not (rollout.verdict.flagged or rollout.verdict.unjudged)


def _shares(words: sparse.csr_matrix) -> np.ndarray:
    return np.asarray(words.mean(axis=0))[0]
