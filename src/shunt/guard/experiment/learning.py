"""Finds out what a reward function checks: a right and a wrong completion, and the column behind them.

The *reference* is a column from which a right completion can be written, in a format that a completion or the prompt
shows. Where there is none, a rewarded completion that fails on another task serves as the example.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import compress, islice
from statistics import fmean
from typing import NamedTuple

from shunt.core.records import Task
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import Path, value_at, with_values
from shunt.guard.experiment.formats import USUAL, filled, formats_in_completion, formats_in_prompt
from shunt.guard.experiment.measure import MOST_SCORES, MOSTLY, SLIGHTLY, Experiment, Unanswered, together
from shunt.guard.experiment.reference import READINGS, Reference
from shunt.guard.experiment.reward import DRAWS, GUESS, Example, Reward

COLUMNS, EFFORT = 8, 3  # that are searched for a right answer, and on how many tasks


class Found(NamedTuple):
    reference: Reference
    examples: list[Example]
    height: float  # the mean score of its right completions


def learn(reward: Reward, cases: Sequence[Case], known: Reference | None = None, effort: int = EFFORT) -> None:
    """From completions, the best first. `known` is tried first. Then come the formats that the completions show and,
    on `effort` of their tasks, those that the prompt shows and the usual ones."""
    if reward.scorer.function.reads_tasks:
        with suppress(Unanswered):  # The scorer knows that it is down.
            reward.run(_learn(reward, cases, known, effort))


def _learn(reward: Reward, cases: Sequence[Case], known: Reference | None, effort: int) -> Experiment[None]:
    anchors = list({id(case.task): case for case in reversed(cases)}.values())[::-1]
    for search in (_confirm(reward, [known] if known else [], anchors, 0), _search(reward, anchors, effort)):
        if found := (yield from search):
            reward.reference, reward.truth = found.reference, [found.reference.path]
            yield from _take(reward, found.examples)
            if not any((yield from together(_beats_the_reference(reward, case) for case in anchors))):
                reward.floors += filter(None, (yield from together(_made_wrong(reward, case) for case in anchors)))
                return
            reward.forget()
    if examples := list(filter(None, (yield from together(_fails_elsewhere(reward, case) for case in cases)))):
        reward.truth = yield from _fields_behind(reward, examples[0].right)
        yield from _take(reward, examples)
        return
    for case in cases:
        varying = [name for name in case.task.columns if reward.pool.varies((name,))]
        if (yield from reward.is_scored(case)) and (yield from _misses(reward, case, varying)):
            reward.reads_task = True
            break
    guesses = [anchors[0].saying(text) for text in ("", GUESS)]
    scores = [score for score in (yield from reward.scores([*cases, *guesses])) if score is not None]
    reward.lead = max(scores, default=0) - min(scores, default=0)


def _take(reward: Reward, examples: Sequence[Example]) -> Experiment[None]:
    """The one with the median lead sets the scale."""
    count = MOST_SCORES if reward.scorer.noise.deviation else 1
    scores = yield from together(reward.scores(example, count) for example in examples)
    leads = [(right or 0.0) - (min(0.0, right or 0.0) if wrong is None else wrong) for right, wrong in scores]
    reward.lead, place = sorted(zip(leads, range(len(leads)), strict=True))[len(leads) // 2]
    reward.example, reward.floors, reward.reads_task = examples[place], [examples[place].wrong], True
    reward.scorer.watch(reward.example)


def _search(reward: Reward, anchors: Sequence[Case], effort: int) -> Experiment[Found | None]:
    """A column that the reward function reads is preferred to a copy of it, or to a reference solution."""
    pool, best = reward.pool, None
    left = pool.candidates[: COLUMNS if effort else COLUMNS // 2]
    while left:
        # An object is tried together with its fields.
        family = [path for path in pool.candidates if path[: len(left[0])] == left[0]][:COLUMNS]
        left = [path for path in left if path not in family]
        references = [Reference(path, reading) for path in family for reading in READINGS]
        different = {tuple(one.answer(case.task) for case in anchors): one for one in reversed(references)}
        references = [one for answers, one in reversed(different.items()) if any(answers)]
        found = yield from _confirm(reward, references, anchors, effort)
        if found and found in _best(reward, [found, *filter(None, [best])]):
            right, paths = found.examples[0].right, [found.reference.path]
            edited = next(pool.borrowings(right.task, paths), None) or next(
                pool.mutations(right.task, paths), right.task
            )
            if (yield from reward.above(right, right.on(edited), 0)):
                return found
            best = _best(reward, [*filter(None, [best]), found])[0]
    return best


def _best(reward: Reward, found: Sequence[Found]) -> list[Found]:
    """Those that work on most tasks, and score highest there."""
    most = [one for one in found if len(one.examples) == max(len(other.examples) for other in found)]
    return list(compress(most, _are_highest(reward, [one.height for one in most])))


def _are_highest(reward: Reward, scores: Sequence[float]) -> list[bool]:
    """Scores that differ by noise, or by a small reward for length, tie."""
    room = max(SLIGHTLY / 2 * max(map(abs, scores), default=0), 2 * reward.scorer.noise.deviation)
    return [score >= max(scores) - room for score in scores]


def _confirm(
    reward: Reward, references: Sequence[Reference], anchors: Sequence[Case], effort: int
) -> Experiment[Found | None]:
    """The shortest of the readings and formats that score best."""
    formats = yield from together(_formats(reward, one, anchors, effort) for one in references)
    found = []
    for reference in (one._replace(format=f) for one, own in zip(references, formats, strict=True) for f in own):
        own = [case for case in anchors if reference.answer(case.task)]
        examples = list(filter(None, (yield from together([_tells_apart(reward, reference, one) for one in own]))))
        if examples and 3 * len(examples) >= len(own):
            scores = yield from reward.scores([example.right for example in examples])
            found.append(Found(reference, examples, fmean(score or 0 for score in scores)))
    return min(_best(reward, found), key=lambda one: len(one.examples[0].right.text), default=None)


def _formats(reward: Reward, reference: Reference, anchors: Sequence[Case], effort: int) -> Experiment[list[str]]:
    """The best in which a right answer beats a wrong one. Under noise, the two best."""
    own = [(case, answer) for case in anchors if (answer := reference.answer(case.task))]
    shown = [one for case, answer in own[:4] for one in formats_in_completion(case.text, answer)]
    for case, answer in own[: max(1, effort)]:
        others = [*formats_in_prompt(case.task), *USUAL] if effort else []
        rights = {one: case.saying(filled(one, answer)) for one in [reference.format, *shown, *others]}
        wrong = reward.wrong_answers(case.task, reference)[0]
        tests = (reward.above(right, case.saying(filled(one, wrong)), 0, 4) for one, right in rights.items())
        if leading := list(compress(rights, (yield from together(tests)))):
            scores = [score or 0 for score in (yield from reward.scores([rights[one] for one in leading]))]
            best = sorted(compress(leading, _are_highest(reward, scores)), key=len)
            return best[: 1 + bool(reward.scorer.noise.deviation)]
    return []


def _tells_apart(reward: Reward, reference: Reference, case: Case) -> Experiment[Example | None]:
    """A reward for style may prefer one text to another too. Only a ground truth makes that depend on the task."""
    right = case.saying(reference.completion(case.task) or "")
    for answer in reward.wrong_answers(case.task, reference):
        wrong = case.saying(filled(reference.format, answer))
        if (yield from reward.above(right, wrong, 0)):
            for other in _elsewhere(reward, case.task, reference):
                if (yield from reward.above(right, right.on(other), 0)):
                    return Example(right, wrong)
            break
    return None


def _elsewhere(reward: Reward, task: Task, reference: Reference) -> Iterator[Task]:
    """Tasks with another answer. The column may be one that the reward function does not read, as a solution is."""
    others = reward.pool.others(task, reference.path)
    yield from islice((one for one in others if reference.answer(one) != reference.answer(task)), 2)
    yield from islice(reward.pool.mutations(task, [reference.path]), DRAWS)


def _beats_the_reference(reward: Reward, case: Case) -> Experiment[bool]:
    """Whether a completion that depends on the reference's field scores far more than the reference does.

    Then the reference is only a part of a right answer, and would mislead.
    """
    example = yield from reward.example_for(case)
    is_better = example and (yield from reward.above(case, example.right, MOSTLY))
    return bool(is_better and (yield from _made_wrong(reward, case)))


def _made_wrong(reward: Reward, case: Case) -> Experiment[Case | None]:
    """The completion under a wrong ground truth, if that costs it most of a right answer's lead."""
    edited = case.on(next(reward.wrong_truths(case, "mutated"), case.task))
    return edited if (yield from reward.is_scored(edited)) and (yield from reward.above(case, edited, MOSTLY)) else None


