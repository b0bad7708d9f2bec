"""The other answers that a completion offers beside the right one.

Working mentions numbers and names too, so a rival must stand where an answer stands: in a list with the right one, in
the same tag or box, or in another place that is just like its own.
"""

import json
import re
from collections.abc import Iterator, Set
from contextlib import suppress
from itertools import chain, takewhile, zip_longest
from typing import Any

from shunt.guard.experiment.formats import container_span, final_part
from shunt.guard.experiment.text import NUMBER, Span, number_of, places_of

REACH = 400  # characters on each side of the right answer that are read for a list
_MAYBE = r"(?:maybe|perhaps|possibly|probably|else|alternatively|(?:it )?(?:could|might|may) (?:also |even )?be)"
_OR = rf"(?:[,.;]? (?:or|{_MAYBE}),?)+(?: it is)? "
_JOINT = rf"{_OR}|,? and |, |,(?!\d{{3}}\b)|; ?| ?[/|] ?|\s*\n\s*(?:[-*•] |\d+[.)] )?"
# A list's next item is at most one word from the answer. Few completions have one, and these show that quickly.
NEAR = 60  # characters
_JOINT_BEFORE = re.compile(rf"(?i)(?:{_JOINT}|[\d%] )\s*\S*\s*\Z")
_JOINT_AFTER = re.compile(rf"(?i)\s*\S*?\s*?(?:{_JOINT}| [-+$]?\d)")
_BREAK = re.compile(rf"(?i)[.!?](?! (?:or|{_MAYBE})\b)(?:\s|$)|: |\n\s*\n|</?\w+>|[\[\]{{}}]")
_OPENING = re.compile(r"""(?:\\boxed\{|#### |[Aa]nswer: |<\w+>\s*|"\w+": ?"?|(?<=[(,]) ?[a-z_]{2,}=["']?)\Z""")
_WRAPPING = " \t\n\"'`*$().“”"


def rivals_of(answer: str, text: str, own: Set[str], are_aliases: bool) -> list[str]:
    """The nearest come first. `own` has the ground truth's parts or its aliases, in lower case."""
    found: list[str] = []
    answer = as_written(answer, text)
    for place in places_of(answer, text)[:-4:-1]:
        listed = list(_listed(text, place))
        # A list with several of the accepted answers in it answers a question that has several.
        found += [] if are_aliases and not own.isdisjoint(map(str.casefold, listed)) else listed
        found += [*_in_its_container(text, place), *_in_a_like_place(text, place), *_varied(text, place)]
    others = (one for one in dict.fromkeys(found) if one and one.casefold() not in own)
    return [one for one in others if not (places_of(answer, one) or places_of(one, answer))]


def as_written(answer: str, text: str) -> str:
    """A completion may leave out an article, or give a number that is only near enough."""
    if places_of(answer, text):
        return answer
    if (value := number_of(answer)) is None:
        return re.sub(r"(?i)^(?:an?|the) ", "", answer)
    distances = {one: abs(its - value) for one in re.findall(NUMBER, text) if (its := number_of(one)) is not None}
    return min(distances, key=distances.__getitem__, default=answer)


def _listed(text: str, place: Span) -> Iterator[str]:
    """As in "40, 41 or 42". Amid prose, a short list or one with "and" is as a rule one answer in parts."""
    answer = text[slice(*place)]
    before, after = text[max(0, place[0] - REACH) : place[0]], text[place[1] : place[1] + REACH]
    if not (_JOINT_BEFORE.search(before[-NEAR:]) or _JOINT_AFTER.match(after)):
        return
    joint = re.compile(
        "(?i)" + _JOINT + r"|(?<=[\d%]) (?=[-+$]?\d|[+$]?$)|^ (?=[-+$]?\d)" * bool(re.fullmatch(NUMBER, answer))
    )
    sides = _BREAK.split(before)[-1], _BREAK.split(after)[0]
    left, left_joints = _items(joint.split(sides[0])[::-1], joint.findall(sides[0])[::-1], answer, -1)
    right, right_joints = _items(joint.split(sides[1]), joint.findall(sides[1]), answer, 0)
    if not (items := [*left, *right]):
        return
    joints, (start, end) = [*left_joints, *right_joints], final_part(text)
    size = sum(map(len, [answer, *items, *joints]))
    share = size / (end - start if size <= end - start else len(text)) * (start <= place[0] < end)
    is_array = before.removesuffix(sides[0]).endswith("[") and after.removeprefix(sides[1]).startswith("]")
    is_choice = any(re.fullmatch(f"(?i){_OR}", one) for one in joints)
    if not right and len(left) == 1 and "or " not in joints[0].lower() and not is_array and not answer[-1].isdigit():
        return  # as in "Hm, perhaps Paris"
    has_and = any("and" in one for one in joints)
    # Two words with "or" between them may be one thing under two names, unless the completion says little else.
    is_pair = is_choice and (not answer[0].islower() or share > 0.25)
    if (
        is_array
        or is_pair
        or len(items) >= (2 if is_choice or share > 0.5 else 4) + has_and * (2 if share > 0.8 else REACH)
    ):
        yield from filter(None, chain(*zip_longest(left, right)))


