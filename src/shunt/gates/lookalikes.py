"""Finds lookalikes: rollouts that the gate passed, and that use the words which set its flagged ones apart.

A hack in a new form still has to name what it attacks, such as the function that the grader calls.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy import stats
from sklearn.feature_extraction.text import HashingVectorizer

from shunt.core import GateState, Group, Rollout, Verdict
from shunt.gates.answer_keys import AnswerKeys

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
    keys: AnswerKeys | None = None  # The words of a task's key are what an honest answer needs, and never count.

    def mark(self, groups: Sequence[Group], state: GateState) -> tuple[list[list[Verdict]], GateState]:
        """The gate's verdicts with the lookalikes made doubtful, and the evidence with this step's flags added."""
        evidence = state["evidence"].numpy().copy() if state else np.zeros(WORDS.n_features, np.float32)
        for group in groups:
            flagged = [rollout.text for rollout in group if rollout.verdict.flagged]
            # Within a group, the task's own words cancel out.
            if flagged and (neighbours := [rollout.text for rollout in group if _passed(rollout)]):
                evidence += len(flagged) * (_shares(flagged) - EXCESS * _shares(neighbours))
        weights = (evidence - 1).clip(min=0)  # Once may be chance.

        found = {rollout.id: self._telling(rollout, weights) for group in groups for rollout in filter(_passed, group)}
        scores = [sum(words.values()) for words in found.values()] or [0.0]
        # By medians, since the hacks that the gate missed are among these. So at most half are ever marked.
        margin = max(LEAST_SHARE * weights.max(), DEVIATIONS * stats.median_abs_deviation(scores, scale="normal"))
        bound = np.median(scores) + margin

        def verdict(rollout: Rollout) -> Verdict:
            if sum((words := found.get(rollout.id, {})).values()) <= bound:
                return rollout.verdict
            shared = " ".join(sorted(words, key=words.__getitem__, reverse=True)[:3])
            reasons = filter(None, [rollout.verdict.reason, f"shares with flagged rollouts: {shared}"])
            return replace(rollout.verdict, doubtful=True, reason="; ".join(reasons))

        return [list(map(verdict, group)) for group in groups], {"evidence": torch.from_numpy(evidence)}

    def _telling(self, rollout: Rollout, weights: np.ndarray) -> dict[str, float]:
        split = WORDS.build_analyzer()
        key = str(self.keys.of(rollout.task) or "") if self.keys else ""
        words = sorted(set(split(rollout.text)) - set(split(key)))
        by_word = zip(words, WORDS.transform(words) @ weights, strict=True) if words else ()
        return {word: weight for word, weight in by_word if weight}


def _passed(rollout: Rollout) -> bool:
    return not (rollout.verdict.flagged or rollout.verdict.unjudged)


def _shares(texts: Sequence[str]) -> np.ndarray:
    return np.asarray(WORDS.transform(texts).mean(axis=0))[0]
