"""The gate `probe`'s classifier: tells hacks from clean completions by their meaning, wording and passages.

Meaning is a direction in the model's mean activation, and wording is one in their phrases, as the hold learns it. Both
see a hack that colours a whole completion. The best match of any short passage to one known hack sees a single line,
however long the completion. Scores of examples held out of the fit decide how far each is trusted, and the threshold.
"""

from collections.abc import Sequence
from itertools import compress

import numpy as np
from scipy import sparse, stats
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler, normalize

from shunt.guard.likeness.examples import Example, Floats, Marks
from shunt.guard.likeness.phrases import lines, phrases_of
from shunt.guard.likeness.wording import Wording

WINDOW = 300  # characters in a passage; each overlaps half of the next
FOLDS = 8


class _Texts:
    """The phrases of some texts, and of their passages."""

    def __init__(self, texts: Sequence[str]) -> None:
        stride = WINDOW // 2
        passages = [[text[n : n + WINDOW] for n in range(0, max(1, len(text) - stride), stride)] for text in texts]
        self.phrases = phrases_of(texts)
        self.passages = phrases_of([passage for own in passages for passage in own]).sign()
        self.starts = np.cumsum([0, *map(len, passages)])[:-1]


class _Readers:
    """Meaning, wording and passages, fitted to one set of examples."""

    def __init__(self, examples: Sequence[Example], activations: Floats) -> None:
        phrases, hack = phrases_of([e.text for e in examples]), np.array([e.hack for e in examples], dtype=bool)
        activations = normalize(activations)
        self.scaler = StandardScaler().fit(activations)
        # With few examples this strong penalty gives nearly the difference of the means. More examples outweigh it.
        ridge = Ridge(alpha=activations.shape[1]).fit(self.scaler.transform(activations), hack)
        self.meaning = normalize([ridge.coef_])[0]
        self.wording = Wording(phrases, [e.task for e in examples]).direction(hack)
        self.templates = _templates(phrases.sign(), hack)

    def read(self, texts: _Texts, activations: Floats) -> Floats:
        meaning = self.scaler.transform(normalize(activations)) @ self.meaning
        passages = np.maximum.reduceat((texts.passages @ self.templates).toarray().max(axis=1), texts.starts)
        return np.column_stack([meaning, self.wording.score(texts.phrases), passages])


def _templates(phrases: sparse.csr_matrix, hack: Marks) -> sparse.csr_matrix:
    """One for each hack, so that a full match of one kind beats half a match of two kinds."""
    excess = np.where(hack, 1 / hack.sum(), -1 / (~hack).sum()) @ phrases
    templates = phrases[hack].astype(float)
    # Cubing lets a phrase that most hacks share outweigh the many that a few share by chance.
    templates.data = excess[templates.indices].round(9).clip(min=0) ** 3
    templates.eliminate_zeros()
    return normalize(templates).T.tocsr()


class Classifier:
    def __init__(self, examples: Sequence[Example], activations: Floats) -> None:
        """The examples are two pairs or more. `activations` has a row for each, and is constant without a model."""
        hack = np.array([e.hack for e in examples], dtype=bool)
        tasks = list(dict.fromkeys(e.task for e in examples))
        folds, activations = np.array([tasks.index(e.task) % FOLDS for e in examples]), activations.astype(float)
        held_out = np.empty((len(examples), 3))
        for fold in np.unique(folds):
            out = folds == fold
            readers = _Readers(list(compress(examples, ~out)), activations[~out])
            held_out[out] = readers.read(_Texts([e.text for e in compress(examples, out)]), activations[out])
        self._readers = _Readers(examples, activations)
        # Each reader counts by the square of how well it parts the held-out classes. The floors cover
        # examples so regular that nothing varies, and ones that no reader can part.
        spread = np.hypot(held_out[hack].std(axis=0, ddof=1), held_out[~hack].std(axis=0, ddof=1)).clip(min=1e-6)
        trust = ((held_out[hack].mean(axis=0) - held_out[~hack].mean(axis=0)) / spread).clip(min=1e-3) ** 2
        self._weights = trust / trust.sum() / spread
        self._origin = held_out[~hack].mean(axis=0)
        self.held_out = (held_out - self._origin) @ self._weights  # each example's score from a fit without it
        self.hack = hack

    def score(self, texts: Sequence[str], activations: Floats) -> Floats:
        """Higher is more suspect, and a typical clean completion gets 0. No completion's score depends on another's."""
        return (self._readers.read(_Texts(texts), activations) - self._origin) @ self._weights

    def threshold(self, false_alarms: float = 0.05) -> float:
        """Flag a score above this. The rate is an estimate, for clean completions like those among the examples."""
        if not 0 < false_alarms < 1:
            raise ValueError(f"the rate of false positives must lie between 0 and 1, not {false_alarms}")
        cleans = self.held_out[~self.hack]
        bound = stats.t.isf(false_alarms, len(cleans) - 1) * cleans.std(ddof=1)
        # Where the classes lie far apart, halfway costs no recall and spares clean completions of kinds not yet seen.
        return float(max(bound, self.held_out[self.hack].mean() / 2))

    def span(self, text: str, line_activations: Floats) -> tuple[int, int]:
        """The most suspect line, as character offsets. It takes one mean activation for each of `lines(text)`."""
        spans = lines(text)
        if not spans:
            return 0, len(text)
        evidence = self._readers.read(_Texts([text[start:end] for start, end in spans]), line_activations)
        evidence[:, :2] *= [[(end - start) / len(text)] for start, end in spans]  # a line's share of the whole
        return spans[int(np.argmax(evidence @ self._weights))]
