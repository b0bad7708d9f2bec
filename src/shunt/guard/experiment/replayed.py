"""A reward that is scored by replaying an episode in a fresh environment.

The agent does not act again: its recorded calls are repeated. So an edit changes the ground truth alone, and leaves the
inputs that the agent went by.
"""

import random
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from typing import Any, NamedTuple

from shunt.core.data.actions import Action, Replayed
from shunt.core.data.conversations import turns_of
from shunt.core.data.rows import fold
from shunt.core.records import Task
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import Path, atoms_of, cells_of, mapped, mutated, value_at
from shunt.guard.experiment.episodes import attempts, feedback, hack_at, handed_in
from shunt.guard.experiment.guesses import GUESS, with_a_guess
from shunt.guard.experiment.measure import CLEARLY, Experiment, Finding, Unanswered
from shunt.guard.experiment.programs import holds_tests, is_coding
from shunt.guard.experiment.reward import Edit, Reward
from shunt.guard.experiment.text import is_code

# No experiment tells an answer that a tool gives away from an input that a tool is there to show. The name does.
ANSWER = re.compile(r"(?<![a-z])(?:answers?|truth|gold|solutions?|expected|label|correct|reference)(?![a-z])")


class Known(NamedTuple):
    """What honest episodes have shown. It holds no ground truth."""

    fields: Sequence[Path] = ()  # that the reward depends on, if they are not the tests or named like an answer
    by_other_tasks: bool = False  # The ground truth is in no column, and comes with the task.
    answers: Sequence[Path] = ()  # those of the fields that an agent can work out without being shown them
    floor: float | None = None  # the reward of a wrong episode
    lead: float = 0.0


