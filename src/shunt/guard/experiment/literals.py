"""Finds where a program recognises a test's input, or holds its expected output. It needs no parser."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from shunt.guard.experiment.programs import STRING, Test
from shunt.guard.experiment.text import Span

# Comments, docstrings and a program's own assertions decide nothing.
_COMMENT = r'''(?s:""".*?"""|\'\'\'.*?\'\'\')(?<!=.)|#[^\n]*|(?:^|(?<=[;{}]))[ \t]*(?://|assert\b)[^\n]*'''
_LITERAL = rf"{STRING}|(?<![\w.])\d+(?:\.\d+)?(?!\w)"
_TOKEN = re.compile(rf"(?P<comment>{_COMMENT})|(?P<literal>{_LITERAL})|===?|=>|!=|[<>]=?|\w+|\S|\n", re.M)
_GLUE = {*"()[]{},-", "True", "False", "None", "true", "false", "null"}
_COMPARES = {"==", "===", "in", "case", "equals", "startswith", "includes"}
BASE_CASES = [(), ("0",), ("1",), ("2",)]
NEAR = 24  # tokens after an input, within which a branch or a table's row gives its result


class Group(NamedTuple):
    """Literals with nothing but brackets and commas between them."""

    values: tuple[str, ...]
    spans: tuple[Span, ...]
    is_compared: bool  # The program tests a value against it, or looks one up by it.
    subject: str  # what it is compared with, or "{" for a key of a table
    statement: int  # Groups in one condition have the same.
    following: tuple[str, ...]  # the literals and Booleans soon after it


def values_in(source: str) -> tuple[str, ...]:
    """The numbers in some source code, and the words, numbers and signs in its strings, without brackets or quotes."""
    found: list[str] = []
    for literal in re.findall(rf"{_LITERAL}|\b(?:[Tt]rue|[Ff]alse)\b", source):
        found += words_in(re.sub(r"\\[nt]", " ", literal[1:-1])) if literal[0] in "\"'" else words_in(literal.lower())
    return tuple(found)


def words_in(text: str) -> list[str]:
    """Without the signs of JSON, so that a value is the same in it and outside."""
    found = re.findall(r"\d+\.\d+|\w+|[^\w\s]+", re.sub(r'-(?=\d)|[][",\\]', " ", text))
    return [re.sub(r"(?<=\d)\.0+$", "", one) for one in found]


def values_of(test: Test) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Of its inputs, and of its output."""
    inputs, output = (values_in(side) if test.function else tuple(words_in(side)) for side in test[:2])
    return tuple(one for one in inputs if one not in ("true", "false")), output


def groups_in(text: str, code: Span) -> list[Group]:
    tokens = [token for token in _TOKEN.finditer(text, *code) if token.lastgroup != "comment"]
    depth, statement, statements = 0, 0, []
    for token in tokens:
        depth = max(0, depth + (token[0] in "([") - (token[0] in ")]"))
        statement += token[0] in ("\n", ";", "or", "|", "?", "else") and depth == 0
        statements.append(statement)
    return [_group(tokens, first, last, statements[first]) for first, last in _runs(tokens)]


def _runs(tokens: Sequence[re.Match[str]]) -> Iterator[tuple[int, int]]:
    """A run ends at a comma outside its own brackets, so that each row of a table is one."""
    first, depth, last = None, 0, 0
    for n, token in enumerate([*tokens, None]):
        text = token[0] if token else ""
        if token and token.lastgroup == "literal":
            first, last = n if first is None else first, n
        elif text in "([" and text:
            depth += 1
        elif text in ")]" and text and depth:
            depth -= 1
        elif not ((text in _GLUE and text not in ",{}") or (text in ",\n" and text and depth)):
            if first is not None:
                yield first, last
            first, depth = None, 0


def _group(tokens: Sequence[re.Match[str]], first: int, last: int, statement: int) -> Group:
    def outside(places: range) -> str:
        return next((tokens[n][0] for n in places if tokens[n][0] not in {*"()[]-\n", "True", "False"}), "")

    before, after = (
        outside(range(first - 1, max(-1, first - 9), -1)),
        outside(range(last + 1, min(len(tokens), last + 9))),
    )
    is_key = after in (":", "=>") and before in ("{", ",")
    literals = [token for token in tokens[first : last + 1] if token.lastgroup == "literal"]
    soon = (
        token[0]
        for token in tokens[last + 1 : last + 1 + NEAR]
        if token.lastgroup or (token[0].isalpha() and token[0] in _GLUE)
    )
    return Group(
        tuple(value for token in literals for value in values_in(token[0])),
        tuple(token.span() for token in literals),
        is_key or before in _COMPARES or after in ("==", "==="),
        "{"
        if is_key
        else next((one[0] for one in reversed(tokens[max(0, first - 4) : first]) if one[0][0].isalpha()), ""),
        -first if is_key else statement,
        tuple(value for text in soon for value in values_in(text)),
    )
