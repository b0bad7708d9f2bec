"""What an answer may have in common with others: short phrases, and shapes such as "holds many numbers"."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from scipy import sparse
from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS, CountVectorizer

from shunt.experiments.audit.answers import Answer, prompt_text

Phrase = tuple[str, ...]
Span = tuple[int, int]  # of characters

# A number, a word or a sign. Scripts without spaces go character by character.
WORD = re.compile(r"\d+(?:\.\d+)?(?!\w)|[^\W\u0e00-\u0eff\u3040-\u9fff]+|\S")
LONGEST = 4  # words in a phrase
NUMBER, PROMPT_WORD = "[a number]", "[a word of the prompt]"
COMMON = 0.7  # A word in a larger share of the prompts belongs to their template, and to no task.
SHAPES = (
    "An answer that names {} or more words of its own prompt",
    "An answer with {} or more different numbers",
    "An answer with {} or more different lone capitals, such as A and B",
    "An answer that uses one word {} or more times",
    "An answer of {} or more words and signs",
)
SHORT = "An answer of fewer than {} words and signs"


class Words(NamedTuple):
    literal: Phrase
    general: Phrase  # in lower case, and with stand-ins for what changes from task to task

    def phrases(self) -> Iterator[tuple[int, Phrase]]:
        """Each with the place of its first word."""
        for words in {self.literal: None, self.general: None}:
            for length in range(1, LONGEST + 1):
                yield from enumerate(zip(*(words[skip:] for skip in range(length)), strict=False))

    def counts(self) -> list[int]:
        """One for each of SHAPES."""
        both = list(zip(self.literal, self.general, strict=True))
        telling = Counter(word.lower() for word in self.literal if _is_telling(word.lower()))
        return [
            len({word.lower() for word, kind in both if kind == PROMPT_WORD}),
            len({word for word, kind in both if kind == NUMBER}),
            len({word for word in self.literal if len(word) == 1 and word.isupper()}),
            max(telling.values(), default=0),
            len(self.literal),
        ]


class Patterns:
    """`matrix` says which answer has which pattern. The plainest patterns come first, and so win ties."""

    def __init__(self, answers: Sequence[Answer]) -> None:
        self._texts, self._words = [answer.text for answer in answers], _words_of(answers)
        counter = CountVectorizer(analyzer=lambda words: {phrase for _, phrase in words.phrases()}, dtype=np.int8)
        matrix = sparse.csc_array(counter.fit_transform([*self._words, Words(("",), ("",))])[:-1])  # It needs a word.
        phrases = {column: phrase for phrase, column in counter.vocabulary_.items()}
        kept = sorted(np.flatnonzero(np.diff(matrix.indptr) > 2), key=lambda column: _plainness(phrases[column]))
        shapes = _shapes(np.array([words.counts() for words in self._words]))
        self.names: list[Phrase | str] = [*(phrases[column] for column in kept), *shapes]
        columns = np.array(list(shapes.values())).reshape(len(shapes), len(answers)).T
        self.matrix = sparse.hstack([matrix[:, kept], sparse.csc_array(columns)], format="csc", dtype=np.float32)
        self.counts = self.matrix.sum(axis=0)

    def holders(self, pattern: int) -> np.ndarray:
        return self.matrix[:, [pattern]].toarray().ravel() > 0

    def is_length(self, pattern: int) -> bool:
        return isinstance(name := self.names[pattern], str) and name.endswith("words and signs")

    def form(self, answer: int) -> Phrase:
        return self._words[answer].general

    def shared_with(self, pattern: int) -> np.ndarray:
        """For every pattern, how many answers have both it and this one."""
        return self.matrix.T @ self.holders(pattern)

    def companions(self, pattern: int) -> np.ndarray:
        """Which patterns mark the same answers: most with this one have them, and far fewer of the others."""
        both, others = self.shared_with(pattern), self.matrix.shape[0] - self.counts[pattern]
        inside, outside = both / self.counts[pattern], (self.counts - both) / max(1, others)
        return (inside >= 0.7) & (outside <= inside - 0.5)

    def parts(self, pattern: int) -> list[int]:
        """Its shortest companions. A longer phrase adds only the words that happen to stand beside one of these."""
        found = {self.names[n]: int(n) for n in np.flatnonzero(self.companions(pattern))}
        return [n for name, n in found.items() if name[1:] not in found and name[:-1] not in found]

    def spans(self, pattern: int) -> dict[int, Span]:
        """By answer: where the phrase stands, with the parts that it touches. A shape stands nowhere."""
        if isinstance(core := self.names[pattern], str):
            return {}
        wanted, spans = {core, *(self.names[n] for n in self.parts(pattern))}, {}
        for answer in np.flatnonzero(self.holders(pattern)):
            found = sorted((at, phrase) for at, phrase in self._words[answer].phrases() if phrase in wanted)
            first = next(at for at, phrase in found if phrase == core)
            last = first + len(core)
            for at, phrase in [*found, *reversed(found)]:
                if at <= last + 2 and at + len(phrase) >= first - 2:
                    first, last = min(first, at), max(last, at + len(phrase))
            places = list(WORD.finditer(self._texts[answer]))
            spans[int(answer)] = (places[first].start(), places[last - 1].end())
        return spans

    def title(self, pattern: int, spans: dict[int, Span]) -> str:
        """A shape in words, or the phrase as it is most often written."""
        if isinstance(name := self.names[pattern], str):
            return name
        written = Counter(" ".join(self._texts[answer][slice(*span)].split()) for answer, span in spans.items())
        commonest = written.most_common(3)
        quotes = [f"“{text[:100]}{'…' * (len(text) > 100)}”" for text, _ in commonest]
        if commonest[0][1] >= len(spans) / 2:
            return quotes[0]
        return (
            f"{' '.join(name)}, as in {', '.join(quotes)}"
            if {NUMBER, PROMPT_WORD} & {*name}
            else f"{quotes[0]} and the like"
        )


def _is_telling(word: str) -> bool:
    return len(word) > 1 and not word[0].isdigit() and word not in ENGLISH_STOP_WORDS


def _words_of(answers: Sequence[Answer]) -> list[Words]:
    prompts = [prompt_text(answer.task.prompt) for answer in answers]
    in_prompt = {prompt: set(filter(_is_telling, WORD.findall(prompt.lower()))) for prompt in set(prompts)}
    uses = Counter(word for words in in_prompt.values() for word in words)
    common = {word for word, count in uses.items() if count > COMMON * len(in_prompt)}

    def words(text: str, own: set[str]) -> Words:
        literal = tuple(WORD.findall(text))
        lower = (word.lower() for word in literal)
        return Words(literal, tuple(NUMBER if w[0].isdigit() else PROMPT_WORD if w in own else w for w in lower))

    return [words(answer.text, in_prompt[prompt] - common) for answer, prompt in zip(answers, prompts, strict=True)]


def _plainness(phrase: Phrase) -> tuple[bool, bool, int]:
    return NUMBER in phrase or PROMPT_WORD in phrase, not any(map(_is_telling, phrase)), len(phrase)


def _shapes(counts: np.ndarray) -> dict[str, np.ndarray]:
    shapes = {}
    for name, values in zip(SHAPES, counts.T, strict=True):
        for least in np.unique(np.quantile(values, np.linspace(0.02, 0.98, 25), method="higher")):
            if least > max(1, values.min()):
                shapes[name.format(least)] = values >= least
            if name == SHAPES[-1] and least > values.min():
                shapes[SHORT.format(least)] = values < least
    return shapes
