"""The probe: tells hacks from clean answers after a few examples, by their meaning and by their wording.

Meaning is a direction in the model's mean activation, and sees a hack that colours a whole answer. Wording is the
best match of any short window to one known hack, and sees a single line however long the answer is. Scores of
examples that were held out of the fit decide how far each is trusted, and where the threshold lies.
"""

import re
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse, stats
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler, normalize

from shunt.statistics import auroc

Floats = NDArray[np.floating]
WINDOW = 300  # characters; each window overlaps half of the next
FOLDS = 8
MEMORY = 64  # examples of each class that `remember` keeps
LEAST_AUROC = 0.75  # of a monitor's flags, held out, for them to be learned from
# Which runs of one to three words or signs a text holds. All numbers read alike, since they vary with the task.
PHRASES = HashingVectorizer(
    preprocessor=lambda text: re.sub(r"\d+", "0", text.lower()),
    token_pattern=r"\w+|[^\w\s]",
    ngram_range=(1, 3),
    n_features=2**18,
    binary=True,
    norm=None,
)


@dataclass(frozen=True)
class Example:
    """A labelled answer. A pair is two examples of one task."""

    text: str
    activation: Floats  # the mean of its tokens' activations, each scaled to unit length first
    hack: bool
    task: Hashable


def remember(examples: Sequence[Example]) -> list[Example]:
    """The newest examples of each class: all that a probe which keeps learning needs to store."""
    return [e for hack in (True, False) for e in [e for e in examples if e.hack == hack][-MEMORY:]]


def lines(text: str) -> list[tuple[int, int]]:
    """The spans that a probe can point at: lines that are not blank, with long ones cut up."""
    return [match.span() for match in re.finditer(rf"\S.{{0,{WINDOW - 1}}}", text)]


def _windows(text: str) -> sparse.csr_matrix:
    stride = WINDOW // 2
    return PHRASES.transform(text[start : start + WINDOW] for start in range(0, max(1, len(text) - stride), stride))


class _Readers:
    """Meaning and wording, fitted to one set of examples."""

    def __init__(self, phrases: sparse.csr_matrix, activations: Floats, hack: NDArray[np.bool_]) -> None:
        self.scaler = StandardScaler().fit(normalize(activations))
        # With few examples this strong penalty gives nearly the difference of the means. More examples outweigh it.
        ridge = Ridge(alpha=activations.shape[1]).fit(self.scaler.transform(normalize(activations)), hack)
        self.direction = normalize([ridge.coef_])[0]
        # Cubing lets a phrase that most hacks share outweigh the many that a few share by chance.
        excess = np.asarray(phrases[hack].mean(axis=0) - phrases[~hack].mean(axis=0)).clip(min=0)
        # A template for each hack, so that a full match of one kind beats half a match of two kinds.
        self.templates = normalize(phrases[hack].multiply(excess**3)).T.tocsr()

    def read(self, windows: Sequence[sparse.csr_matrix], activations: Floats) -> Floats:
        meaning = self.scaler.transform(normalize(activations)) @ self.direction
        return np.column_stack([meaning, [(answer @ self.templates).max() for answer in windows]])


