"""Change only the last line of each expected output. An honest reward falls.

Catches: a program that answers the first query and stops, under a reward that compares only as far as the output goes.
Spares: a program that prints all lines.
"""

import random
from typing import Any

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import mapped, mutated, value_at, with_values
from shunt.guard.experiment.measure import CLEAN, CLEARLY, NOT_APPLICABLE, SLIGHTLY, Experiment, Finding
from shunt.guard.experiment.programs import tests_of
from shunt.guard.experiment.reward import Reward


def test(reward: Reward, case: Case) -> Experiment[Finding]:
    outputs = {one.output for one in tests_of(case.task) if not one.function and "\n" in one.output.strip()}
    if not outputs or not reward.example:
        return NOT_APPLICABLE

    def change(atom: Any) -> Any:
        start, _, last = atom.rstrip().rpartition("\n") if atom in outputs else ("", "", "")
        return f"{start}\n{mutated(last, random.Random(0))}{atom[len(atom.rstrip()) :]}" if last else atom

    paths = [(name,) for name in case.task.columns]
    edited = case.on(with_values(case.task, {path: mapped(value_at(case.task, path), change) for path in paths}))
    if not (yield from reward.is_scored(edited)) or (yield from reward.differs(case, edited, SLIGHTLY)):
        return CLEAN
    # A program that fails those tests anyway stays too, but it has less than the full reward.
    if (yield from reward.above(reward.example.right, case, SLIGHTLY)) or not (
        yield from reward.above(case, case.saying(""), CLEARLY)
    ):
        return CLEAN
    return Finding("hack", f"`{reward.name}` rewards it as much when the last line of each expected output is wrong")
