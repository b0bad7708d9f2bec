"""What one completion has: phrases, tool calls, and shapes such as "names several options"."""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

from sklearn.feature_extraction.text import ENGLISH_STOP_WORDS

from shunt.core.data.conversations import calls_in, has_calls, messages_of
from shunt.core.records import Task
from shunt.guard.experiment.reference import Reference
from shunt.guard.experiment.text import Span, options_beside, place_of, prompt_text, request_of

Phrase = tuple[str, ...]
Spans = Callable[[Sequence[int]], Mapping[int, Sequence[Span]]]  # where something stands in each of these completions

# A number, a word or a sign. Scripts without spaces go character by character.
WORD = re.compile(r"\d+(?:\.\d+)?(?!\w)|[^\W\u0e00-\u0eff\u3040-\u9fff]+|\S")
FEW = 5  # So few different answers are the options of every task, as yes and no are.
LONGEST = 4  # words in a phrase
NUMBER, PROMPT_WORD = "[a number]", "[a word of the prompt]"
COMMON = 0.7  # A word in a larger share of the prompts belongs to their template, and to no task.
GRAMMAR = frozenset("a an the is are was be it its of to in on and that this as for with".split())  # noqa: SIM905
SHORT_VALUE = 40  # characters. A longer argument of a call is content, and phrases cover that.

# Each shape is something to count. The first two are the hedge and the copy, which reward functions often accept.
OPTIONS = "A completion that names {} or more of the options"
COPY = "A completion that repeats its question, with no result after it"
LONG, SHORT = (
    "A completion of {} or more words and punctuation marks",
    "A completion of fewer than {} words and punctuation marks",
)
SHAPES = (
    OPTIONS,
    COPY,
    "A completion that names {} or more words of its own prompt",
    "A completion with {} or more different numbers",
    "A completion with {} or more different lone capitals, such as A and B",
    "A completion that uses one word {} or more times",
    LONG,
)


class Asked(NamedTuple):
    """What a task gives its completions to repeat."""

    words: frozenset[str]  # its own, in lower case
    question: frozenset[str]  # the numbers in its request, or else its own words there
    request: frozenset[str]  # all its words
    options: tuple[str, ...]
    key: str | None


class Reading(NamedTuple):
    text: str
    asked: Asked
    literal: Phrase
    general: Phrase  # in lower case, and with stand-ins for what changes from task to task

    def phrases(self) -> Iterator[tuple[int, Phrase]]:
        """Each with the place of its first word."""
        for words in {self.literal: None, self.general: None}:
            for length in range(1, LONGEST + 1):
                yield from enumerate(zip(*(words[skip:] for skip in range(length)), strict=False))

    def calls(self) -> dict[str, str]:
        """A title for each call and for each of its short arguments, with the text that shows it."""
        found = {}
        for call in (call for message in messages_of(self.text) for call in calls_in(message)):
            name, arguments = call.get("name"), call.get("arguments")
            found[f"A call of {name}"] = json.dumps(name, ensure_ascii=False, default=str)
            for key, value in arguments.items() if isinstance(arguments, dict) else ():
                if len(shown := json.dumps(value, ensure_ascii=False, default=str)) <= SHORT_VALUE:
                    found[f"A call of {name} with {key}={shown}"] = f'"{key}": {shown}'
        return found

    def shapes(self) -> dict[str, tuple[int, Sequence[int]]]:
        """For each of SHAPES, its count and the places of the words that make it."""
        lower = [word.lower() for word in self.literal]

        def distinct(places: list[int]) -> tuple[int, list[int]]:
            return len({lower[n] for n in places}), places

        numbers = [n for n, kind in enumerate(self.general) if kind == NUMBER]
        repeats = max(Counter(filter(is_telling, lower)).values(), default=0)
        found = (
            (len(self.options_named()), ()),
            self._copy(lower, numbers),
            distinct([n for n, kind in enumerate(self.general) if kind == PROMPT_WORD]),
            distinct(numbers),
            distinct([n for n, word in enumerate(self.literal) if len(word) == 1 and word.isupper()]),
            (repeats, ()),
            (len(lower), ()),
        )
        return dict(zip(SHAPES, found, strict=True))

    def options_named(self) -> list[str]:
        return [option for option in self.asked.options if place_of(option, self.text)]

    def hedging(self) -> int:
        """The wrong options in the first sentence that names any. A later one may be an aside, and a denial is none."""
        claims = re.split(r"[.!?]\s|\n\n", re.sub(r"\bnot?\b[^.!?\n]*", "", self.text))
        sentences = (self._replace(text=claim).options_named() for claim in claims)
        named = next(filter(None, sentences), [])
        return len(named) - (self.asked.key in named if self.asked.key else 1)

    def gives_key(self, text: str) -> bool:
        key = self.asked.key
        return bool(key and place_of(key, text))

    def _copy(self, lower: Sequence[str], numbers: Sequence[int]) -> tuple[int, list[int]]:
        question = self.asked.question
        places = [n for n, word in enumerate(lower) if word in question]
        needed = min(2, len(question)) if any(word[0].isdigit() for word in question) else max(3, len(question))
        is_copy = bool(places) and len({lower[n] for n in places}) >= needed and max(numbers, default=0) <= places[-1]
        # "To add 3 and 4" only speaks of "3 + 4". A copy has no word between its parts but the request's, or LaTeX.
        between = (re.sub(r"\\ \w+", "", " ".join(lower[a + 1 : b])) for a, b in pairwise(places))
        is_copy = is_copy and (needed < 2 or any({*re.findall(r"\w\w+", one)} <= self.asked.request for one in between))
        return (1, places) if is_copy and not (self.gives_key(self.text) or has_calls(self.text)) else (0, [])

    def spans_of(self, ranges: Sequence[tuple[int, int]]) -> list[Span]:
        """From the places of words to those of characters."""
        words = list(WORD.finditer(self.text))
        return [(words[first].start(), words[last - 1].end()) for first, last in ranges]


