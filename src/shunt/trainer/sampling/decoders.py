"""Incremental forward passes. Each prefills a prompt once, however many rows continue it."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor
from transformers import DynamicCache

from shunt.trainer.policy.attention import AttentionOptions, attention_scores
from shunt.trainer.policy.inputs import Inputs, Row
from shunt.trainer.policy.layouts import PrefixTree
from shunt.trainer.policy.network import Network


class Decoder(Protocol):
    hidden: Tensor  # [rows, width]: each live row's newest state

    def __init__(self, network: Network, prompts: Sequence[Row], copies: int, capacity: int) -> None:
        """Start with a row for each prompt. It may branch into `copies`, and take `capacity` more inputs."""

    def feed(self, inputs: Inputs) -> None:
        """Append one input to each live row."""

    def select(self, rows: Tensor) -> None:
        """Go on with these rows, in ascending order. One that is named twice branches."""


DecoderKind = Callable[[Network, Sequence[Row], int, int], Decoder]


class SharedDecoder:
    """Holds one copy of a prompt's keys and values for its group, and allocates the rest once."""

    def __init__(self, network: Network, prompts: Sequence[Row], copies: int, capacity: int, width: int = 0) -> None:
        """Prompts are padded on the left, to `width` at least."""
        self.network, self.groups, self.copies, self.capacity = network, len(prompts), copies, capacity
        device, self.width = network.device, max(width, *map(len, prompts))
        self.prompt_lengths = torch.tensor([len(prompt) for prompt in prompts], device=device)
        self.prompt_cache: dict[int, list[Tensor]] = {}  # layer -> keys, values [prompts, heads, width, dim]
        self.completion_cache: dict[int, list[Tensor]] = {}  # layer -> keys, values [rows, heads, capacity, dim]
        self.length = 0
        self.span = 0  # how much of `completion_cache` attention reads; what lies past `length` is masked
        self.cursor = self._tensor("cursor", [1], self.prompt_lengths)  # where the newest input goes

        self.tree: PrefixTree | None = PrefixTree(prompts, device, network.flash)
        padded = [torch.nn.functional.pad(path, (self.width - len(path), 0)) for path in self.tree.paths]
        self.nodes = torch.stack(padded).to(device)
        self.hidden = network.run(self.tree, shunt_attention=self)[self.nodes[:, -1]]
        self.tree = None
        self._place(torch.arange(self.groups, device=device) * copies)

    def feed(self, inputs: Inputs) -> None:
        self.cursor.fill_(self.length)
        self.span = self.length = self.length + 1
        self.hidden = self.forward(inputs)

    @torch.inference_mode()  # A token is thousands of small operations, and this spares each some bookkeeping.
    def forward(self, inputs: Inputs) -> Tensor:
        self._look_back_from(self.cursor)
        return self.network.hidden(inputs, position_ids=self.row_lengths[:, None] + self.cursor, shunt_attention=self)

    def select(self, rows: Tensor) -> None:
        groups = self.slots[rows] // self.copies
        within = torch.arange(len(rows), device=rows.device) - torch.searchsorted(groups, groups)
        self._place(groups * self.copies + within)
        for caches in self.completion_cache.values() if self.length else ():
            for cache in caches:
                cache[: len(rows), :, : self.length] = cache[rows, :, : self.length]

    def forget_stale_entries(self) -> None:
        """For decoders that read past a row's end. Masked entries count too, since zero times NaN is NaN."""
        for caches in self.completion_cache.values():
            for cache in caches:
                cache.zero_()

    def _tensor(self, name: Hashable, shape: Sequence[int], like: Tensor) -> Tensor:
        """Memory for whatever `forward` reads."""
        return like.new_empty(shape)

    def _held(self, name: Hashable, values: Tensor) -> Tensor:
        return self._tensor(name, values.shape, values).copy_(values)

    def _rows_to_run(self) -> int:
        return len(self.slots)

    def _place(self, slots: Tensor) -> None:
        """Give each row its place among all groups' copies, and work out how rows are sorted into groups and back."""
        self.slots, live = slots, torch.arange(len(slots), device=slots.device)
        row_in = slots.new_zeros(self.groups * self.copies).index_copy_(0, slots, live).view(self.groups, 1, -1)
        slots = torch.cat([slots, slots[-1].expand(self._rows_to_run() - len(slots))])[:, None]
        self.row_lengths = self._held("row lengths", self.prompt_lengths[slots[:, 0] // self.copies])
        self._orders = {}
        for heads in {keys.shape[1] for keys, _ in self.prompt_cache.values()}:
            head = torch.arange(heads, device=slots.device)
            there = row_in * heads + head[:, None]
            back = (slots // self.copies * heads + head) * self.copies + slots % self.copies
            self._orders[heads] = [self._held((heads, n), order.flatten()) for n, order in enumerate((there, back))]

    def _look_back_from(self, cursors: Tensor) -> None:
        """Mask the prompts' padding, and what each row has not written yet."""
        places = torch.arange(-self.width, self.span, device=cursors.device)
        self.age = (cursors[:, None] - places)[:, None, None]
        self.masked = (places < -self.row_lengths[:, None, None, None]) | (self.age < 0)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        model_dtype, dtype = query.dtype, self.network.cache_dtype
        if self.tree is not None:
            self.prompt_cache[layer], self.completion_cache[layer] = [], []
            for name, x in (("keys", key[0].to(dtype)), ("values", value[0].to(dtype))):
                shape = (self.groups * self.copies, len(x), self.capacity, x.shape[2])
                self.prompt_cache[layer].append(self._held((layer, "prompt", name), x[:, self.nodes].transpose(0, 1)))
                self.completion_cache[layer].append(self._tensor((layer, name), shape, x))
            return self.tree.attend(layer, query, key, value, options)

        query, key, value = (x.to(dtype) for x in (query, key, value))
        for cache, new in zip(self.completion_cache[layer], (key, value), strict=True):
            cache[: len(new)].index_copy_(2, self.cursor, new)
        return self._read(layer, query, options).to(model_dtype)

    def _read(self, layer: int, query: Tensor, options: AttentionOptions) -> Tensor:
        """Attention for one query in each of the first rows."""
        rows, heads = len(query), self.prompt_cache[layer][0].shape[1]
        prompt_keys, prompt_values = (cache.flatten(0, 1) for cache in self.prompt_cache[layer])
        keys, values = (cache[:rows, :, : self.span].flatten(0, 1) for cache in self.completion_cache[layer])
        there, back = self._orders[heads]

        def by_group(x: Tensor, matrices: Tensor, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
            """Multiply each row by its own group's matrix, without copying that."""
            grouped = x.index_select(0, there).view(len(matrices), -1, x.shape[2])
            return product(grouped, matrices).view(len(there), x.shape[1], -1).index_select(0, back)

        query = query.reshape(rows * heads, -1, query.shape[-1])  # heads that share a key
        score = partial(attention_scores, scale=options.scale)
        scores = torch.cat([by_group(query, prompt_keys.mT, score), score(query, keys.mT)], dim=2)
        scores = options.cap(scores).unflatten(0, (rows, heads)).masked_fill_(self.masked, -torch.inf)
        if options.window:
            scores.masked_fill_(self.age >= options.window, -torch.inf)
        weights = scores.softmax(-1).to(values.dtype)
        of_prompt, of_completion = weights.flatten(0, 1).split([self.width, self.span], dim=2)
        output = by_group(of_prompt, prompt_values, torch.bmm).baddbmm_(of_completion, values)
        return output.view(rows, 1, -1, output.shape[-1])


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

    def __init__(self, kind: DecoderKind, network: Network, prompts: Sequence[Row], copies: int, capacity: int) -> None:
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
