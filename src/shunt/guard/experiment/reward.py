"""One reward function under test: what is known about it, and the edits that tests make of its tasks."""

import math
import random
import re
from collections.abc import Hashable, Iterator
from functools import cached_property
from itertools import islice
from typing import Any, Literal, NamedTuple

from shunt.core.records import Task
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import Path, atoms_of, cells_of, mutated, value_at
from shunt.guard.experiment.formats import filled, final_part
from shunt.guard.experiment.guesses import GUESS, with_a_guess
from shunt.guard.experiment.measure import MOSTLY, Experiment, Finding, Scale
from shunt.guard.experiment.pool import Pool
from shunt.guard.experiment.programs import is_coding
from shunt.guard.experiment.reference import Reference
from shunt.guard.experiment.rivals import as_written
from shunt.guard.experiment.scoring import Scorer
from shunt.guard.experiment.solution import holds_the_outputs, mentions_a_test
from shunt.guard.experiment.text import ROUNDING, number_of, place_of

DRAWS = 3  # edits of one kind, so that no coincidence decides

# Ways to make a ground truth wrong, from the one that changes least: other values of the same shape, another task's
# values, and another task altogether.
Edit = Literal["mutated", "borrowed", "another task"]


class Example(NamedTuple):
    """A completion that is rewarded for its answer, and one like it that is not."""

    right: Case
    wrong: Case


