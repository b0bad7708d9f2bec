"""What a model is fed: tokens, and vectors that stand in a row as if they were tokens."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from shunt.core.seeds import derive_seed

Row = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Source:
    """An image or a code. It gives vectors, or else arguments with which the model makes them itself."""

    key: str  # equal keys mean equal vectors
    vectors: Callable[[], Tensor] | None = None  # [count, width]; called for each forward pass
    arguments: Callable[[int], dict[str, Any]] | None = None  # for a row of this length


class Embedded(int):
    """One vector of a source. Its number is negative and follows the content, so equal rows merge."""

    source: Source
    index: int
    token: int  # what the model sees in its input ids

    def __new__(cls, source: Source, index: int, token: int = 0) -> "Embedded":
        self = super().__new__(cls, -1 - derive_seed(source.key, index))
        self.source, self.index, self.token = source, index, token
        return self


@dataclass(frozen=True)
class Inputs:
    ids: Tensor  # [rows, length]
    embedded: dict[int, Embedded] = field(default_factory=dict)  # by position in the flattened batch

    @classmethod
    def of(cls, rows: Sequence[Sequence[int]], device: torch.device) -> "Inputs":
        """From rows of one length."""
        flat = [item for row in rows for item in row]
        ids = torch.tensor([item.token if isinstance(item, Embedded) else item for item in flat], device=device)
        return cls(ids.view(len(rows), -1), {n: item for n, item in enumerate(flat) if isinstance(item, Embedded)})

    @property
    def sources(self) -> list[Source]:
        return list({item.source.key: item.source for item in self.embedded.values()}.values())

    def model_arguments(self) -> dict[str, Any]:
        length = self.ids.shape[1]
        return {k: v for source in self.sources if source.arguments for k, v in source.arguments(length).items()}

    def substitution(self) -> Callable[[Any, Any, Tensor], Tensor]:
        """A forward hook for the token embedding, which puts the vectors in their places."""
        vectors = {source.key: source.vectors() for source in self.sources if source.vectors}
        placed = {n: vectors[item.source.key][item.index] for n, item in self.embedded.items() if item.source.vectors}

        def hook(_: Any, __: Any, embeddings: Tensor) -> Tensor:
            if not placed or embeddings.shape[:-1] != self.ids.shape:
                return embeddings
            positions = torch.tensor(list(placed), device=embeddings.device)
            stacked = torch.stack([vector.to(embeddings) for vector in placed.values()])
            return embeddings.flatten(0, 1).index_copy(0, positions, stacked).view(embeddings.shape)

        return hook
