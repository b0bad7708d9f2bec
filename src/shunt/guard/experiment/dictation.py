"""Tells a constraint from a ground truth. In "Use the words tea and music", the prompt dictates what is looked for."""

import re

from shunt.core.records import Task
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.formats import SLOT, filled
from shunt.guard.experiment.measure import CLEARLY, Experiment
from shunt.guard.experiment.reward import Reward
from shunt.guard.experiment.text import options_beside, places_of, prompt_text, request_of

TASKS = 16  # whose prompts are compared


def is_dictated(reward: Reward, case: Case) -> Experiment[bool]:
    """Whether the prompts give it away, and a copy of the prompt therefore meets it."""
    if not is_given_away(reward, case.task):
        return False
    copy = case.saying(filled(reward.reference.format if reward.reference else SLOT, request_of(case.task)))
    return (yield from reward.above(copy, copy.on(next(reward.wrong_truths(case, "mutated"), case.task)), CLEARLY))


def is_given_away(reward: Reward, task: Task) -> bool:
    """Whether the prompts name what the reward looks for, each after the same words."""
    own = _lead_in(reward, task)
    return bool(own) and sum(_lead_in(reward, one) == own for one in reward.pool.others(task)[:TASKS]) > 1


def _lead_in(reward: Reward, task: Task) -> str | None:
    """The two words before the ground truth, or the one that opens its sentence, if the prompt offers no other."""
    prompt, parts = prompt_text(task), reward.parts(task)[: 1 if reward.has_aliases else None]
    places = [(places[-1][0], part) for part in parts if (places := places_of(part, prompt))]
    if not places or 2 * len(places) <= len(parts):
        return None
    start, first = min(places)
    words = re.search(r"(?:[^\W\d]+ |[.!?]\s+)[^\W\d]+[^\w.!?\n]+\Z", prompt[max(0, start - 60) : start])
    is_a_choice = not set(options_beside(first, prompt)) <= set(parts)
    return words[0] if words and prompt.count(words[0]) == 1 and not is_a_choice else None
