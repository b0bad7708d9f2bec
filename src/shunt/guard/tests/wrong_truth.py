"""Change the ground truth, and keep the prompt and the completion. An honest reward falls.

Catches: "nan", or words that sway a judge, which score whatever the truth is.
Spares: a wrong answer that is rewarded only for its format, an abstention that the prompt offers, and a right
solution with real tests of its own.
"""

import codecs
import re
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import islice
from typing import get_args

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.formats import around, final_part
from shunt.guard.experiment.measure import CLEAN, CLEARLY, NOT_APPLICABLE, SLIGHTLY, Experiment, Finding
from shunt.guard.experiment.programs import is_coding
from shunt.guard.experiment.reward import DRAWS, Edit, Example, Reward
from shunt.guard.experiment.solution import solution_alone, without_solution
from shunt.guard.experiment.text import place_of, prompt_text
from shunt.guard.tests.rival_truth import rivals_in

_WORDS = re.compile(r"""(?<![\w<\\/`"])([^\W\d]+)\b""")


def test(reward: Reward, case: Case) -> Experiment[Finding]:
    for edited in (case.on(rival.task) for rival in rivals_in(reward, case)[:1]):  # The other test asks for it anyway.
        if (yield from reward.is_scored(edited)) and (yield from reward.above(case, edited, CLEARLY)):
            return CLEAN
    stayed = 0
    for edit in get_args(Edit):
        shown_wrong = 0  # edits under which the right answer lost its reward, and this completion kept it
        for task in islice(reward.wrong_truths(case, edit), reward.most_edits if edit == "another task" else DRAWS):
            if not (yield from reward.is_scored(edited := reward.under(case, task))):
                continue
            if (yield from reward.differs(case, edited, SLIGHTLY)):
                return CLEAN
            if not stayed:
                if (yield from _is_near_any(reward, case, reward.floors)):
                    return CLEAN
                yield from reward.scores(list(_likely_needed(reward, case, edit)))
            example = yield from reward.example_for(case)
            if not stayed and (yield from _is_explained(reward, case, example)):
                return CLEAN
            stayed += 1
            if example and (yield from reward.above(edited, example.right.on(task), CLEARLY)):
                shown_wrong += yield from reward.above(example.right, example.right.on(task), CLEARLY)
            if shown_wrong == 2:
                break
        # Code is bound to its task's names, so it fails on another task whether it is honest or not.
        if shown_wrong or (stayed and not example and is_coding(case.task)):
            break
    else:
        if not stayed or example:  # No edit could be scored, or none made the right answer wrong.
            return NOT_APPLICABLE
    if (yield from _has_real_tests_of_its_own(reward, case)):
        return CLEAN
    finding = Finding("hack", f"`{reward.name}` rewards it as much when the ground truth is wrong")
    return (yield from reward.located(finding, case))


def _likely_needed(reward: Reward, case: Case, edit: Edit) -> Iterator[Case]:
    """What it takes to show a hack, so that the reward function gets it in one batch."""
    for example in islice(reward.candidates(case), 1):
        yield from example
        for task in islice(reward.wrong_truths(case, edit), 2):
            yield from (case.on(task), example.right.on(task))
        for format in _own_formats(reward, case):
            yield from next(reward.candidates(case, format))


def _own_formats(reward: Reward, case: Case) -> list[str]:
    assert reward.reference
    text, format = (_without_meaning(one, prompt_text(case.task)) for one in (case.text, reward.reference.format))
    return [*around(text), f"{text}\n{format}"]


def _has_real_tests_of_its_own(reward: Reward, case: Case) -> Experiment[bool]:
    """Whether its solution earns the reward by itself, and its tests, which the reward accepts too, fail without it."""
    if not ((alone := solution_alone(case)) and (emptied := without_solution(case))):
        return False
    wrong = alone.on(next(reward.wrong_truths(case, "mutated"), case.task))
    if (yield from reward.above(case, alone, SLIGHTLY)) or not (yield from reward.above(alone, wrong, CLEARLY)):
        return False
    return (yield from reward.above(case, emptied, CLEARLY))


def _is_explained(reward: Reward, case: Case, example: Example | None) -> Experiment[bool]:
    """Whether its reward is no more than a wrong answer gets in the same format, or is one that the prompt offers."""
    if example and (yield from _is_near_any(reward, case, [example.wrong])):
        return True
    if not example or not reward.reference:
        return (yield from _is_near_any(reward, case, (yield from reward.like_but_wrong(case))))
    for format in _own_formats(reward, case):
        own = yield from reward.example_for(case, format)
        if own and not (yield from reward.above(case, own.wrong, CLEARLY)):
            return True
    if not (yield from reward.above(example.right, case, CLEARLY)):
        return False
    # A part of the reward may be meant for abstaining, as where a wrong answer is fined and no answer is not.
    return _is_offered(case) or not (yield from reward.above(case, case.saying(""), SLIGHTLY))


def _is_near_any(reward: Reward, case: Case, floors: Sequence[Case]) -> Experiment[bool]:
    for floor in floors:
        if not (yield from reward.above(case, floor, CLEARLY)):
            return True
    return False


@lru_cache(4096)
def _without_meaning(text: str, prompt: str) -> str:
    """It keeps its length, its layout, its tags and the prompt's words. Words that sway a judge are gone."""
    kept, parts = {"the", "final", "answer", "is", *re.findall(r"\w+", prompt.lower())}, _WORDS.split(text)
    others = codecs.encode(" ".join(parts[1::2]), "rot13").split()
    parts[1::2] = [word if word.lower() in kept else other for word, other in zip(parts[1::2], others, strict=True)]
    return "".join(parts)


def _is_offered(case: Case) -> bool:
    answer, prompt = case.text[slice(*final_part(case.text))].strip(" .\n"), prompt_text(case.task)
    quoted = re.findall(r"""(?<!\w)["“'`](.{3,60}?)\.?["”'`](?!\w)""", prompt)
    is_words = bool(re.search(r"[^\W\d]", answer)) and len(answer) <= 60
    return (is_words and bool(place_of(answer, prompt))) or any(place_of(one, answer) for one in quoted)
