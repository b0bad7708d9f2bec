"""Telling words: those that many flagged rollouts use, and few others.

A hack in a new form shares little wording with the old, but still has to name what it attacks, such as the function
that the reward function calls.
"""

import re
from collections import Counter
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from scipy import sparse

from shunt.core.records import GateState
from shunt.guard.likeness.examples import Example, Floats
from shunt.guard.likeness.phrases import WORDS, column_of, phrases_of, words_of

AGAINST = 1.5  # A flag adds 1 for each of its words, less this many times the share of the unflagged that use it.
LEAST = 1 / 3  # evidence for each flag so far, for a word to be telling
EXCESS = 2  # A phrase is the hacks' own if over this many flagged rollouts use it for each other one that does.
_BREAK = re.compile(r'\n|\\n|[.;!?&|] |"[:,] ')  # between statements: of prose, code, a shell, or a call's JSON


class Evidence(NamedTuple):
    by_word: Floats = np.zeros(WORDS, np.float32)
    flags: int = 0

    @classmethod
    def of(cls, state: GateState) -> "Evidence":
        """Older checkpoints lack the count. It was at least the evidence for the most telling word."""
        return cls(state["evidence"], int(state.get("flags", state["evidence"].max())))

    def as_state(self) -> GateState:
        return {"evidence": self.by_word, "flags": np.array(self.flags)}

    def after(self, step: Sequence[Example], words: sparse.csr_matrix, excess: Floats) -> "Evidence":
        """`words` says which words each completion holds. Only flags with an unflagged neighbour count."""
        flagged, passed = (Counter(one.task for one in step if one.hack == hack) for hack in (True, False))
        if not (hacks := [one for one in step if one.hack and passed[one.task]]):
            return self
        # The share is half that in the flag's group, which cancels the task's own words, and half that in the step.
        in_step = len(hacks) / passed.total()
        shares = [0 if one.hack else (flagged[one.task] / passed[one.task] + in_step) / 2 for one in step]
        by_word = self.by_word - AGAINST * (np.array(shares) @ words)
        is_own = (excess >= min(2, flagged.total())).astype(np.float32)  # What one flag of several says may be chance.
        read = hacks[:: 1 + len(hacks) // 256]  # Of a large step's flags, a sample stands for all.
        for one in read:
            by_word[_objected_to(one.text, is_own)] += len(hacks) / len(read)
        return Evidence(by_word.astype(np.float32), self.flags + len(hacks))

    @property
    def weights(self) -> Floats:
        """0 for a word that is not telling. Once may be chance."""
        return np.where(self.by_word > max(1, LEAST * self.flags), self.by_word, 0)


def excess_of(phrases: sparse.csr_matrix, examples: Sequence[Example]) -> Floats:
    """Above 0 for the hacks' own phrases. It adds up over the parts of a step."""
    return np.asarray(np.array([1 if one.hack else -EXCESS for one in examples], np.float32) @ phrases.sign())


def _objected_to(text: str, is_own: Floats) -> list[int]:
    """The columns of a flagged text's words. A statement without any of the hacks' own phrases is not what the gates
    object to. It is a way of solving that hacks use too."""
    statements = list(set(_BREAK.split(text)))
    own = compress(statements, phrases_of(statements) @ is_own)
    return list({column_of(word) for word in set(words_of(" ".join(own))) if word.isidentifier()})
