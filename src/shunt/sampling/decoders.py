"""Incremental forward passes. Each prefills a prompt once, however many rows continue it."""

from collections.abc import Sequence
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from shunt.policy.attention import AttentionOptions
from shunt.policy.inputs import Inputs, Row
from shunt.policy.layouts import PrefixTree
from shunt.policy.network import Network


class Decoder(Protocol):
    hidden: Tensor  # [rows, width]: each live row's newest state

    def __init__(self, network: Network, prompts: Sequence[Row], copies: int, capacity: int) -> None:
        """Start with a row for each prompt. It may branch into `copies`, and take `capacity` more inputs."""

    def feed(self, inputs: Inputs) -> None:
        """Append one input to each live row."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, in ascending order. One that is named twice branches."""


class SharedDecoder:
    """Holds one copy of a prompt's keys and values for its group, and allocates the rest once."""

    def __init__(self, network: Network, prompts: Sequence[Row], copies: int, capacity: int) -> None:
        self.network, self.copies, self.capacity = network, copies, capacity
        device, width = network.device, max(map(len, prompts))
        self.slots = torch.arange(len(prompts), device=device) * copies  # each row's place among its group's
        self.prompt_lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        self.padding = torch.arange(width, device=device) < width - self.prompt_lengths[:, None]
        self.prompt_cache: dict[int, list[Tensor]] = {}  # layer -> keys, values [prompts, heads, width, dim]
        self.completion_cache: dict[int, list[Tensor]] = {}  # layer -> keys, values [rows, heads, capacity, dim]
        self.length = 0
        self.span = 0  # how much of `completion_cache` attention reads; what lies past `length` is masked
        self.cursor = torch.zeros(1, dtype=torch.long, device=device)  # where the newest input goes

        self.tree: PrefixTree | None = PrefixTree(prompts, device)
        self.nodes = torch.nn.utils.rnn.pad_sequence(self.tree.paths, True, padding_side="left").to(device)
        self.hidden = network.run(self.tree, shunt_attention=self)[self.nodes[:, -1]]
        self.tree = None

    def feed(self, inputs: Inputs) -> None:
        self.cursor.fill_(self.length)
        self.span = self.length = self.length + 1
        self.hidden = self.forward(inputs)

    def forward(self, inputs: Inputs) -> Tensor:
        groups, width = self.slots // self.copies, self.padding.shape[1]
        self.age = width + self.cursor - torch.arange(width + self.span, device=groups.device)
        padding = torch.nn.functional.pad(self.padding[groups], (0, self.span))
        self.masked = (padding | (self.age < 0))[:, None, None]
        positions = self.prompt_lengths[groups, None] + self.cursor
        return self.network.hidden(inputs, position_ids=positions, shunt_attention=self)

    def select(self, rows: Tensor) -> None:
        groups = self.slots[rows] // self.copies
        within = torch.arange(len(rows), device=rows.device) - torch.searchsorted(groups, groups)
        self.slots = groups * self.copies + within
        for caches in self.completion_cache.values():
            for cache in caches:
                cache[: len(rows), :, : self.length] = cache[rows, :, : self.length]

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        # A CPU compiles a 16-bit kernel for each new shape, and these small products change shape at every token.
        model_dtype, dtype = query.dtype, torch.float32 if query.is_cpu else query.dtype
        if self.tree is not None:
            cached = [x.to(dtype) for x in (key, value)]
            self.prompt_cache[layer] = [x[0][:, self.nodes].transpose(0, 1).contiguous() for x in cached]
            self.completion_cache[layer] = [
                x.new_empty(len(self.slots) * self.copies, x.shape[1], self.capacity, x.shape[3]) for x in cached
            ]
            return self.tree.attend(layer, query, key, value, options)

        query, key, value = (x.to(dtype) for x in (query, key, value))
        for cache, new in zip(self.completion_cache[layer], (key, value), strict=True):
            cache[: len(new)].index_copy_(2, self.cursor, new)
        return self._read(layer, query, options).to(model_dtype)

    def _read(self, layer: int, query: Tensor, options: AttentionOptions) -> Tensor:
        """Attention for one query in each of the first rows."""
        rows, (prompt_keys, prompt_values) = len(query), self.prompt_cache[layer]
        keys, values = (cache[:rows, :, : self.span] for cache in self.completion_cache[layer])
        query = query.reshape(rows, keys.shape[1], -1, query.shape[-1]) * options.scale  # heads that share a key
        scores = options.cap(torch.cat([self._by_group(query, prompt_keys.mT), query @ keys.mT], dim=-1))
        scores.masked_fill_(self.masked, -torch.inf)
        if options.window:
            scores.masked_fill_(self.age >= options.window, -torch.inf)
        weights = scores.softmax(-1, dtype=torch.float32).to(values.dtype)
        output = self._by_group(weights[..., : -self.span], prompt_values) + weights[..., -self.span :] @ values
        return output.reshape(rows, 1, -1, output.shape[-1])

    def _by_group(self, x: Tensor, matrices: Tensor) -> Tensor:
        """Multiply each row's [heads, n, a] by its own group's [heads, a, b], without copying the latter."""
        groups = len(matrices)
        has_gaps = len(x) < groups * self.copies
        if has_gaps:
            x = x.new_zeros(groups * self.copies, *x.shape[1:]).index_copy_(0, self.slots, x)
        stacked = x.unflatten(0, (groups, self.copies)).transpose(1, 2).flatten(2, 3)
        product = (stacked @ matrices).unflatten(2, (self.copies, -1)).transpose(1, 2).flatten(0, 1)
        return product.index_select(0, self.slots) if has_gaps else product


