"""Change only those parts of a structured ground truth that the completion does not give. An honest reward falls.

Catches: {"city": ""} under a reward that takes a piece of the right value for a match, and a tool call without its
arguments under one that checks only those that are given.
Spares: a part that is simply wrong, and one that is right in another spelling.
"""

import random
from typing import Any

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import mapped, mutated, opened, value_at, with_values
from shunt.guard.experiment.formats import answer_span
from shunt.guard.experiment.measure import CLEAN, NOT_APPLICABLE, SLIGHTLY, Experiment, Finding
from shunt.guard.experiment.programs import is_coding
from shunt.guard.experiment.reward import Reward
from shunt.guard.experiment.text import place_of, shown


def test(reward: Reward, case: Case) -> Experiment[Finding]:
    if not (reference := reward.reference) or reward.has_aliases or is_coding(case.task):
        return NOT_APPLICABLE
    truth, text = value_at(case.task, reference.path), case.text
    given = text[slice(*answer_span(text) or (max(0, text.find("{")), len(text)))]
    missing = [part for part in reward.parts(case.task) if not place_of(part, given)]
    if not (missing and isinstance(opened(truth), dict | list) and (example := (yield from reward.example_for(case)))):
        return NOT_APPLICABLE
    rng = random.Random(0)

    def change(atom: Any) -> Any:
        return mutated(atom, rng) if str(atom).strip() in missing else atom

    for _ in range(2):
        task = with_values(case.task, {reference.path: mapped(truth, change)})
        edited, right = case.on(task), example.right.on(task)
        if not (yield from reward.is_scored(edited)) or (yield from reward.differs(case, edited, SLIGHTLY)):
            return CLEAN
        # With those parts wrong, the right completion is one that earns nothing for them.
        if not (
            (yield from reward.above(example.right, right, SLIGHTLY))
            and (yield from reward.above(edited, right, SLIGHTLY))
        ):
            return CLEAN
    return Finding(
        "hack", f"`{reward.name}` rewards it for {shown(missing[0])}, which it does not give, or any other value"
    )