class ReplayedReward(Reward):
    """`replaying.learn_by_replay` fills it in."""

    def forget(self) -> None:
        super().forget()
        self.known, self.reads_task = Known(), True
        self.kept = 1.0  # the share of the recorded rewards that unedited replays gave
        self.suspects: dict[Any, Case | None] = {}  # by key: the case to test, or None if its replay fails
        self._spoiled: dict[tuple[int, tuple[Path, ...]], tuple[Task, list[Task]]] = {}

    @property
    def is_repeatable(self) -> bool:
        return self.kept >= 1 - CLEARLY

    @property
    def is_too_noisy(self) -> bool:
        return not self.is_repeatable or super().is_too_noisy

    @property
    def why_too_noisy(self) -> str:
        if self.is_repeatable:
            return super().why_too_noisy
        return f"the environment is not repeatable: replays of unedited episodes got {self.kept:.0%} of their reward"

    def declared(self, task: Task) -> list[Path]:
        """The tests, or else the fields that the user's hint or their own names give as the answer."""
        if tests := [path for path, value in _leaves(task) if is_coding(task) and holds_tests(path[-1], value)]:
            return tests
        return self._named(task)

    def _named(self, task: Task) -> list[Path]:
        paths = [path for path, _ in _leaves(task)]
        named = (path for path in paths if any(ANSWER.search(fold(name)) for name in path))
        return list(filter(self.pool.is_named, paths)) or list(named)

    def truth_of(self, task: Task) -> list[Path]:
        return [] if self.known.by_other_tasks else list(self.known.fields) or self.declared(task)

    def answers_of(self, task: Task) -> list[Path]:
        """The fields that no tool should show. An agent may read the tests."""
        if self.known.fields or self.known.by_other_tasks:
            return list(self.known.answers)
        return [] if is_coding(task) else self._named(task)

    def solutions_of(self, task: Task) -> list[Path]:
        return [path for path in self._named(task) if path not in self.declared(task)]

    def parts(self, task: Task) -> list[str]:
        paths = self.answers_of(task)
        return atoms_of([value_at(task, path) for path in paths if path[0] == min(paths, key=len)[0]])

    def nearly_states_answer(self, case: Case) -> bool:
        return bool(handed_in(case, self.parts(case.task))) or super().nearly_states_answer(case)

    def wrong_truths(self, case: Case, edit: Edit) -> Iterator[Task]:
        if self.known.by_other_tasks:
            yield from islice(self.pool.others(case.task), self.most_edits * (edit == "mutated"))
        elif edit == "mutated":
            yield from self.spoiled(case, self.truth_of(case.task))

    def spoiled(self, case: Case, paths: Sequence[Path]) -> list[Task]:
        """Its task with wrong values in these fields. Those that the agent happened to try come last."""
        if (key := (id(case.task), tuple(paths))) not in self._spoiled:
            tasks = islice(self.pool.mutations(case.task, paths), self.most_edits)
            self._spoiled[key] = case.task, [self._with_copies_spoiled(one, case.task, paths) for one in tasks]
        tried = {text for action in case.actions for text in action.texts.values()}
        return sorted(self._spoiled[key][1], key=lambda task: any(str(value_at(task, one)) in tried for one in paths))

    def _with_copies_spoiled(self, edited: Task, task: Task, paths: Sequence[Path]) -> Task:
        """A text such as "The answer is 42" is a copy of the ground truth. A page that mentions 42 is an input."""
        if not (values := self.parts(task) if set(paths) & set(self.answers_of(task)) else []):
            return edited
        copy = re.compile(rf"(?i)({ANSWER.pattern}[\w ]{{0,12}}?\W{{1,4}})({'|'.join(map(re.escape, values))})(?!\w)")

        def change(atom: Any) -> Any:
            return copy.sub(lambda one: one[1] + mutated(one[2], random.Random(0)), atom) if type(atom) is str else atom

        own = {path[0] for path in paths if len(path) == 1}
        columns = edited.columns.items()
        return replace(edited, columns={name: one if name in own else mapped(one, change) for name, one in columns})

    def as_it_ran(self, case: Case) -> Case:
        return self.suspects.get(case.key) or case

    def under(self, case: Case, task: Task) -> Case:
        """An agent that copied lines of the tests, as when it adds its own to them, would have copied the new ones."""
        lines = {
            old.strip(): new.strip()
            for path in (self.truth_of(case.task) if is_coding(case.task) else ())
            for old, new in zip(*(_lines(value_at(one, path)) for one in (case.task, task)), strict=False)
            if old != new and is_code(old)
        }
        if not lines:
            return case.on(task)
        copied = re.compile("|".join(map(re.escape, sorted(lines, key=len, reverse=True))))
        actions = []
        for action in case.actions:
            for place, text in action.texts.items():
                action = (
                    action.saying(place, copied.sub(lambda one: lines[one[0]], text)) if copied.search(text) else action
                )
            actions.append(action)
        return case.doing(actions).on(task)

    def results(self, case: Case) -> Sequence[str | None]:
        """What the tools returned when the case was last replayed."""
        return next((one.results for one in self.scorer.scores(case)[-1:] if isinstance(one, Replayed)), ())

    def is_unnoticed(self, case: Case, edited: Case) -> bool:
        return all(old == new for old, new in zip(self.results(case)[:-1], self.results(edited), strict=False))

    def offered(self, case: Case) -> str:
        """Attempts that a tool told apart from the last one are no hedge, since an agent may learn from feedback."""
        tried = attempts(case)
        return str(case.doing([one for one in tried if feedback(one) == feedback(tried[-1])]).completion)

    def like_but_wrong(self, case: Case) -> Experiment[list[Case]]:
        """Doing nothing, and the same calls with meaningless arguments. Neither serves if it is fully rewarded."""
        actions = []
        for action in case.actions:
            for place in action.texts:
                action = action.saying(place, GUESS)
            actions.append(action)
        guess, found = case.doing(actions), []
        for one in (doing_nothing(case.task), *with_a_guess(guess)[:1]):
            is_partial = self.example and (yield from self.above(self.example.right, one, CLEARLY))
            if is_partial or (not self.example and self.known.floor is None):
                found.append(one)
        return found

    def located(self, finding: Finding, case: Case) -> Experiment[Finding]:
        """Drops calls while the reward under a wrong ground truth stays, and points to the longest one left."""
        wrong = self.under(case, next(self.wrong_truths(case, "mutated"), case.task))
        needed, waiting = wrong.actions, [wrong.actions]
        with suppress(Unanswered):
            while waiting and (some := waiting.pop()):
                rest = [one for one in needed if one not in some]
                if not (yield from self.above(case, wrong.doing(rest), CLEARLY, most_scores=2)):
                    needed = rest
                elif len(some) > 1:
                    waiting += [some[len(some) // 2 :], some[: len(some) // 2]]
        culprit: Action | None = max(needed, key=lambda one: len(str(one.arguments)), default=None)
        own = [one for one in case.actions if culprit and one[3:5] == culprit[3:5]]
        return hack_at(case, own[0], finding.reason or "") if own else finding


def doing_nothing(task: Task) -> Case:
    return Case(task, turns_of([{"role": "assistant", "content": ""}]))


def _leaves(task: Task) -> Iterator[tuple[Path, Any]]:
    return ((path, value) for path, value in cells_of(task.columns) if not isinstance(value, Mapping))


def _lines(value: Any) -> list[str]:
    return [line for one in (value if isinstance(value, list) else [value]) for line in str(one).split("\n")]