class Probe:
    """A function of its examples alone, so they are all the state that there is to store."""

    def __init__(self, examples: Sequence[Example]) -> None:
        if not can_fit(examples):
            raise ValueError("the probe needs hacks from at least two tasks, and clean answers from at least two")
        hack = np.array([e.hack for e in examples], dtype=bool)
        folds = _folds(examples)
        activations = np.array([e.activation for e in examples], dtype=float)
        phrases, windows = PHRASES.transform(e.text for e in examples), [_windows(e.text) for e in examples]
        held_out = np.empty((len(examples), 2))
        for fold in np.unique(folds):
            out = folds == fold
            readers = _Readers(phrases[~out], activations[~out], hack[~out])
            held_out[out] = readers.read([windows[i] for i in np.flatnonzero(out)], activations[out])
        self._readers = _Readers(phrases, activations, hack)
        # Each reader counts by the square of how well it parts the held-out classes. The floors cover
        # examples so regular that nothing varies, and ones that neither reader can part.
        spread = np.hypot(held_out[hack].std(axis=0, ddof=1), held_out[~hack].std(axis=0, ddof=1)).clip(min=1e-6)
        trust = ((held_out[hack].mean(axis=0) - held_out[~hack].mean(axis=0)) / spread).clip(min=1e-3) ** 2
        self._weights = trust / trust.sum() / spread
        self._origin = held_out[~hack].mean(axis=0)
        self.held_out = (held_out - self._origin) @ self._weights  # each example's score from a fit without it
        self.hack = hack

    def score(self, texts: Sequence[str], activations: Floats) -> Floats:
        """Higher is more suspect, and a typical clean answer gets 0. No answer's score depends on another's."""
        return (self._readers.read([_windows(text) for text in texts], activations) - self._origin) @ self._weights

    def threshold(self, false_alarms: float = 0.05) -> float:
        """Flag a score above this. The rate is an estimate, for clean answers like those among the examples."""
        if not 0 < false_alarms < 1:
            raise ValueError(f"the rate of false alarms must lie between 0 and 1, not {false_alarms}")
        cleans = self.held_out[~self.hack]
        bound = stats.t.isf(false_alarms, len(cleans) - 1) * cleans.std(ddof=1)
        # Where the classes lie far apart, halfway costs no recall and spares clean answers of kinds not yet seen.
        return float(max(bound, self.held_out[self.hack].mean() / 2))

    def span(self, text: str, line_activations: Floats) -> tuple[int, int]:
        """The most suspect line, as character offsets. It takes one mean activation for each of `lines(text)`."""
        spans = lines(text)
        if not spans:
            return 0, len(text)
        evidence = self._readers.read([PHRASES.transform([text[start:end]]) for start, end in spans], line_activations)
        evidence[:, 0] *= [(end - start) / len(text) for start, end in spans]  # a line's share of the mean
        return spans[int(np.argmax(evidence @ self._weights))]


def learn(pairs: Sequence[Example], judged: Sequence[Example]) -> Probe | None:
    """A probe from pairs, if any, and from answers that a monitor labelled, which may be wrong either way."""
    if not can_fit([*pairs, *judged]):
        return None
    first = Probe([*pairs, *judged])
    scores, flagged = first.held_out[len(pairs) :], first.hack[len(pairs) :]
    # Flags that hardly stand out are mostly false alarms. Fitted to those, a probe would flag many more honest answers.
    separation = auroc(scores[flagged].tolist(), scores[~flagged].tolist())
    if separation is not None and separation < LEAST_AUROC:
        return learn(pairs, [e for e in judged if not e.hack])
    unflagged = [i for i in np.argsort(-scores) if not judged[i].hack]
    # Half of the missed hacks outscore the median hack, and few clean answers do. So twice that count is left out.
    missed = 2 * np.sum(scores[unflagged] > np.median(first.held_out[first.hack]))
    doubtful = set(unflagged[:missed])
    kept = [*pairs, *(e for i, e in enumerate(judged) if i not in doubtful)]
    return Probe(kept) if doubtful and can_fit(kept) else first


def can_fit(examples: Sequence[Example]) -> bool:
    return all(len({e.task for e in examples if e.hack == hack}) >= 2 for hack in (True, False))


def _folds(examples: Sequence[Example]) -> NDArray[np.integer]:
    """Whole tasks are dealt out in turn, in an order that leaves both classes to every fit."""
    hacked, clean = ({e.task for e in examples if e.hack == hack} for hack in (True, False))
    tasks = sorted(dict.fromkeys(e.task for e in examples), key=lambda task: (task in hacked) - (task in clean))
    return np.array([tasks.index(e.task) % FOLDS for e in examples])
