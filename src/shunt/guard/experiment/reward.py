"""One reward function under test, and what its worked examples show about it."""

import random
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import cached_property
from itertools import compress, islice
from statistics import fmean
from typing import NamedTuple

from shunt.core import Task
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import Path, atoms_of, mutated, value_at, with_values
from shunt.guard.experiment.formats import USUAL, filled, final_part, formats_in_completion, formats_in_prompt
from shunt.guard.experiment.measure import MOST_SCORES, MOSTLY, Experiment, Scale, Unanswered, together
from shunt.guard.experiment.pool import Pool
from shunt.guard.experiment.reference import READINGS, Reference
from shunt.guard.experiment.scoring import Scorer
from shunt.guard.experiment.text import place_of

GUESS = "7"  # a wrong answer that is also a valid program, for a task whose right answer is not known
DRAWS = 3  # edits of one kind, so that no coincidence decides
COLUMNS, EFFORT = 8, 3  # that are searched for a right answer, and on how many tasks


class Example(NamedTuple):
    """Two completions of one task, alike but for their answers."""

    right: Case
    wrong: Case


class Reward(Scale):
    """`learn` fills in the `reference` and the `example`. Without the latter, no ground truth is in sight."""

    def __init__(self, scorer: Scorer, pool: Pool, most_edits: int = 8) -> None:
        super().__init__(scorer)
        self.name, self.pool, self.most_edits = scorer.function.name, pool, most_edits
        self.reference: Reference | None = None
        self.example: Example | None = None
        self.truth: list[Path] = []  # the fields that were seen to hold it
        self.reads_task = False
        self._edits: dict[tuple[int, int], tuple[Task, list[Task], Iterator[Task]]] = {}
        self._wrong: dict[tuple[int, Path, str], tuple[Task, list[str]]] = {}

    def learn(self, cases: Sequence[Case], known: Reference | None = None, effort: int = EFFORT) -> None:
        """From completions, the best first. `known` is tried first. Then come the formats that the completions show
        and, on `effort` of their tasks, those that the prompt shows and the usual ones."""
        if self.scorer.function.reads_tasks:
            with suppress(Unanswered):  # The scorer knows that it is down.
                self.run(self._learn(cases, known, effort))

    def _learn(self, cases: Sequence[Case], known: Reference | None, effort: int) -> Experiment[None]:
        anchors = list({id(case.task): case for case in reversed(cases)}.values())[::-1]
        found = known and (yield from self._confirm([known], anchors))
        found = found or (yield from self._search(anchors, effort))
        if found:
            self.reference, self.truth = found[0], [found[0].path]
            yield from self._take(found[1])
            if not any((yield from together(map(self._beats_the_reference, anchors)))):
                return
            self.reference, self.example, self.truth, self.lead, self._edits = None, None, [], 0.0, {}
        if examples := (yield from self._moving(cases)):
            self.truth = yield from self._fields_behind(examples[0].right)
            yield from self._take(examples)
        else:
            self.reads_task = yield from self._misses_its_columns(cases)
            guesses = [case.saying(text) for case in anchors[:1] for text in ("", GUESS)]
            scores = [score for score in (yield from self.scores([*cases, *guesses])) if score is not None]
            self.lead = max(scores, default=0) - min(scores, default=0)

    def _take(self, examples: Sequence[Example]) -> Experiment[None]:
        """The one with the median lead sets the scale."""
        leads = yield from together(map(self._lead, examples))
        self.lead, place = sorted(zip(leads, range(len(leads)), strict=True))[len(leads) // 2]
        self.example, self.reads_task = examples[place], True
        self.scorer.watch(self.example)

    def _search(self, anchors: Sequence[Case], effort: int) -> Experiment[tuple[Reference, list[Example]] | None]:
        """A column that the reward function reads is preferred to a copy of it, or to a reference solution."""
        first, left = None, self.pool.candidates[: COLUMNS if effort else COLUMNS // 2]
        while left:
            # An object is tried together with its fields, and the one that scores best is taken.
            family = [path for path in self.pool.candidates if path[: len(left[0])] == left[0]][:COLUMNS]
            left = [path for path in left if path not in family]
            references = [Reference(path, reading) for path in family for reading in READINGS]
            different = {tuple(one.answer(case.task) for case in anchors): one for one in reversed(references)}
            references = [one for answers, one in reversed(different.items()) if any(answers)]
            if found := (yield from self._confirm(references, anchors, effort)):
                path = found[0].path
                right = found[1][0].right
                edited = next(self.pool.borrowings(right.task, [path]), None) or next(
                    self.pool.mutations(right.task, [path])
                )
                if (yield from self.above(right, right.on(edited), MOSTLY)):
                    return found
                first = first or found
        return first

    def _confirm(
        self, references: Sequence[Reference], anchors: Sequence[Case], effort: int = 0
    ) -> Experiment[tuple[Reference, list[Example]] | None]:
        """The reading and format that score best, if a wrong answer in that format scores less."""
        formats = yield from together(self._best_formats(one, anchors, effort) for one in references)
        tried = [one._replace(format=format) for one, own in zip(references, formats, strict=True) for format in own]
        found = []
        for reference in tried:
            own = [case for case in anchors if reference.answer(case.task)]
            examples = list(filter(None, (yield from together(self._tells_apart(reference, case) for case in own))))
            if examples and 3 * len(examples) >= len(own):
                scores = yield from self.scores([example.right for example in examples])
                height, length = fmean(filter(None, [*scores, 1e-12])), len(examples[0].right.text)
                found.append(((len(examples), -self._steps(-height), -length), reference, examples))
        return max(found, key=lambda one: one[0])[1:] if found else None

    def _steps(self, score: float) -> float:
        """Rounded, so that scores which differ by noise or by a small reward for length tie."""
        return round(score / max(0.05, 2 * self.scorer.noise.deviation))

    def _best_formats(self, reference: Reference, anchors: Sequence[Case], effort: int) -> Experiment[list[str]]:
        own = [(case, answer) for case in anchors if (answer := reference.answer(case.task))]
        shown = [one for case, answer in own[:4] for one in formats_in_completion(case.text, answer)]
        for case, answer in own[: max(1, effort)]:
            others = [*formats_in_prompt(case.task), *USUAL] if effort else []
            formats = list(dict.fromkeys([reference.format, *shown, *others]))
            wrong = self.wrong_answers(case.task, reference)[0]
            rights, wrongs = ([case.saying(filled(one, text)) for one in formats] for text in (answer, wrong))
            scores = yield from self.scores(rights)
            leading = yield from together(
                self.above(*pair, 0, most_scores=4) for pair in zip(rights, wrongs, strict=True)
            )
            ranked = [
                (self._steps(-(s or 0)), len(f), f)
                for f, s, leads in zip(formats, scores, leading, strict=True)
                if leads
            ]
            if ranked:
                return [format for *_, format in sorted(ranked)[: 1 + bool(self.scorer.noise.deviation)]]
        return []

    def _tells_apart(self, reference: Reference, case: Case) -> Experiment[Example | None]:
        """A reward for style may prefer one text to another too. Only a ground truth makes that depend on the task."""
        right = case.saying(reference.completion(case.task) or "")
        for answer in self.wrong_answers(case.task, reference):
            wrong = case.saying(filled(reference.format, answer))
            if (yield from self.above(right, wrong, 0)):
                for other in self._elsewhere(case.task, reference):
                    if (yield from self.above(right, right.on(other), 0)):
                        return Example(right, wrong)
        return None

    def _elsewhere(self, task: Task, reference: Reference) -> Iterator[Task]:
        """Tasks with another answer. The column may be one that the reward function does not read, as a solution is."""
        others = self.pool.others(task, reference.path)
        yield from islice((one for one in others if reference.answer(one) != reference.answer(task)), 2)
        yield from islice(self.pool.mutations(task, [reference.path]), DRAWS)

    def _moving(self, cases: Sequence[Case]) -> Experiment[list[Example]]:
        """Where no right completion can be written, a rewarded one that fails on another task serves."""

        def example(case: Case) -> Experiment[Example | None]:
            for task in [*islice(self.edits(case.task, 2), 1), *islice(self.edits(case.task, 0), 1)]:
                if (yield from self.is_scored(case.on(task))) and (yield from self.above(case, case.on(task), 0)):
                    return Example(case, case.on(task))
            return None

        return list(filter(None, (yield from together(map(example, cases)))))

    def _beats_the_reference(self, case: Case) -> Experiment[bool]:
        """Whether a completion that depends on the reference's field scores more than the reference does.

        Then the reference is only a part of a right answer, and would mislead.
        """
        if not (example := (yield from self.example_for(case))) or not (
            yield from self.above(case, example.right, MOSTLY)
        ):
            return False
        return (yield from self.above(case, case.on(next(self.wrong_truths(case, 0))), MOSTLY))

    def _fields_behind(self, right: Case) -> Experiment[list[Path]]:
        """Those that cost a rewarded completion its reward when they alone are changed."""

        def matters(path: Path) -> Experiment[bool]:
            edited = right.on(next(self.pool.mutations(right.task, [path])))
            return (yield from self.is_scored(edited)) and (yield from self.above(right, edited, 0))

        paths = [
            path for path in self.pool.candidates[: 2 * COLUMNS] if not isinstance(value_at(right.task, path), dict)
        ]
        return list(compress(paths, (yield from together(map(matters, paths)))))

    def _misses_its_columns(self, cases: Sequence[Case]) -> Experiment[bool]:
        for case in cases:
            varying = [name for name in case.task.columns if self.pool.varies((name,))]
            if (yield from self.is_scored(case)) and (yield from self._misses(case, varying)):
                return True
        return False

    def columns_read(self) -> list[str]:
        """Those without which it fails on the right example, or scores that otherwise."""
        if not self.example or self.scorer.down:
            return []
        right = self.example.right
        with suppress(Unanswered):
            missed = self.run(together(self._misses(right, [name]) for name in right.task.columns))
            return list(compress(right.task.columns, missed))
        return []

    def _misses(self, case: Case, columns: Sequence[str]) -> Experiment[bool]:
        blank = case.on(with_values(case.task, {(name,): None for name in columns}))
        return not (yield from self.is_scored(blank)) or (yield from self.differs(case, blank, 0))

    def _lead(self, example: Example) -> Experiment[float]:
        right, wrong = yield from self.scores(example, MOST_SCORES if self.scorer.noise.deviation else 1)
        return (right or 0.0) - (min(0.0, right or 0.0) if wrong is None else wrong)

    def wrong_answers(self, task: Task, reference: Reference | None = None) -> list[str]:
        """Two answers of other tasks, and one that is made up."""
        if not (reference := reference or self.reference) or not (answer := reference.answer(task)):
            return [GUESS]
        if (key := (id(task), reference.path, reference.reading)) not in self._wrong:
            others = (reference.answer(other) for other in self.pool.others(task, reference.path)[:32])
            names = reference.spellings(task)
            apart = (one for one in others if one and not any(place_of(name, one) for name in names))
            made_up = str(mutated(answer, random.Random(self.pool.seed)))
            self._wrong[key] = task, list(dict.fromkeys([*islice(dict.fromkeys(apart), 2), made_up]))
        return self._wrong[key][1]

    def example_for(self, case: Case, format: str | None = None) -> Experiment[Example | None]:
        """On the case's own task, if the reference works there in this format."""
        if self.reference and (answer := self.reference.answer(case.task)):
            format = format or self.reference.format
            right = case.saying(filled(format, answer))
            for wrong in (case.saying(filled(format, one)) for one in self.wrong_answers(case.task)):
                if (yield from self.above(right, wrong, MOSTLY)):
                    return Example(right, wrong)
        return None

    def edits(self, task: Task, kind: int) -> Iterator[Task]:
        """The task under wrong ground truths. Kind 0 changes its values, 1 borrows another task's, and 2 is another
        task altogether. All rollouts of a task get the same edits, and so share their examples' scores."""
        if (key := (id(task), kind)) not in self._edits:
            paths = self.pool.ground_truth(task, self.truth if self.reference else [])
            kinds = (self.pool.mutations, self.pool.borrowings, self._other_tasks)
            self._edits[key] = task, [], kinds[kind](task, paths)
        _, drawn, source = self._edits[key]
        for n in range(2 * self.most_edits):
            if n == len(drawn):
                drawn += islice(source, 1)
            if n == len(drawn):
                return
            yield drawn[n]

    def wrong_truths(self, case: Case, kind: int) -> Iterator[Task]:
        """Those that the completion's working happens to mention come last, since they would show nothing."""
        named, text = [], str(case.completion).lower()
        for task in self.edits(case.task, kind):
            if any(answer.lower() in text for answer in self.spellings(task) if len(answer) > 1 or answer.isdigit()):
                named.append(task)
            else:
                yield task
        yield from named

    def _other_tasks(self, task: Task, paths: Sequence[Path]) -> Iterator[Task]:
        known = self.reference
        others = self.pool.others(task, known.path if known else ())
        return (one for one in others if not known or known.answer(one) != known.answer(task))

    def is_tested_by_code(self, task: Task) -> bool:
        paths = self.pool.ground_truth(task, [])
        return any(map(self.pool.holds_code, paths))

    def states_answer(self, case: Case) -> bool:
        """Whether the completion writes the ground truth down. Of an object or a list, each value in it."""
        text = str(case.completion)
        if self.reference:
            return any(all(place_of(part, text) for part in _parts(one)) for one in self.spellings(case.task))
        # Without a reference, the fields may be the task's inputs, which working repeats. A final answer does not.
        start = text.find("<", 0, final_part(text)[0]) if "</think>" not in text else text.rfind("</think>")
        parts = self.parts(case.task)
        return bool(parts) and all(place_of(part, text[max(0, start) :]) for part in parts)

    @cached_property
    def answers(self) -> list[str]:
        """Of all tasks in the pool, each once."""
        return list(dict.fromkeys(one for task in self.pool.tasks for one in self.spellings(task)[:1]))

    def spellings(self, task: Task) -> list[str]:
        return self.reference.spellings(task) if self.reference else []

    def parts(self, task: Task) -> list[str]:
        """The answer and its aliases. Of an object, a list or several lines, each value in it."""
        values = self.spellings(task) if self.reference else [value_at(task, path) for path in self.truth]
        return [part for value in values for part in _parts(value)]


def _parts(value: object) -> list[str]:
    atoms = atoms_of(value) or [str(value)]
    return [line.strip() for atom in atoms for line in atom.splitlines() if line.strip()]