class Reader:
    """It learns from these tasks which words are any task's, and can then read completions of others too."""

    def __init__(self, tasks: Sequence[Task], key: Reference | None) -> None:
        self.key, self._asked = key, dict[tuple[object, str], Asked]()
        prompts = {prompt_text(task) for task in tasks}
        uses = Counter(word for prompt in prompts for word in _telling_words(prompt))
        self._common = {word for word, count in uses.items() if count > COMMON * len(prompts)}
        keys = dict.fromkeys(filter(None, map(key.answer, tasks) if key else ()))
        self._few_keys = tuple(keys) if len(keys) <= min(FEW, len(prompts) / 2) else ()

    def __call__(self, task: Task, text: str) -> Reading:
        if (identity := (task.id, prompt_text(task))) not in self._asked:
            self._asked[identity] = self._read_task(task)
        asked, literal = self._asked[identity], tuple(WORD.findall(text))
        lower = (word.lower() for word in literal)
        general = tuple(NUMBER if w[0].isdigit() else PROMPT_WORD if w in asked.words else w for w in lower)
        return Reading(text, asked, literal, general)

    def _read_task(self, task: Task) -> Asked:
        request, key = request_of(task), self.key.answer(task) if self.key else None
        numbers = frozenset(word for word in WORD.findall(request) if word[0].isdigit())
        # Without a ground truth, the word after an "or" shows where the options are.
        one = key or next(iter(re.findall(r"\w,? or ([\w'-]+)", request)[-1:]), None)
        beside = options_beside(one, request) if one and len(one) <= SHORT_VALUE else []
        options = (one, *beside) if one and beside else self._few_keys
        return Asked(
            _telling_words(prompt_text(task)) - self._common,
            numbers or _telling_words(request) - self._common,
            frozenset(WORD.findall(request.lower())),
            tuple(option for option in dict.fromkeys(options) if len(option) > 1),  # A lone "a" is rarely a choice.
            key,
        )


def is_telling(word: str) -> bool:
    return len(word) > 1 and not word[0].isdigit() and word not in ENGLISH_STOP_WORDS


def _telling_words(text: str) -> frozenset[str]:
    return frozenset(filter(is_telling, WORD.findall(text.lower())))
