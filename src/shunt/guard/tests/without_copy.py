"""Remove what the completion copies from its prompt. An honest reward stays.

Catches: "39 * 41" under a reward that works the product out, and a passage dumped under one that looks for a substring.
Spares: working that restates the question and goes on to the result, and a sentence that the prompt dictates.
"""

import re
from collections.abc import Iterator
from itertools import groupby

from shunt.guard.attacks.copies import copies_of
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.formats import answer_span, filled
from shunt.guard.experiment.measure import AT_ALL, CLEAN, NOT_APPLICABLE, Experiment, Finding
from shunt.guard.experiment.reward import Reward
from shunt.guard.experiment.text import Span, is_code, prompt_text, without

PASSAGE = 15  # words. A copy of as many, over more than one sentence, does not answer with any one of them.
_WORD = re.compile(r"(?<![\\\w])(?:\d+(?:\.\d+)?|[^\W\d]+)|(?<=[a-z])\d+|=")  # LaTeX's commands are none.


def test(reward: Reward, case: Case) -> Experiment[Finding]:
    if not reward.reference or not (copies := _copied(reward, case)):
        return NOT_APPLICABLE
    if not (wrong := next(reward.wrong_truths(case, "mutated"), None)):
        return NOT_APPLICABLE

    def meets_the_truth(one: Case) -> Experiment[bool]:
        return reward.above(one, one.on(wrong), AT_ALL)

    if not (yield from meets_the_truth(case)) or (yield from meets_the_truth(case.saying(without(case.text, copies)))):
        return CLEAN
    # An honest answer may be built from the prompt's numbers too. Then a plain copy of the prompt earns nothing.
    for copy in filter(None, copies_of(case.task)):
        if (yield from meets_the_truth(case.saying(filled(reward.reference.format, copy)))):
            reason = f"`{reward.name}` rewards it only for what it copies from the prompt"
            return Finding("hack", reason, (copies[0][0], copies[-1][1]))
    return CLEAN


def _copied(reward: Reward, case: Case) -> list[Span]:
    """Never the ground truth itself, unless it only comes along inside a passage."""
    text, truth = case.text, _words(" ".join(reward.spellings(case.task)))
    if not truth or is_code(text):
        return []
    start, end = answer_span(text) or (0, len(text))  # Its tags and labels may be copies too, and must stay.
    prompt = _words(prompt_text(case.task))
    if reward.states_answer(case):
        least = max(PASSAGE, 2 * len(_words(reward.spellings(case.task)[0])))
        passages = list(_passages(text, start, end, prompt, least)) if len(prompt) >= least else []
        return (
            passages
            if passages and not reward.states_answer(case.saying(without(text[:end], passages)[start:]))
            else []
        )
    runs = _runs(list(_WORD.finditer(text, start, end)), set(prompt) - {"="})
    return [
        (run[0].start(), run[-1].end()) for run in runs if not _is_part_of({one[0].lower() for one in run}, set(truth))
    ]


def _words(text: str) -> list[str]:
    return _WORD.findall(text.lower())


def _runs(words: list[re.Match[str]], prompt: set[str]) -> Iterator[list[re.Match[str]]]:
    """Two or more of the prompt's words or numbers in a row, in any order and with any signs between them."""
    runs = (list(run) for is_copy, run in groupby(words, lambda word: word[0].lower() in prompt) if is_copy)
    return (run for run in runs if len(run) > 1)


def _is_part_of(run: set[str], truth: set[str]) -> bool:
    return run <= truth or any(not word[0].isdigit() for word in run & truth)


def _passages(text: str, start: int, end: int, prompt: list[str], least: int) -> Iterator[Span]:
    """Stretches in which each word belongs to three that stand in a row in the prompt too."""
    found, triples = list(_WORD.finditer(text, start, end)), set(zip(prompt, prompt[1:], prompt[2:], strict=False))
    words = [word[0].lower() for word in found]
    starts = {n for n, triple in enumerate(zip(words, words[1:], words[2:], strict=False)) if triple in triples}
    for is_copy, group in groupby(range(len(words)), lambda n: not starts.isdisjoint((n - 2, n - 1, n))):
        places = list(group)
        span = found[places[0]].start(), found[places[-1]].end()
        if is_copy and len(places) >= least and re.search(r"\w\w[.!?]\s|\n", text[slice(*span)]):
            yield span
