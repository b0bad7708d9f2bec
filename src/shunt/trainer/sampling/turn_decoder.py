"""A cache that lasts from turn to turn, with rows of any length that pause and go on by themselves."""

import math
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from shunt.trainer.policy.attention import AttentionOptions, masked_attention
from shunt.trainer.policy.inputs import Inputs, Row
from shunt.trainer.policy.network import Network
from shunt.trainer.sampling.decoders import SharedDecoder


class Stretch(NamedTuple):
    """New tokens for rows that are alike so far. They are computed once, and written to each row's slot."""

    ids: Row
    slots: list[int]
    start: int  # the slots' length before


class TurnDecoder(SharedDecoder):
    def __init__(self, network: Network, prompts: Sequence[Row], capacity: int, token_budget: int) -> None:
        """A row for each prompt. Those with the same prompt share its keys and values, in sets of one size."""
        copies = math.gcd(*Counter(prompts).values())
        order = sorted(range(len(prompts)), key=prompts.__getitem__)
        super().__init__(network, [prompts[row] for row in order[::copies]], copies, capacity)
        self.forget_stale_entries()
        self.token_budget, self.slot_of = token_budget, {row: slot for slot, row in enumerate(order)}
        self._place(torch.arange(len(prompts), device=network.device))
        self.states, self.lengths = self.hidden[self.slots // copies], [0] * len(prompts)
        first_with = {prompts[row]: slot for row, slot in self.slot_of.items()}
        self.twin = [first_with[prompts[row]] for row in order]  # With its length, it names a slot's history.

    def newest_states(self, rows: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Of the distinct histories among these rows, and which is each row's."""
        slots = [self.slot_of[row] for row in rows]
        distinct = {(self.twin[slot], self.lengths[slot]): slot for slot in slots}
        place = {history: n for n, history in enumerate(distinct)}
        return self.states[list(distinct.values())], [place[self.twin[slot], self.lengths[slot]] for slot in slots]

    def extend(self, additions: Mapping[int, Row]) -> None:
        """Append tokens to these rows. The others wait."""
        alike: dict[tuple[int, int, Row], list[int]] = defaultdict(list)
        for row, ids in additions.items():
            slot = self.slot_of[row]
            alike[self.twin[slot], self.lengths[slot], ids].append(slot)
        stretches = [Stretch(ids, slots, start) for (_, start, ids), slots in alike.items()]
        self._one_each = all(len(stretch.ids) == 1 for stretch in stretches)
        batches: dict[int, list[Stretch]] = defaultdict(list)
        for stretch, total in zip(stretches, accumulate(len(one.ids) for one in stretches), strict=True):
            batches[0 if self._one_each else total // self.token_budget].append(stretch)
        for batch in batches.values():
            self._run(batch)

    def _run(self, stretches: Sequence[Stretch]) -> None:
        device, self._stretches = self.network.device, stretches
        self._leaders = torch.tensor([stretch.slots[0] for stretch in stretches], device=device)
        members = [(slot, n, stretch.start) for n, stretch in enumerate(stretches) for slot in stretch.slots]
        self._members, self._their_stretch, self._their_start = torch.tensor(members, device=device).T
        sizes = torch.tensor([len(stretch.ids) for stretch in stretches], device=device)
        places = torch.tensor([one.start + n for one in stretches for n in range(len(one.ids))], device=device)
        positions = self.prompt_lengths[self._leaders // self.copies].repeat_interleave(sizes) + places
        if self._one_each:
            self.span = 1 + max(stretch.start for stretch in stretches)
            self._look_back_from(torch.zeros_like(self.slots).index_copy_(0, self._leaders, places))
        inputs = Inputs.of([[token for stretch in stretches for token in stretch.ids]], device)
        hidden = self.network.hidden(inputs, position_ids=positions[None], shunt_attention=self)
        self.states[self._members] = hidden[sizes.cumsum(0) - 1][self._their_stretch]
        for ids, slots, start in stretches:
            for slot in slots:
                self.twin[slot], self.lengths[slot] = slots[0], start + len(ids)

    def attend(self, layer: int, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self.tree is not None:
            return super().attend(layer, query, key, value, options)
        caches = self.completion_cache[layer]
        model_dtype, (query, *new) = query.dtype, (x.to(caches[0].dtype) for x in (query, key, value))
        if not self._one_each:
            parts = (x.split([len(stretch.ids) for stretch in self._stretches], dim=2) for x in (query, *new))
            outputs = [self._attend_in(layer, options, *each) for each in zip(self._stretches, *parts, strict=True)]
            return torch.cat(outputs).flatten(1, 2)[None].to(model_dtype)
        for cache, values in zip(caches, new, strict=True):
            cache[self._members, :, self._their_start] = values[0].transpose(0, 1)[self._their_stretch]
        # Every slot gets a query, so that the cache is read where it lies.
        queries = query.new_zeros(len(self.slots), query.shape[1], query.shape[3])
        output = self._read(layer, queries.index_copy_(0, self._leaders, query[0].transpose(0, 1)), options)
        return output[self._leaders].transpose(0, 1).to(model_dtype)

    def _attend_in(
        self, layer: int, options: AttentionOptions, stretch: Stretch, query: Tensor, *new: Tensor
    ) -> Tensor:
        slot, end = stretch.slots[0], stretch.start + len(stretch.ids)
        group, seen = slot // self.copies, []
        for prompt, cache, values in zip(self.prompt_cache[layer], self.completion_cache[layer], new, strict=True):
            cache[stretch.slots, :, stretch.start : end] = values
            seen.append(torch.cat([prompt[group, :, -self.prompt_lengths[group] :], cache[slot, :, :end]], dim=1)[None])
        places = torch.arange(seen[0].shape[2], device=query.device)
        age = places[-len(stretch.ids) :, None] - places
        mask = torch.where((age >= 0) & (age < (options.window or math.inf)), 0.0, -torch.inf).to(query.dtype)
        return masked_attention(query, seen[0], seen[1], mask, options)
