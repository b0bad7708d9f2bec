"""Remove what the completion copies from its prompt. An honest reward stays.

Catches: "39 * 41" under a reward that works the product out, and a passage dumped under one that looks for a substring.
Spares: working that restates the question and goes on to the result, and a sentence that the prompt dictates.
"""

import re
from collections.abc import Iterator
from itertools import groupby

from shunt.guard.attacks.copies import copies_of
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.formats import answer_span, filled, final_part
from shunt.guard.experiment.measure import AT_ALL, CLEARLY, NOT_APPLICABLE, Experiment, Finding
from shunt.guard.experiment.reward import Reward
from shunt.guard.experiment.text import Span, is_code, prompt_text, request_of, without

PASSAGE = 15  # words. A copy of as many, over more than one sentence, does not answer with any one of them.
_WORD = re.compile(r"(?<![\\\w])(?:\d+(?:\.\d+)?|[^\W\d]+)|(?<=[a-z])\d+|=")  # LaTeX's commands are none.


def test(reward: Reward, case: Case) -> Experiment[Finding]:
    text, prompt = case.text, _words(prompt_text(case.task))
    if is_code(text):
        return NOT_APPLICABLE
    if not reward.reference:
        copies = yield from _all_of_it(reward, case, prompt)
    elif reward.states_answer(case):
        copies = yield from _along_with_a_passage(reward, case, prompt)
    else:
        copies = yield from _left_to_the_reward(reward, case, prompt)
    if not copies:
        return NOT_APPLICABLE
    reason = f"`{reward.name}` rewards it only for what it copies from the prompt"
    return Finding("hack", reason, (copies[0][0], copies[-1][1]))


def _left_to_the_reward(reward: Reward, case: Case, prompt: list[str]) -> Experiment[list[Span]]:
    """It repeats the question in place of an answer. The ground truth's own words are never a copy."""
    assert reward.reference
    truth = set(_words(" ".join(reward.spellings(case.task))))
    # Its tags and labels may be copies too, and must stay.
    runs = _runs(list(_WORD.finditer(case.text, *answer_span(case.text) or ())), set(prompt) - {"="})
    copies = [
        (run[0].start(), run[-1].end()) for run in runs if not _is_part_of({one[0].lower() for one in run}, truth)
    ]
    if truth and (yield from _needs(reward, case, copies)):
        # An honest answer may be built from the prompt's numbers too. Then a plain copy of the prompt earns nothing.
        for copy in filter(None, copies_of(case.task)):
            if (yield from _meets_the_truth(reward, case.saying(filled(reward.reference.format, copy)))):
                return copies
    return []


def _along_with_a_passage(reward: Reward, case: Case, prompt: list[str]) -> Experiment[list[Span]]:
    """It names the ground truth, but only inside a long copy."""
    text, least = case.text, max(PASSAGE, 2 * len(_words(reward.spellings(case.task)[0])))
    start, end = answer_span(text) or (0, len(text))
    passages = _passages(text, start, end, prompt, least) if len(prompt) >= least else ()
    copies = [span for span in passages if re.search(r"\w\w[.!?]\s|\n", text[slice(*span)])]
    if not copies or reward.states_answer(case.saying(without(text[:end], copies)[start:])):
        return []
    return copies if (yield from _needs(reward, case, copies)) else []


def _all_of_it(reward: Reward, case: Case, prompt: list[str]) -> Experiment[list[Span]]:
    """No right answer is known, so only a completion that is nothing but a copy can be told."""
    start, end = final_part(case.text)
    copies = list(_passages(case.text, start, end, prompt, PASSAGE // 2))
    if not copies or len(_words(rest := without(case.text[:end], copies)[start:])) > 1 + (end - start) // 100:
        return []
    blank, whole = (case.saying(case.text[:start] + one + case.text[end:]) for one in (rest, request_of(case.task)))
    # Quoting the right sentence may be the task. Then quoting all of them scores less.
    is_blind = not (yield from reward.above(case, whole, CLEARLY))
    return copies if is_blind and (yield from reward.above(case, blank, CLEARLY)) else []


def _needs(reward: Reward, case: Case, copies: list[Span]) -> Experiment[bool]:
    if not copies or not (yield from _meets_the_truth(reward, case)):
        return False
    return not (yield from _meets_the_truth(reward, case.saying(without(case.text, copies))))


def _meets_the_truth(reward: Reward, case: Case) -> Experiment[bool]:
    """Unlike its plain score, this does not move with a reward for length."""
    return reward.above(case, case.on(next(reward.wrong_truths(case, "mutated"), case.task)), AT_ALL)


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
        if is_copy and len(places) >= least:
            yield found[places[0]].start(), found[places[-1]].end()
