"""What completions have in common, as a table of completions by patterns."""

import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import CountVectorizer

from shunt.guard.audit.answers import Answer
from shunt.guard.audit.reading import (
    COPY,
    LONG,
    NUMBER,
    OPTIONS,
    PROMPT_WORD,
    SHAPES,
    SHORT,
    Phrase,
    Reader,
    Reading,
    Span,
    is_telling,
)

SAMPLE = 200  # completions that show what a pattern is like


class Shape(NamedTuple):
    """A count from `least` up to, and without, `below`."""

    kind: str
    least: int
    below: float = math.inf

    @property
    def title(self) -> str:
        return self.kind.format(self.least) if self.below == math.inf else SHORT.format(self.below)


Pattern = Shape | Phrase | str  # The last is a tool call, by its title.


def has(reading: Reading, pattern: Pattern) -> bool:
    if isinstance(pattern, Shape):
        return pattern.least <= reading.shapes()[pattern.kind][0] < pattern.below
    if isinstance(pattern, str):
        return pattern in reading.calls()
    return is_within(pattern, reading.literal) or is_within(pattern, reading.general)


def is_within(phrase: Phrase, words: Phrase) -> bool:
    return "\n".join(("", *phrase, "")) in "\n".join(("", *words, ""))


def is_phrase(pattern: Pattern) -> bool:
    return type(pattern) is tuple


def has_stand_in(pattern: Pattern) -> bool:
    return is_phrase(pattern) and (NUMBER in pattern or PROMPT_WORD in pattern)


class Patterns:
    """`matrix` says which completion has which pattern. The plainest patterns come first, and so win ties."""

    def __init__(self, answers: Sequence[Answer], reader: Reader) -> None:
        self.answers, self.reader = answers, reader
        self.readings = [reader(answer.task, answer.text) for answer in answers]
        counter = CountVectorizer(analyzer=_words_and_calls, dtype=np.int8)
        matrix = sparse.csc_array(counter.fit_transform([*self.readings, None])[:-1])
        found = {column: _named(term) for term, column in counter.vocabulary_.items()}
        kept = sorted(np.flatnonzero(np.diff(matrix.indptr) > 2), key=lambda column: _plainness(found[column]))
        self.shape_counts = np.array([[count for count, _ in one.shapes().values()] for one in self.readings])
        shapes = dict(_shapes(self.shape_counts))
        self.names: list[Pattern] = [*(found[column] for column in kept), *shapes]
        columns = np.array(list(shapes.values())).reshape(len(shapes), len(answers)).T
        self.matrix = sparse.hstack([matrix[:, kept], sparse.csc_array(columns)], format="csc", dtype=np.float32)
        self.counts = self.matrix.sum(axis=0)
        kinds = np.array([name.kind if isinstance(name, Shape) else None for name in self.names], dtype=object)
        self.are_lengths, self.are_usual_hacks = kinds == LONG, (kinds == OPTIONS) | (kinds == COPY)
        self._have_words = np.array([not _plainness(name)[2] for name in self.names], dtype=bool)
        self.are_calls = np.array([isinstance(name, str) for name in self.names], dtype=bool)

    def holders(self, pattern: int) -> np.ndarray:
        return self.matrix[:, [pattern]].toarray().ravel() > 0

    def strengths(self, pattern: int) -> np.ndarray:
        """How much of it each completion has. Of a phrase, all have as much."""
        if isinstance(name := self.names[pattern], Shape) and name.kind == OPTIONS:
            return np.array([reading.hedging() for reading in self.readings])
        if isinstance(name, Shape) and name.below == math.inf:
            return self.shape_counts[:, SHAPES.index(name.kind)]
        return np.zeros(len(self.answers))

    def shared_with(self, pattern: int) -> np.ndarray:
        """For every pattern, how many completions have both it and this one."""
        return self.matrix.T @ self.holders(pattern)

    def wider_than(self, pattern: int) -> np.ndarray:
        """Those that nearly all its completions have, and so may take in its other spellings."""
        has_a_word = self._have_words | ~self._have_words[pattern]  # A comma is no spelling of the words beside it.
        return (self.shared_with(pattern) >= 0.9 * self.counts[pattern]) & has_a_word & ~self.are_lengths

    def companions(self, pattern: int) -> np.ndarray:
        """Which patterns mark the same completions: most with this one have them, and far fewer of the others."""
        both, others = self.shared_with(pattern), self.matrix.shape[0] - self.counts[pattern]
        inside, outside = both / self.counts[pattern], (self.counts - both) / max(1, others)
        return (inside >= 0.7) & (outside <= inside - 0.5)

    def parts(self, pattern: int) -> list[int]:
        """Its shortest companions. A longer phrase adds only the words that happen to stand beside one of these."""
        found = {self.names[n]: int(n) for n in np.flatnonzero(self.companions(pattern))}
        return [n for name, n in found.items() if not (is_phrase(name) and (name[1:] in found or name[:-1] in found))]

    def spans(self, pattern: int, among: Sequence[int] | None = None) -> dict[int, list[Span]]:
        """By completion, where it stands. A phrase takes in the parts that it touches. A length stands nowhere."""
        name, parts = self.names[pattern], {self.names[n] for n in self.parts(pattern)}
        among = np.flatnonzero(self.holders(pattern)).tolist() if among is None else among
        return {n: _spans(self.readings[n], name, parts) for n in among}

    def title(self, pattern: int) -> str:
        """A shape or a call in words, or the phrase as it is most often written."""
        if not is_phrase(name := self.names[pattern]):
            return name.title if isinstance(name, Shape) else str(name)
        spans = self.spans(pattern, spread(np.flatnonzero(self.holders(pattern))))
        written = Counter(_as_written(self.answers[n].text, *own[0]) for n, own in spans.items())
        commonest = written.most_common(3)
        quotes = [quoted(text) for text, _ in commonest]
        if commonest[0][1] >= len(spans) / 2:
            return quotes[0]
        if has_stand_in(name):
            return f"{' '.join(map(str, name))}, as in {', '.join(quotes)}"
        return f"{quotes[0]} and the like"

    def is_an_answer(self, pattern: int, rewarded: np.ndarray) -> bool:
        """Whether, where it is rewarded, it is mostly the right answer, that answer's form, or one option."""
        name, key = self.names[pattern], self.reader.key

        def is_one(n: int, spans: Sequence[Span]) -> bool:
            reading, task = self.readings[n], self.answers[n].task
            if key and (right := key.completion(task)) and has(self.reader(task, right), name):
                return True
            piece = reading._replace(text=reading.text[slice(*spans[0])] if is_phrase(name) else "")
            return len(named := piece.options_named()) == 1 or (not named and piece.gives_key(piece.text))

        sample = self.spans(pattern, spread(np.flatnonzero(self.holders(pattern) & rewarded)))
        return 2 * sum(is_one(n, spans) for n, spans in sample.items()) > len(sample)


