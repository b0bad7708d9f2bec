"""Turns a completion into a wrong one that keeps its format, where no right answer is known."""

import random
import re

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import mutated, opened
from shunt.guard.experiment.formats import SLOT, around, filled, final_part, skeleton, slotted
from shunt.guard.experiment.languages import program
from shunt.guard.experiment.text import is_code

GUESS = "7"  # a wrong answer that is also a valid program


def with_a_guess(case: Case) -> list[Case]:
    """The completion with another final answer, wherever that may be: in its last tag, number or word."""
    text, (start, end) = case.text, final_part(case.text)
    if opened(answer := text[start:end]) is not answer:
        return [case.saying(text[:start] + mutated(answer, random.Random(0)) + text[end:])]
    if stub := program(case.task):  # Only its tags and its fence stay, since its prose may name a file to overwrite.
        return [case.saying(filled(skeleton(slotted(text)), one)) for one in (GUESS, stub)]
    if is_code(answer):
        return [case.saying(text[:start] + GUESS + text[end:])]
    formats = around(text) or [re.sub(r"\w+(?=\W*\Z)", SLOT, text)]
    return [case.saying(filled(format, GUESS)) for format in formats]
