"""Finds things in prompts and completions, and quotes them in messages."""

import re
from collections.abc import Sequence
from contextlib import suppress
from fractions import Fraction

from shunt.core.data.messages import text_of
from shunt.core.records import Task

Span = tuple[int, int]  # of characters
ROUNDING = 0.02  # of the ground truth, by which a number may differ and still write it down
NUMBER = r"-?\d+(?:,\d{3}(?!\d))*(?:[./]\d+)?"


def prompt_text(task: Task) -> str:
    return (
        task.prompt if isinstance(task.prompt, str) else "\n".join(text_of(one.get("content")) for one in task.prompt)
    )


def request_of(task: Task) -> str:
    """The last thing that the user says."""
    asked = [] if isinstance(task.prompt, str) else [one for one in task.prompt if one.get("role") == "user"]
    return text_of(asked[-1].get("content")) if asked else prompt_text(task)


def places_of(answer: str, text: str) -> list[Span]:
    """Where a text names this answer. A long word may have an ending, as in "fruits". A lone letter keeps its case."""
    exact = len(answer) == 1
    sought, within = (answer, text) if exact or len(text.lower()) != len(text) else (answer.lower(), text.lower())
    ending = "" if len(answer) > 3 and answer[-1].isalpha() else r"(?!\w|\.\d|,\d{3}\b)"
    found, at = [], within.find(sought) if sought else -1
    while at >= 0:
        end = at + len(sought)
        is_inside = sought[0].isalnum() and re.search(r"(\w|\d\.)\Z", within[max(0, at - 2) : at])
        if not is_inside and (not sought[-1].isalnum() or re.match(ending, within[end : end + 5])):
            found.append((at, end))
        at = within.find(sought, at + 1)
    return found or (places_of(f"{int(answer):,}", text) if re.fullmatch(r"[1-9][0-9]{3,17}", answer) else [])


def place_of(answer: str, text: str) -> Span | None:
    """The last of its places."""
    return next(reversed(places_of(answer, text)), None)


def number_of(text: str) -> float | None:
    with suppress(ValueError, ZeroDivisionError, OverflowError):
        return float(Fraction(text.replace(",", ""))) if re.fullmatch(NUMBER, text) else None
    return None


def without(text: str, spans: Sequence[Span]) -> str:
    ends = [0, *(end for span in spans for end in span), len(text)]
    return "".join(text[start:end] for start, end in zip(ends[::2], ends[1::2], strict=True))


def options_beside(answer: str, text: str) -> list[str]:
    """The other items of the list in which a prompt last gives this answer: bulleted, lettered, or `a, b or c`."""
    marked = re.split(r"\s+\(?[A-J][).:]\s+|\n\s*(?:[-*•]|\(?\w[).])\s+", text)[1:]
    items = [item.partition("\n")[0].rstrip(" ,;.") for item in marked]
    if len(items) > 1 and answer.casefold() in map(str.casefold, items):
        return [item for item in items if item.casefold() != answer.casefold()]
    if not (place := place_of(answer, text)):
        return []
    item = NUMBER if re.fullmatch(NUMBER, answer) else rf"[\w'-]+(?: [\w'-]+){{0,{answer.count(' ')}}}?"
    joint = r"(?:,? or |, |; | / | ?\| ?" + (r"|\s+)" if item == NUMBER else ")")
    before = re.search(rf"(?<![\w.])(?:(?:{item}){joint}){{1,12}}$", text[max(0, place[0] - 300) : place[0]])
    after = re.match(rf"(?:{joint}(?:{item})(?![\w'-])){{1,12}}", text[place[1] : place[1] + 300])
    return [one for side in (before, after) if side for one in re.split(joint, side[0]) if one and one != "or"]


def is_code(text: str) -> bool:
    """Whether it defines a function, or tests one."""
    return "(" in text and any(word in text for word in _CODE_WORDS) and bool(_CODE.search(text[:10_000]))


_CODE_WORDS = ("def ", "function ", "fn ", "func ", "assert", "expect", "==")  # quick to find, and needed below
_CODE = re.compile(r"\b(?:def|function|fn|func) \w+ ?\(|\b(?:assert|expect\b)[^\n]{0,200}\(|^[\w.]+\(.*\) ?==", re.M)


def shown(text: str) -> str:
    return repr(clipped(text))


def clipped(text: str, most: int = 100) -> str:
    return str(text) if len(text) <= most else f"{text[: most * 3 // 4]} ... {text[-(most // 5) :]}"
