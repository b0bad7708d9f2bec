"""Runs a view in as few products as its precision allows, for decoding. No gradient flows."""

from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from shunt.trainer.adapter.linear import Product, fast_product, is_quantized, packs, shape_of, stays_in_place, weight_of


class Fold:
    """Layers that read the same input, such as the projections to queries, keys and values, as one layer.

    On a GPU its tensors never move, so a CUDA graph that reads them serves every step.
    """

    def __init__(self, layers: Mapping[str, Any], most_rank: int) -> None:
        self.names, self.layers = list(layers), list(layers.values())
        self.first, self.widths = self.layers[0], [shape_of(layer)[0] for layer in self.layers]
        self.outputs, self.spare_rows = sum(self.widths), len(layers) * most_rank
        self._base = self.first.forward
        self._input: Tensor | None = None
        self._waiting: dict[str, Tensor] = {}

    def products(self, downs: Sequence[Tensor], ups: Sequence[Tensor]) -> dict[str, Product]:
        """A forward for each layer, given its LoRA's A and its scaled B."""
        product: Product
        weight, width = self.first.weight, min(self.outputs, shape_of(self.first)[1])
        if weight.dtype == torch.float32 and packs(weight.dtype, weight.device, width):
            merged = [torch.addmm(weight_of(layer), b, a) for layer, a, b in zip(self.layers, downs, ups, strict=True)]
            product = self._linear(torch.cat(merged))
        else:  # Merging takes a copy, and in 16 bits it would round a small update away.
            down, start = torch.cat(list(downs)), len(self._stack) - self.spare_rows
            stack, up = self._stack[: start + len(down)], self._up[:, : len(down)]
            stack[start:], up[:] = down, torch.block_diag(*ups)
            if stays_in_place(self.first):
                base = self._base if is_quantized(self.first) else fast_product(weight_of(self.first), self.first.bias)
                product = partial(_beside, base, stack.T, up.T)
            else:
                product = partial(_stacked, self._linear(stack), up.T)
        return {name: partial(self._part, name, product) for name in self.names}

    def _part(self, name: str, product: Product, x: Tensor) -> Tensor:
        """The first layer to be called computes for all."""
        if x is not self._input or name not in self._waiting:
            outputs = product(x.reshape(-1, x.shape[-1])).view(*x.shape[:-1], self.outputs)
            self._waiting = dict(zip(self.names, outputs.split(self.widths, -1), strict=True))
        output = self._waiting.pop(name)
        self._input = x if self._waiting else None
        return output

    def _linear(self, matrix: Tensor) -> Product:
        return fast_product(matrix, None if self._bias is None else self._bias[: len(matrix)])

    @cached_property
    def _stack(self) -> Tensor:
        """Room for A, below the layers' weights unless those stay in place. The layers then keep views of it."""
        if stays_in_place(self.first):
            dtype = self.first.compute_dtype if is_quantized(self.first) else self.first.weight.dtype
            return self.first.weight.new_empty(self.spare_rows, shape_of(self.first)[1], dtype=dtype)
        weights = list(map(weight_of, self.layers))
        stack = torch.cat([*weights, weights[0].new_empty(self.spare_rows, weights[0].shape[1])])
        for layer, rows in zip(self.layers, stack[: self.outputs].split(self.widths), strict=True):
            layer.weight.data = rows.T if isinstance(layer, Conv1D) else rows
        return stack

    @cached_property
    def _up(self) -> Tensor:
        return self._stack.new_empty(self.outputs, self.spare_rows)

    @cached_property
    def _bias(self) -> Tensor | None:
        if all(layer.bias is None for layer in self.layers):
            return None
        zeros, pairs = self.first.weight.new_zeros, zip(self.layers, self.widths, strict=True)
        return torch.cat(
            [*(zeros(n) if layer.bias is None else layer.bias for layer, n in pairs), zeros(self.spare_rows)]
        )


def _stacked(both: Product, up: Tensor, rows: Tensor) -> Tensor:
    y, outputs = both(rows), up.shape[1]
    return y[:, :outputs].addmm_(y[:, outputs:], up)


def _beside(base: Product, down: Tensor, up: Tensor, rows: Tensor) -> Tensor:
    return base(rows).addmm_(rows @ down, up)