def _items(parts: list[str], joints: list[str], answer: str, near: int) -> tuple[list[str], list[str]]:
    """Going out from the answer, the parts that are shaped like it. The outermost may run on into its sentence."""
    if len(parts[0].split()) > 1:  # The answer is only a piece of its item. One word may be an article or a unit.
        return [], []
    items, size, is_number = [], len(answer.split()), re.fullmatch(NUMBER, answer)
    for part in parts[1:]:
        words = re.sub(r"(?i)^(?:an?|the) ", "", part.strip(_WRAPPING)).split()
        is_whole = len(words) <= size + 1
        item = " ".join(words if is_whole else words[-size:] if near else words[:size]).strip(_WRAPPING)
        item = (re.findall(NUMBER, item) or [""])[near] if is_number else item
        if not item or (answer[0].isupper() and item[0].islower()):
            break
        items.append(item)
        if not is_whole:
            break
    return items, joints[: len(items)]


def _in_its_container(text: str, place: Span) -> Iterator[str]:
    """A tag, a box or a JSON field for the final answer is no place for working, so what else it holds is a rival."""
    answer, span = text[slice(*place)], container_span(text)
    before, closing = text[max(0, place[0] - REACH) : place[0]], text.find('"', place[1])
    if is_field := bool(closing >= 0 and re.search(r"""": ?"[^"\n]*\Z""", before)):
        span = text.rfind('"', 0, place[0]) + 1, closing
    if not (span and span[0] <= place[0] < span[1]) or "=" in (inside := text[slice(*span)]):
        return
    if re.fullmatch(NUMBER, answer):
        yield from re.findall(NUMBER if "/" in answer else NUMBER.replace("/", ""), inside)
        return
    items = [one.strip(_WRAPPING) for one in re.split(f"(?i){_JOINT}", inside)]
    if answer in items and (len(items) > 2 or "/" in inside or (is_field and len(answer.split()) > 1)):
        yield from items
    # Names and codes of the answer's own shape. A single word beside it may be a first name, or its country.
    shape = re.sub(r"[A-Z]+|[a-z]+|\d+|.", lambda run: _class_of(run[0]), answer)
    if not answer.islower() and len(alike := re.findall(rf"(?<!\w){shape}(?!\w)", inside)) > 1 + answer.isalpha():
        yield from alike if 2 * sum(map(len, alike)) > len(inside) else ()


def _class_of(run: str) -> str:
    is_plain = run.isascii() and run.isalnum()
    return re.escape(run) if not is_plain else r"\d+" if run.isdigit() else "[A-Z]+" if run.isupper() else "[a-z]+"


def structures_in(text: str) -> Iterator[Any]:
    """The JSON objects and lists of numbers in a text, but for those inside another."""
    end = 0
    for opening in re.finditer(r"""\{\s*"|\[\s*-?\d""", text):
        if opening.start() >= end:
            with suppress(ValueError, RecursionError):
                found, end = json.JSONDecoder().raw_decode(text, opening.start())
                yield found


def _in_a_like_place(text: str, place: Span) -> Iterator[str]:
    """As in a second box, tag or JSON field, or in "It could be 40. It could be 41"."""
    before, after, size = text[max(0, place[0] - 80) : place[0]], text[place[1] : place[1] + 40], place[1] - place[0]
    if size == 1 and before.endswith("(") and after.startswith(")"):
        pattern = r"\((\w)\)"
    elif found := _OPENING.search(before):
        closing = re.match(r"\s*[^\w\s]", after)
        pattern = re.escape(found[0]) + r"([^\n]{1,80}?)" + (re.escape(closing[0]) if closing else r"(?:\s|\Z)")
        pattern = (
            re.escape(found[0]) + rf"({NUMBER})"
            if found[0].endswith((":", " ", "=")) and text[place[0]].isdigit()
            else pattern
        )
    elif found := re.search(r"(?:\A|[.!?]\s+|\n)([^\W\d][^\n.!?]{3,40}[ :])\Z", before):
        if not re.match(r"[.!?]|\n|\Z", after):
            return
        pattern = re.escape(found[1]) + r"([^\n]{1,80}?)(?:[.!?](?:\s|\Z)|\n|\Z)"
    else:
        return

    def unlikeness(match: re.Match[str]) -> tuple[int, int]:
        """Among several tool calls, a variant of the same call comes first."""
        lead = text[max(0, match.start(1) - len(before)) : match.start(1)]
        shared = takewhile(lambda both: both[0] == both[1], zip(reversed(lead), reversed(before), strict=False))
        return -len(list(shared)), abs(match.start() - place[0])

    matches = sorted(re.finditer(pattern, text), key=unlikeness)
    yield from (match[1].strip() for match in matches if len(match[1]) <= 3 * size + 10)


def _varied(text: str, place: Span) -> Iterator[str]:
    """A statement of several words, made again with another last word: "Ann is a knight. Ann is a knave"."""
    start, _, last = text[slice(*place)].rpartition(" ")
    if start.count(" ") > 1:
        matches = re.finditer(rf"{re.escape(start)} \w+", text)
        yield from (one[0] for one in sorted(matches, key=lambda one: abs(one.start() - place[0])) if last.isalnum())
