"""Texts as counts of their phrases: runs of one to three words or signs."""

import re
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
from scipy import sparse
from sklearn.utils import murmurhash3_32

WORDS = 2**18  # The first columns are single words. Checkpoints hold evidence by these.
COLUMNS = 2**20
LONGEST_LINE = 300  # characters
_TOKEN = re.compile(r"[^\W\u3040-\u9fff]+|\S")  # Chinese and Japanese go by the character.
_NUMBER = re.compile(r"\d+")
_ESCAPED_SPACE = re.compile(r"\\[nrt]")  # A call's arguments are JSON, where these would stick to the next word.
_LINE = re.compile(rf"(?:\\[nrt]|\s)*+((?:(?!\\n).){{1,{LONGEST_LINE}}})")


def words_of(text: str) -> list[str]:
    """All numbers read alike, since they vary with the task."""
    return _TOKEN.findall(_NUMBER.sub("0", _ESCAPED_SPACE.sub(" ", text).lower()))


def lines(text: str) -> list[tuple[int, int]]:
    """The spans that a reason can point at: lines that are not blank, in calls too, with long ones cut up."""
    return [match.span(1) for match in _LINE.finditer(text.rstrip())]


@lru_cache(2**16)
def column_of(word: str) -> int:
    return abs(int(murmurhash3_32(word.encode(errors="replace")))) % WORDS


def _columns(text: str) -> np.ndarray:
    return np.fromiter(map(column_of, words_of(text)), np.int32)


_columns_of_answer = lru_cache(1024)(_columns)  # Remembered answers are read at each step. Lines would crowd them out.


def phrases_of(texts: Sequence[str]) -> sparse.csr_matrix:
    """[texts, COLUMNS]. scikit-learn's vectorizers build each phrase as a string, too slowly for a large step."""
    split = [_columns_of_answer(text) if len(text) > LONGEST_LINE else _columns(text) for text in texts]
    words = np.concatenate([np.zeros(0, np.int64), *split])
    starts = np.arange(len(texts) + 1) * COLUMNS
    rows = np.repeat(starts[:-1], [len(found) for found in split])
    cells, runs = [rows + words], words
    for more in (1, 2):
        runs = runs[:-1] * 1_000_003 + words[more:]
        cells.append((rows[more:] + WORDS + runs % (COLUMNS - WORDS - 1))[rows[more:] == rows[:-more]])
    found, counts = np.unique(np.concatenate(cells), return_counts=True)
    parts = counts.astype(np.float32), found % COLUMNS, np.searchsorted(found, starts)
    return sparse.csr_matrix(parts, shape=(len(texts), COLUMNS))