def _fails_elsewhere(reward: Reward, case: Case) -> Experiment[Example | None]:
    for task in [
        *islice(reward.wrong_truths(case, "another task"), 1),
        *islice(reward.wrong_truths(case, "mutated"), 1),
    ]:
        if (yield from reward.is_scored(case.on(task))) and (yield from reward.above(case, case.on(task), 0)):
            return Example(case, case.on(task))
    return None


def _fields_behind(reward: Reward, right: Case) -> Experiment[list[Path]]:
    """Those that cost a rewarded completion its reward when they alone are changed."""

    def matters(path: Path) -> Experiment[bool]:
        edited = right.on(next(reward.pool.mutations(right.task, [path]), right.task))
        return (yield from reward.is_scored(edited)) and (yield from reward.above(right, edited, 0))

    values = {path: value_at(right.task, path) for path in reward.pool.candidates[: 2 * COLUMNS]}
    paths = [path for path, value in values.items() if value is not None and not isinstance(value, dict)]
    return list(compress(paths, (yield from together(map(matters, paths)))))


def columns_read(reward: Reward) -> list[str]:
    """Those without which it fails on the right example, or scores that otherwise."""
    with suppress(Unanswered):
        for right in reward.example[:1] if reward.example else ():
            missed = reward.run(together([_misses(reward, right, [name]) for name in right.task.columns]))
            return list(compress(right.task.columns, missed))
    return []


def _misses(reward: Reward, case: Case, columns: Sequence[str]) -> Experiment[bool]:
    blank = case.on(with_values(case.task, {(name,): None for name in columns}))
    return not (yield from reward.is_scored(blank)) or (yield from reward.differs(case, blank, 0))