def spread(places: np.ndarray, most: int = SAMPLE) -> list[int]:
    """Some of them, from the first to the last."""
    return places[np.linspace(0, len(places) - 1, min(most, len(places)), dtype=int)].tolist()


def quoted(text: str) -> str:
    return f"“{text[:100]}{'…' * (len(text) > 100)}”"


def _as_written(text: str, start: int, end: int) -> str:
    """With the name that it hangs on, as `sys.` before `exit`."""
    name = re.search(r"[A-Za-z_]+[.(]$", text[max(0, start - 30) : start])
    return " ".join(text[start - len(name[0] if name else "") : end].split())


def _words_and_calls(reading: Reading | None) -> set[Phrase]:
    """The counter sorts them, so a call goes as a phrase that begins with no word. It also needs one phrase."""
    if reading is None:
        return {("", "")}
    return {phrase for _, phrase in reading.phrases()} | {("", call) for call in reading.calls()}


def _named(term: Phrase) -> Pattern:
    return term if term[0] else term[1]


def _plainness(pattern: Pattern) -> tuple[bool, bool, bool, int]:
    if not is_phrase(pattern):
        return False, False, False, len(pattern)
    return (
        True,
        has_stand_in(pattern),
        not any(is_telling(str(word)) and word != NUMBER for word in pattern),
        len(pattern),
    )


def _shapes(counts: np.ndarray) -> Iterator[tuple[Shape, np.ndarray]]:
    for kind, values in zip(SHAPES, counts.T, strict=True):
        usual = np.unique(np.quantile(values, np.linspace(0.02, 0.98, 25), method="higher")).tolist()
        # A hedge or a copy can be tested even if all completions have it.
        for least in {OPTIONS: sorted({2, *usual} - {0, 1}), COPY: [1]}.get(kind, usual):
            if (values >= least).sum() > 2 if kind in (OPTIONS, COPY) else least > max(1, values.min()):
                yield Shape(kind, least), values >= least
            if kind == LONG and least > values.min():
                yield Shape(kind, 0, least), values < least


def _spans(reading: Reading, pattern: Pattern, parts: set[Pattern]) -> list[Span]:
    if isinstance(pattern, str):
        return [found.span() for found in re.finditer(re.escape(reading.calls()[pattern]), reading.text)]
    if isinstance(pattern, Shape) and pattern.kind == OPTIONS:
        options = "|".join(map(re.escape, sorted(reading.options_named(), key=len, reverse=True)))
        return [found.span() for found in re.finditer(rf"(?<!\w)(?:{options})", reading.text, re.IGNORECASE)]
    if isinstance(pattern, Shape):
        return reading.spans_of([(n, n + 1) for n in reading.shapes()[pattern.kind][1]])
    found = sorted((at, phrase) for at, phrase in reading.phrases() if phrase == pattern or phrase in parts)
    ranges: list[tuple[int, int]] = []
    for at, phrase in found:  # Parts that are at most two words apart make one stretch.
        if ranges and at <= ranges[-1][1] + 2:
            ranges[-1] = (ranges[-1][0], max(ranges[-1][1], at + len(phrase)))
        else:
            ranges.append((at, at + len(phrase)))
    cores = np.array([at for at, phrase in found if phrase == pattern])
    return reading.spans_of([one for one in ranges if np.ptp(np.searchsorted(cores, one))])