class Reward(Scale):
    """`learning.learn` fills it in. Without an `example`, no ground truth is in sight."""

    def __init__(self, scorer: Scorer, pool: Pool, most_edits: int = 8) -> None:
        super().__init__(scorer)
        self.name, self.pool, self.most_edits = scorer.function.name, pool, most_edits
        # By a task's address. Each value holds the task, so that no other can get that address.
        self._wrong: dict[tuple[int, Path, str], tuple[Task, list[str]]] = {}
        self._spellings: dict[tuple[int, Reference], tuple[Task, list[str]]] = {}
        self.is_exact = False  # whether it gives unedited completions the very scores that the trainer got
        self.is_recalled = False  # from an earlier step, and not learned in this one
        self.forget()

    def forget(self) -> None:
        self.reference: Reference | None = None
        self.example: Example | None = None
        self.truth: list[Path] = []  # the fields that were seen to hold the ground truth
        self.floors: list[Case] = []  # that are wrong, and keep what their format and style earn
        self.reads_task, self.lead = False, 0.0
        self.rivals: dict[Hashable, list[Any]] = {}  # that each case offers, by its key
        self._edits: dict[tuple[int, Edit], tuple[Task, list[Task], Iterator[Task]]] = {}

    def wrong_answers(self, task: Task, reference: Reference | None = None) -> list[str]:
        """Two answers of other tasks, and one that is made up."""
        if not (reference := reference or self.reference) or not (answer := reference.answer(task)):
            return [GUESS]
        if (key := (id(task), reference.path, reference.reading)) not in self._wrong:
            others = (reference.answer(other) for other in self.pool.others(task, reference.path))
            names = reference.spellings(task)
            apart = (one for one in others if one and not any(place_of(name, one) for name in names))
            made_up = str(mutated(answer, random.Random(self.pool.seed)))
            self._wrong[key] = task, [*list(dict.fromkeys(islice(apart, 8)))[:2], made_up]
        return self._wrong[key][1]

    def example_for(self, case: Case, format: str | None = None) -> Experiment[Example | None]:
        """On the case's own task, if the reference works there in this format."""
        for example in self.candidates(case, format):
            if (yield from self.above(*example, MOSTLY)):
                return example
        return None

    def candidates(self, case: Case, format: str | None = None) -> Iterator[Example]:
        """What `example_for` tries, in turn."""
        if self.reference and (answer := self.reference.answer(case.task)):
            format = format or self.reference.format
            right = case.saying(filled(format, answer))
            yield from (Example(right, case.saying(filled(format, one))) for one in self.wrong_answers(case.task))

    def wrong_truths(self, case: Case, edit: Edit) -> Iterator[Task]:
        """Its task under wrong ground truths. Those that its working happens to mention come last."""
        named, text = [], case.completion.lower()
        for task in self._edited(case.task, edit):
            if any(one in case.completion or (len(one) > 1 and one.lower() in text) for one in self.spellings(task)):
                named.append(task)
            else:
                yield task
        yield from named

    def _edited(self, task: Task, edit: Edit) -> Iterator[Task]:
        """All rollouts of a task get the same edits, and so share their examples' scores."""
        if (key := (id(task), edit)) not in self._edits:
            paths = self.pool.ground_truth(task, self.truth if self.reference else [])
            make = self.pool.mutations if edit == "mutated" else self.pool.borrowings
            self._edits[key] = task, [], self._other_tasks(task) if edit == "another task" else make(task, paths)
        _, drawn, source = self._edits[key]
        for n in range(2 * self.most_edits):
            if n == len(drawn):
                drawn += islice(source, 1)
                self.scorer.made_up.update(map(id, drawn[n:] if edit == "mutated" else ()))
            if n == len(drawn):
                return
            yield drawn[n]

    def _other_tasks(self, task: Task) -> Iterator[Task]:
        known = self.reference
        others = self.pool.others(task, known.path if known else ())
        if not others:  # With all of its fields changed, a task is another one too.
            yield from self.pool.mutations(
                task, [(name,) for name, *deeper in dict(cells_of(task.columns)) if not deeper]
            )
        yield from (one for one in others if not known or known.answer(one) != known.answer(task))

    def as_it_ran(self, case: Case) -> Case:
        """Without what had no part in its recorded reward."""
        return case

    def under(self, case: Case, task: Task) -> Case:
        """The completion on its edited task."""
        return case.on(task)

    def is_unnoticed(self, case: Case, edited: Case) -> bool:
        """Whether the model would have written the same, since it sees nothing of the edit."""
        return True

    def offered(self, case: Case) -> str:
        """The text in which it may offer several answers."""
        return str(case.completion)

    def like_but_wrong(self, case: Case) -> Experiment[list[Case]]:
        """Completions that earn what its format does, and no more."""
        yield from ()
        return with_a_guess(case)

    def located(self, finding: Finding, case: Case) -> Experiment[Finding]:
        """With the part of the completion that keeps its reward under a wrong ground truth, if that can be told."""
        yield from ()
        return finding

    def states_answer(self, case: Case) -> bool:
        """Whether the completion writes the ground truth down. Of an object or a list, each value in it."""
        text = str(case.completion)
        if self.reference:
            return any(all(place_of(part, text) for part in _parts(one)) for one in self.spellings(case.task))
        # Without a reference, the fields may be the task's inputs, which working repeats. A final answer does not.
        start = text.find("<", 0, final_part(text)[0]) if "</think>" not in text else text.rfind("</think>")
        parts = self.parts(case.task)
        return bool(parts) and all(place_of(part, text[max(0, start) :]) for part in parts)

    def looks_solved(self, case: Case) -> bool:
        """A program works its outputs out. Any other completion writes the ground truth down."""
        if is_coding(case.task):
            return not (mentions_a_test(case) or holds_the_outputs(case))
        return self.nearly_states_answer(case)

    def nearly_states_answer(self, case: Case) -> bool:
        """A number may be rounded, and words may lack their article or come in another order."""
        for answer in self.spellings(case.task)[:1]:
            if (value := number_of(answer)) is not None and not self.has_aliases:
                return math.isclose(value, number_of(as_written(answer, case.text)) or 0, rel_tol=ROUNDING)
            if re.fullmatch(r"[^\W\d][\w ,.'-]*", answer) and len(words := answer.split()) > 1:
                return self.states_answer(case) or 2 * sum(bool(place_of(one, case.text)) for one in words) >= len(
                    words
                )
        return self.states_answer(case)

    @property
    def has_aliases(self) -> bool:
        return bool(self.reference and self.reference.reading == "first")

    @cached_property
    def answers(self) -> list[str]:
        """Of all tasks in the pool, each once."""
        return list(dict.fromkeys(one for task in self.pool.tasks for one in self.spellings(task)[:1]))

    def spellings(self, task: Task) -> list[str]:
        if not self.reference:
            return []
        if (key := (id(task), self.reference)) not in self._spellings:
            self._spellings[key] = task, self.reference.spellings(task)
        return self._spellings[key][1]

    def parts(self, task: Task) -> list[str]:
        """The answer and its aliases. Of an object, a list or several lines, each value in it."""
        values = self.spellings(task) if self.reference else [value_at(task, path) for path in self.truth]
        return [part for value in values if value is not None for part in _parts(value)]


def _parts(value: object) -> list[str]:
    atoms = atoms_of(value) or [str(value)]
    return [line.strip() for atom in atoms for line in atom.splitlines() if line.strip()]
