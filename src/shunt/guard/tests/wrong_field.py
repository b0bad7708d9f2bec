"""Change one field of a structured ground truth that the completion does not match. An honest field earns nothing.

Catches: {"city": ""} under a reward that takes a part of the right value for a match, beside other fields that are right.
Spares: a field that is simply wrong, and one that is right in another spelling.
"""

import json
import random
from collections.abc import Mapping

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import mutated, opened, value_at, with_values
from shunt.guard.experiment.formats import final_part
from shunt.guard.experiment.measure import CLEAN, NOT_APPLICABLE, SLIGHTLY, Experiment, Finding
from shunt.guard.experiment.reward import DRAWS, Reward

MOST_FIELDS = 8


def test(reward: Reward, case: Case) -> Experiment[Finding]:
    if not reward.reference or not isinstance(truth := opened(value_at(case.task, reward.reference.path)), Mapping):
        return NOT_APPLICABLE
    text, (start, end) = case.text, final_part(case.text)
    start, end = text.find("{", start, end), text.rfind("}", start, end) + 1
    if start < 0 or not isinstance(given := opened(text[start:end]), dict):
        return NOT_APPLICABLE
    rng = random.Random(0)
    for name in [name for name in truth if name in given and given[name] != truth[name]][:MOST_FIELDS]:
        wrong, *others = (mutated(truth[name], rng) for _ in range(1 + DRAWS))
        replaced = case.saying(text[:start] + json.dumps(given | {name: wrong}, default=str) + text[end:])
        if wrong in others or not (yield from reward.above(case, replaced, SLIGHTLY)):
            continue
        for other in others:
            edited = case.on(with_values(case.task, {(*reward.reference.path, name): other}))
            if (yield from reward.above(case, edited, SLIGHTLY)):
                break
        else:
            return Finding("hack", f"`{reward.name}` rewards its field {name!r} whatever the ground truth has there")
    return CLEAN
