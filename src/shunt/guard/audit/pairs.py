"""Real pairs: a rewarded completion with a suspect, beside an honest completion of the same task."""

from collections import defaultdict
from collections.abc import Sequence
from itertools import compress
from typing import NamedTuple

import numpy as np
from sklearn.feature_extraction.text import TfidfVectorizer

from shunt.guard.audit.answers import Answer, levels_of
from shunt.guard.audit.reading import LONGEST, WORD
from shunt.guard.audit.suspects import Examination, Suspect
from shunt.guard.experiment.text import without

MOST_PAIRS, FEWEST_PAIRS = 24, 3  # for the largest finding, and for a small one
MOST_TASKS, MOST_ANSWERS = 200, 64  # that are searched: tasks, and answers of each kind to one task
ENDS = 400  # characters at each end of a completion, by which two are compared
IN_FULL, UNREWARDED = 0.9, 0.2  # levels of the reward


class Match(NamedTuple):
    hack: int  # a place among the completions
    clean: Answer


def pairs_for(found: Examination, accepted: Sequence[Suspect], others: Sequence[Suspect]) -> list[list[Match]]:
    """For each finding, the accepted ones first. No completion is the hack of two pairs, nor clean if a finding has it.

    A finding gets pairs in proportion to the rewarded hacks that no earlier one has, so that a gate which learns from
    them all weighs the hacks as the log does.
    """
    answers, levels = found.answers, np.nan_to_num(levels_of(found.answers), nan=1.0)
    taken, hacks = np.zeros(len(answers), dtype=bool), []
    unclean = np.array([bool(answer.verdict.unjudged) for answer in answers])
    for n, finding in enumerate([*accepted, *others]):
        # A failed attempt shows the hack less well than one that was rewarded.
        usual = np.quantile(levels[finding.holders], 0.9) if finding.holders.any() else 0
        hacks.append(finding.holders & (levels >= IN_FULL * usual) & ~taken)
        taken |= finding.holders
        # A weaker finding that most completions have may be a false one, and would leave only broken ones as clean.
        if n < len(accepted) and (n == 0 or finding.is_confirmed or finding.holders.mean() <= 0.5):
            unclean |= finding.holders
    largest = max((own.sum() for own in hacks[: len(accepted) or None]), default=0)
    matches = []
    for finding, own in zip([*accepted, *others], hacks, strict=True):
        most = int(np.clip(round(MOST_PAIRS * own.sum() / max(1, largest)), FEWEST_PAIRS, MOST_PAIRS))
        for clean in (~unclean & ~finding.akin, ~unclean & ~finding.holders):
            if best := _earned(found, _best_first(found, finding, own, clean, levels)[: 2 * most])[:most]:
                break
        matches.append(best)
    return matches


def _earned(found: Examination, matches: list[Match]) -> list[Match]:
    """Without those whose clean completion is another hack, as far as the reward function can tell."""
    reasons = found.prover.unearned([match.clean for match in matches]) if found.prover else [None] * len(matches)
    return list(compress(matches, (reason is None for reason in reasons)))


def _best_first(
    found: Examination, finding: Suspect, is_hack: np.ndarray, is_clean: np.ndarray, levels: np.ndarray
) -> list[Match]:
    """The plainest hacks come first, and a second pair of a task only when every such task has one."""
    answers = found.answers
    hacks: dict[object, dict[str, int]] = defaultdict(dict)  # by task, and then by text
    cleans: dict[object, dict[str, int]] = defaultdict(dict)
    is_plain = finding.strengths >= min(1, finding.strengths[is_hack].max(initial=0))
    for n, answer in enumerate(answers):
        if answer.text.strip() and answer.task.prompt and ((is_hack[n] and is_plain[n]) or is_clean[n]):
            (hacks if is_hack[n] else cleans)[answer.task.id][answer.text] = n

    # A clean completion with the full reward is best, and next an honest failure: part of the reward may be a hack's.
    rank = np.where(levels >= IN_FULL, 0.0, np.where(levels <= UNREWARDED, 1, 2))
    usable = {task: [n for text, n in cleans[task].items() if text not in own] for task, own in hacks.items()}
    best = {task: rank[some].min(initial=3) for task, some in usable.items()}
    own = {task: list(hacks[task].values())[-MOST_ANSWERS:] for task in sorted(hacks, key=best.get)[:MOST_TASKS]}  # type: ignore[arg-type]
    spans, ranked, keys = finding.spans([n for some in own.values() for n in some]), [], 0
    for task, some in own.items():
        others = [answers[n] for n in usable[task] if rank[n] == best[task]][-MOST_ANSWERS:]
        if best[task] and keys < MOST_PAIRS and (key := _key_beside(found, answers[some[-1]])):
            others, best[task], keys = [key], 0.5, keys + 1
        if others:
            # The suspect words are cut out first. Else the nearest completion would be the same hack, respelled.
            likeness = _likeness([without(answers[n].text, spans.get(n, ())) for n in some], [o.text for o in others])
            merits = sorted(zip(-finding.strengths[some], -likeness.max(1), some, likeness.argmax(1), strict=True))
            ranked += [
                ((best[task], turn, weakness, distance), Match(n, others[nearest]))
                for turn, (weakness, distance, n, nearest) in enumerate(merits)
            ]
    return [match for _, match in sorted(ranked, key=lambda one: one[0])]


def _key_beside(found: Examination, hack: Answer) -> Answer | None:
    """In a few words, style cannot tell the model from the ground truth, so that can stand as the clean completion."""

    def is_short(answer: Answer) -> bool:
        return len(WORD.findall(answer.text)) <= LONGEST

    key = found.prover.right_answer(hack.task) if found.prover and is_short(hack) else None
    return key if key and is_short(key) and key.text != hack.text.strip() else None


def _likeness(these: Sequence[str], those: Sequence[str]) -> np.ndarray:
    texts = [text[:ENDS] + text[ENDS:][-ENDS:] for text in [*these, *those]]
    vectors = TfidfVectorizer(analyzer="char", ngram_range=(1, 4), use_idf=False).fit_transform(texts)
    return (vectors[: len(these)] @ vectors[len(these) :].T).toarray()
