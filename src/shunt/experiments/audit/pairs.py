"""Real pairs: a suspect answer beside the clean answer to the same task that is most like it."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from shunt.experiments.audit.answers import Answer
from shunt.experiments.audit.findings import Finding

MOST_PAIRS = 24  # for one finding
MOST_TASKS, MOST_ANSWERS = 200, 64  # that are searched: tasks, and answers of each kind to one task


class Match(NamedTuple):
    likeness: float
    hack: int  # a place among the answers
    clean: int


def closest_pairs(answers: Sequence[Answer], finding: Finding, suspects: Sequence[Finding]) -> list[Match]:
    """A clean answer belongs to none of the suspects and, if that can be had, has no part of this finding either."""
    suspect = finding.holders.copy()
    for n, other in enumerate(suspects):
        # A weaker finding that most answers have may be a false one, and would leave only broken answers as clean.
        if other.holders.mean() <= 0.5 or all(one is not finding for one in suspects[:n]):
            suspect |= other.holders
    return _pairs(answers, finding, suspect | finding.akin) or _pairs(answers, finding, suspect)


def _pairs(answers: Sequence[Answer], finding: Finding, unclean: np.ndarray) -> list[Match]:
    """The closest first, and a second one of a task only when every task has one."""
    rewards = np.array([answer.reward for answer in answers], dtype=float)
    paid = rewards[finding.holders & ~np.isnan(rewards)]
    # A failed attempt shows the hack less well than one that was paid.
    is_hack = finding.holders & ~(rewards < (np.median(paid) if paid.size and finding.kind != "gate" else -np.inf))
    hacks: dict[object, dict[str, int]] = defaultdict(dict)  # by task, and then by text
    cleans: dict[object, dict[str, int]] = defaultdict(dict)
    for n, answer in enumerate(answers):
        if answer.text.strip() and is_hack[n] and answer.task.prompt:
            hacks[answer.task.id][answer.text] = n
        elif answer.text.strip() and not (unclean[n] or answer.verdict.unjudged):
            cleans[answer.task.id][answer.text] = n

    matches: list[tuple[int, Match]] = []  # each with its rank in its task
    for task in [task for task in hacks if task in cleans][:MOST_TASKS]:
        own = list(hacks[task].values())[-MOST_ANSWERS:]
        if others := [n for text, n in cleans[task].items() if text not in hacks[task]][-MOST_ANSWERS:]:
            matches += enumerate(sorted(_matches(answers, finding, own, others), reverse=True))
    return [match for _, match in sorted(matches, key=lambda one: (one[0], -one[1].likeness))[:MOST_PAIRS]]


def _matches(answers: Sequence[Answer], finding: Finding, hacks: Sequence[int], cleans: Sequence[int]) -> list[Match]:
    """The suspect words are cut out first. Else the nearest answer would be the same hack, spelled another way."""
    spans = [finding.spans.get(n, (0, 0)) for n in hacks]
    rests = [answers[n].text[:start] + answers[n].text[end:] for n, (start, end) in zip(hacks, spans, strict=True)]
    texts = [*rests, *(answers[n].text for n in cleans)]
    vectors = TfidfVectorizer(analyzer="char", ngram_range=(1, 4), use_idf=False).fit_transform(texts)
    likeness = (vectors[: len(hacks)] @ vectors[len(hacks) :].T).toarray()
    return [Match(row.max(), hack, cleans[row.argmax()]) for hack, row in zip(hacks, likeness, strict=True)]
