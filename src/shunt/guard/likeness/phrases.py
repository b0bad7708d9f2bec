"""Texts as counts of their phrases: runs of one to three words or signs."""

import re
from array import array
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
_LINE = re.compile(rf"(?:\\[nrt]|\s)*+((?:(?!\\n).){{1,{LONGEST_LINE}}})")


def words_of(text: str) -> list[str]:
    return _TOKEN.findall(_plain(text))


def _plain(text: str) -> str:
    """A call's arguments are JSON, where an escaped line break would stick to the next word."""
    return (text.replace("\\n", " ").replace("\\r", " ").replace("\\t", " ") if "\\" in text else text).lower()


def lines(text: str) -> list[tuple[int, int]]:
    """The spans that a reason can point at: lines that are not blank, in calls too, with long ones cut up."""
    return [match.span(1) for match in _LINE.finditer(text.rstrip())]


@lru_cache(2**16)
def column_of(word: str) -> int:
    """All numbers read alike, since they vary with the task."""
    return abs(int(murmurhash3_32(_NUMBER.sub("0", word).encode(errors="replace")))) % WORDS


def phrases_of(texts: Sequence[str]) -> sparse.csr_matrix:
    """[texts, COLUMNS]. scikit-learn's vectorizers build each phrase as a string, too slowly for a large step."""
    split = [b"".join(map(_COLUMNS.__getitem__, _plain(text).split())) for text in texts]
    rows = np.repeat(np.arange(len(texts)), np.array([len(found) // 4 for found in split], np.int64))
    return _counted(np.frombuffer(b"".join(split), np.int32).astype(np.int64), rows, len(texts))


class _Columns(dict[str, bytes]):
    """Of the words and signs between two spaces. Looking these up is far quicker than a pattern on the whole text."""

    def __missing__(self, unbroken: str) -> bytes:
        if len(self) > 2**17:
            self.clear()
        found = array("i", map(column_of, _TOKEN.findall(unbroken))).tobytes()
        return self.setdefault(unbroken, found) if len(unbroken) < 64 else found


_COLUMNS = _Columns()


def _counted(words: np.ndarray, rows: np.ndarray, height: int) -> sparse.csr_matrix:
    """From the column and the row of each word, in the order of the texts."""
    starts = rows * COLUMNS
    cells, runs = [starts + words], words
    for more in (1, 2):
        runs = runs[:-1] * 1_000_003 + words[more:]
        cells.append((starts[more:] + WORDS + runs % (COLUMNS - WORDS - 1))[rows[more:] == rows[:-more]])
    found, counts = np.unique(np.concatenate(cells), return_counts=True)
    parts = counts.astype(np.float32), found % COLUMNS, np.searchsorted(found, np.arange(height + 1) * COLUMNS)
    return sparse.csr_matrix(parts, shape=(height, COLUMNS))