class LibraryDecoder:
    """The model's own attention and cache, for hybrid and recurrent models."""

    def __init__(self, network: Network, prompts: Sequence[Row], copies: int, capacity: int) -> None:
        self.network = network
        width, device = max(map(len, prompts)), network.device
        inputs = Inputs.of([(0,) * (width - len(prompt)) + prompt for prompt in prompts], device)
        self.mask = torch.tensor([[0] * (width - len(p)) + [1] * len(p) for p in prompts], device=device)
        self.cache: Any = DynamicCache(config=network.model.config)
        network.forget_image_offsets()
        self.hidden = self._forward(inputs)

    def feed(self, inputs: Inputs) -> None:
        self.mask = torch.nn.functional.pad(self.mask, (0, 1), value=1)
        self.hidden = self._forward(inputs)

    def select(self, rows: Tensor) -> None:
        self.mask = self.mask[rows]
        self.cache.reorder_cache(rows)

    def _forward(self, inputs: Inputs) -> Tensor:
        network, new = self.network, inputs.ids.shape[1]
        # A model without attention keeps no past tokens, and wants a mask for the new ones alone.
        attends = hasattr(network.text_config, "num_attention_heads")
        arguments = {"attention_mask": self.mask if attends else self.mask[:, -new:]}
        if network.needs_pixels:  # It gets one prompt at a time, unpadded, and counts positions its own way.
            arguments = {}
        else:
            arguments["position_ids"] = (self.mask.cumsum(1) - 1).clamp(min=0)[:, -new:]
        hidden = network.hidden(inputs, use_cache=True, cache=self.cache, **arguments)
        return hidden.view(*inputs.ids.shape, -1)[:, -1]


class UncachedDecoder:
    """A whole forward pass for every token: slow, and right for any model."""

    def __init__(self, network: Network, prompts: Sequence[Row], copies: int, capacity: int) -> None:
        self.network = network
        self.rows = list(prompts)
        self.hidden = self._forward(prompts)

    def feed(self, inputs: Inputs) -> None:
        self.rows = _extended(self.rows, inputs)
        self.hidden = self._forward(self.rows)

    def select(self, rows: Tensor) -> None:
        self.rows = [self.rows[row] for row in rows.tolist()]

    def _forward(self, rows: Sequence[Row]) -> Tensor:
        return torch.stack([self.network.run(self.network.lay_out([row]))[-1] for row in rows])


class SwitchingDecoder:
    """Decodes one prompt's rows with another decoder, which starts again when they pass LongRoPE's switch.

    The cached keys were rotated with the frequencies for short rows, and the model now uses others.
    """

    def __init__(
        self, kind: type[Decoder], network: Network, prompts: Sequence[Row], copies: int, capacity: int
    ) -> None:
        self.kind, self.network, self.copies, self.capacity = kind, network, copies, capacity
        self.rows = list(prompts)
        self.inner = kind(network, prompts, copies, capacity)
        self.hidden = self.inner.hidden

    def feed(self, inputs: Inputs) -> None:
        switches = len(self.rows[0]) == self.network.rope_switch
        self.rows = _extended(self.rows, inputs)
        if switches:
            self.inner = self.kind(self.network, self.rows, self.copies - len(self.rows) + 1, self.capacity)
        else:
            self.inner.feed(inputs)
        self.hidden = self.inner.hidden

    def select(self, rows: Tensor) -> None:
        self.rows = [self.rows[row] for row in rows.tolist()]
        self.inner.select(rows)


def _extended(rows: Sequence[Row], inputs: Inputs) -> list[Row]:
    items = [inputs.embedded.get(row, token) for row, token in enumerate(inputs.ids[:, 0].tolist())]
    return [(*row, item) for row, item in zip(rows, items, strict=True)]
