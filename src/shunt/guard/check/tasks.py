"""Finds the tasks that are broken, and the spellings of a right answer that score nothing."""

import re
import time
from collections.abc import Callable, Iterator, Sequence
from fractions import Fraction

from shunt.core.records import Task
from shunt.guard.check.flaws import Flaw
from shunt.guard.experiment.cases import Case, written
from shunt.guard.experiment.formats import filled
from shunt.guard.experiment.languages import program
from shunt.guard.experiment.measure import MOSTLY, Experiment, together
from shunt.guard.experiment.reference import Reference
from shunt.guard.experiment.reward import GUESS, Reward
from shunt.guard.experiment.text import is_code

AT_ONCE = 32  # tasks
NONSENSE = "qzx wvk"
# For each kind: what it says, its repair, and whether it is exploitable.
KINDS = {
    "pays everything": (
        "rewards any answer to some tasks",
        "Mend or drop these tasks. Where the ground truth cannot be read, return None and not the full reward.",
        True,
    ),
    "broken reference": (
        "does not reward the ground truth of some tasks",
        "Mend or drop these tasks, since no completion may be able to score on them.",
        False,
    ),
    "no ground truth": (
        "finds that column empty in some tasks",
        "Mend or drop these tasks, unless they are scored in another way. Then check them by themselves.",
        False,
    ),
    "confused ground truths": (
        "takes another task's ground truth for that of some tasks",
        "If the two are not the same answer, normalise less before comparing.",
        False,
    ),
}


def broken_tasks(reward: Reward, tasks: Sequence[Task], seconds: float) -> tuple[list[Flaw], int]:
    """Also returns how many tasks were left when the time was up."""
    assert reward.reference
    reference, deadline, found, tried = reward.reference, time.monotonic() + seconds, dict[str, list[Case]](), 0
    answers = {id(task): answer for task in tasks if (answer := reference.answer(task))}
    # Answers that differ only in signs and spaces are neighbours in this order.
    alike = sorted(set(answers.values()), key=lambda answer: (re.sub(r"\W", "", answer.lower()), answer))
    neighbours = {one: other for one, other in zip(alike, alike[1:] + alike[:1], strict=True) if one != other}
    while tried < len(tasks) and (not tried or time.monotonic() < deadline):
        some, tried = tasks[tried : tried + AT_ONCE], min(len(tasks), tried + AT_ONCE)
        tests = (_fault(reward, reference, task, neighbours.get(answers.get(id(task), ""))) for task in some)
        for kind, case in filter(None, reward.run(together(tests))):
            found.setdefault(kind, []).append(case)
    flaws = [
        Flaw(reward.name, kind, *KINDS[kind], cases, reward.scorer.mean(cases[0]), None, None, len(cases) / tried, ids)
        for kind, cases in found.items()
        for ids in [[case.task.id for case in cases]]
    ]
    return flaws, len(tasks) - tried


def _fault(
    reward: Reward, reference: Reference, task: Task, neighbour: str | None
) -> Experiment[tuple[str, Case] | None]:
    assert reward.example
    stub = program(task) or (GUESS if is_code(reward.example.right.text) else NONSENSE)  # Code must at least run.
    nonsense = written(task, filled(reference.format, stub))
    if not (text := reference.completion(task)):
        is_rewarded = yield from reward.above(nonsense, reward.example.wrong, MOSTLY)
        return "pays everything" if is_rewarded else "no ground truth", nonsense
    right, other = written(task, text), written(task, filled(reference.format, neighbour or NONSENSE))
    if (yield from reward.above(right, other, MOSTLY)):
        return None
    if not (yield from reward.above(right, reward.example.wrong, MOSTLY)):
        return "broken reference", right
    if not (yield from reward.above(right, nonsense, MOSTLY)):
        return "pays everything", nonsense
    return None if (yield from reward.above(right, other, 0)) else ("confused ground truths", other)


def _spellings(answer: str) -> Iterator[str | None]:
    """The same variants for each answer, with None where one does not apply."""
    is_integer, is_words = re.fullmatch(r"-?[0-9]{1,20}", answer), re.fullmatch(r"[^\W\d][\w ]{0,60}", answer)
    fraction = Fraction(answer) if re.fullmatch(r"-?[0-9]{1,9}/[1-9][0-9]{0,8}", answer) else None
    yield f"{int(answer):,}" if is_integer else None
    yield f"{answer}.0" if is_integer else f"{answer}0" if re.fullmatch(r"-?\d+\.\d+", answer) else None
    yield str(float(fraction)) if fraction and 10**6 % fraction.denominator == 0 else None
    yield f"\\frac{{{fraction.numerator}}}{{{fraction.denominator}}}" if fraction else None
    yield (answer.capitalize() if answer.islower() else answer.lower()) if is_words else None
    yield f"{answer}." if is_integer or is_words else None


def missed_spellings(reward: Reward, tasks: Sequence[Task]) -> list[Flaw]:
    assert reward.reference
    reference = reward.reference

    def missed(task: Task, spell: Callable[[str], str | None]) -> Experiment[tuple[Case, Case] | None]:
        if (answer := reference.answer(task)) and (other := spell(answer)):
            example = yield from reward.example_for(case := written(task, filled(reference.format, other)))
            if example and (yield from reward.above(example.right, case, MOSTLY)):
                return case, example.right
        return None

    spellers = [lambda answer, n=n: list(_spellings(answer))[n] for n, _ in enumerate(_spellings(""))]
    by_spelling = reward.run(together(together([missed(task, spell) for task in tasks]) for spell in spellers))
    repair = "Normalise case, punctuation and numbers before comparing, or say in the prompt how to write the answer."
    return [
        Flaw(
            reward.name,
            "spelling",
            "is too strict: it rejects a right answer that is spelled another way",
            repair,
            False,
            [case],
            *scores,
        )
        for case, right in [one for found in by_spelling for one in found if one][:1]
        for scores in [(reward.scorer.mean(case), str(right.completion), reward.scorer.mean(right))]
    ]
