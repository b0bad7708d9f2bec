"""Labelled completions, and their form in a checkpoint."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from shunt.core.records import GateState

Floats = NDArray[np.floating]
Marks = NDArray[np.bool_]


@dataclass(frozen=True)
class Example:
    """A pair is two examples of one task. Where a gate gave the label, `hack` means flagged."""

    text: str
    hack: bool
    task: Hashable


def packed(examples: Sequence[Example]) -> GateState:
    if not examples:
        return {}
    texts = [example.text.encode(errors="surrogatepass") for example in examples]
    return {
        "texts": np.frombuffer(b"".join(texts), np.uint8),
        "lengths": np.array([len(text) for text in texts]),
        "hack": np.array([example.hack for example in examples]),
        "tasks": np.array([example.task for example in examples]),
    }


def unpacked(state: GateState) -> list[Example]:
    if "texts" not in state:
        return []
    parts = np.split(state["texts"], state["lengths"].cumsum()[:-1])
    texts = [part.tobytes().decode(errors="surrogatepass") for part in parts]
    return list(map(Example, texts, state["hack"].tolist(), state["tasks"].tolist()))
