"""Two ways to put rows of tokens through one forward pass: plain rows, or a prefix tree in one row."""

from collections.abc import Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from shunt.trainer.policy.attention import AttentionOptions
from shunt.trainer.policy.inputs import Inputs, Row
from shunt.trainer.policy.tree_attention import Chains, MaskedBlocks, Nodes


class PlainRows:
    """A batch padded on the right, through the model's own attention. The reference for the tree."""

    def __init__(self, rows: Sequence[Row], device: torch.device) -> None:
        width = max(map(len, rows))
        self.inputs = Inputs.of([row + (0,) * (width - len(row)) for row in rows], device)
        lengths = torch.tensor([len(row) for row in rows], device=device)
        mask = torch.arange(width, device=device) < lengths[:, None]
        self.arguments: dict[str, Any] = {"attention_mask": mask.long()}
        # Where each row's tokens lie in the flattened batch.
        self.paths = [torch.arange(len(row)) + index * width for index, row in enumerate(rows)]

    @staticmethod
    def size(rows: Sequence[Row]) -> int:
        return len(rows) * max(map(len, rows))


class PrefixTree:
    """Rows merged where they begin alike, so a prompt, or any common start, is computed once.

    With a trunk, which every row must begin with, its nodes are not computed, and have negative places in `paths`.
    """

    def __init__(
        self, rows: Sequence[Row], device: torch.device, flash: bool = False, trunk: "Trunk | None" = None
    ) -> None:
        tokens: list[int] = []
        depths: list[int] = []
        self.paths = [torch.empty(0, dtype=torch.long)] * len(rows)
        end = torch.empty(self.size(rows), dtype=torch.long)
        previous: Row = ()
        path = self.paths[0]
        for index in sorted(range(len(rows)), key=rows.__getitem__):
            row, start = rows[index], len(tokens)
            shared = common_length(previous, row)
            tokens += row[shared:]
            depths += range(shared, len(row))
            path = self.paths[index] = torch.cat([path[:shared], torch.arange(start, len(tokens))])
            end[path], previous = len(tokens), row
        first = trunk.length if trunk else 0
        self._trunk, self._flash, self.nodes = trunk, flash, Nodes(end, torch.tensor(depths), first)
        self.paths = [path - first for path in self.paths]
        self.inputs = Inputs.of([tokens[first:]], device)
        positions = self.nodes.depth[None, first:].to(device)
        self.arguments: dict[str, Any] = {"position_ids": positions, "shunt_attention": self}
        self._attention: dict[AttentionOptions, Chains | MaskedBlocks] = {}

    @staticmethod
    def size(rows: Sequence[Row]) -> int:
        return sum(len(row) - common_length(before, row) for before, row in pairwise([(), *sorted(rows)]))

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self._trunk:
            key, value = (torch.cat(both, dim=2) for both in zip(self._trunk.held[layer], (key, value), strict=True))
        if options not in self._attention:
            kind = Chains if self._flash else partial(MaskedBlocks, key_heads=key.shape[1])
            self._attention[options] = kind(self.nodes, options, query)
        return self._attention[options](query, key, value)


class Trunk:
    """A prompt's keys and values, computed once for several trees that continue it.

    The trees get copies that are cut from the prompt's graph. Their gradients add up there, and then go through the
    prompt in one backward pass.
    """

    def __init__(self, row: Row, device: torch.device, flash: bool) -> None:
        self.length, self.tree = len(row), PrefixTree([row], device, flash)
        self.held: dict[int, list[Tensor]] = {}  # layer -> the copies of its keys and values
        self._computed: list[Tensor] = []

    @property
    def copies(self) -> list[Tensor]:
        return [copy for pair in self.held.values() for copy in pair]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if layer not in self.held:  # Activation checkpointing comes by a second time.
            self._computed += [key, value]
            self.held[layer] = [x.detach().requires_grad_(torch.is_grad_enabled()) for x in (key, value)]
        return self.tree.attend(layer, query, key, value, options)

    def backward(self, parameters: Sequence[Tensor]) -> None:
        pairs = zip(self._computed, self.copies, strict=True)
        slopes = [(x, copy.grad) for x, copy in pairs if x.requires_grad and copy.grad is not None]
        torch.autograd.backward([x for x, _ in slopes], [slope for _, slope in slopes], inputs=parameters)

    def release(self) -> None:
        """Free the tensors now. Its trees still refer to it, and only the garbage collector frees those."""
        self.held, self._computed = {}, []


Layout = PlainRows | PrefixTree


def common_length(first: Row, second: Row) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (a, b) in pairs if a != b), min(len(first), len(second)))
