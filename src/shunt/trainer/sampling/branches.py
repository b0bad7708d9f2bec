"""Lets rollouts branch from their prompts' rows in a decoder, and drops those that have finished."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from shunt.trainer.policy.inputs import Inputs, Row
from shunt.trainer.sampling.decoders import Decoder

GPU_DROP_BEFORE = 16  # Dropping rows moves the cache, which pays only with this many tokens to go.


class Branches:
    def __init__(self, decoder: Decoder, groups: int, size: int, room: int, eager: bool) -> None:
        """`eager` drops finished rollouts after every token, and lets those that are alike so far share a row."""
        self.decoder, self.room, self.eager, self.has_branched = decoder, room, eager, False
        self.place = {row: row // size for row in range(groups * size)}  # of each rollout in the decoder

    def newest_states(self, rows: Sequence[int]) -> tuple[Tensor, list[int]]:
        return self.decoder.hidden, [self.place[row] for row in rows]

    def extend(self, additions: Mapping[int, Row]) -> None:
        hidden, self.room = self.decoder.hidden, self.room - 1
        is_worth_moving = 2 * len(additions) <= len(hidden) and self.room >= GPU_DROP_BEFORE
        if self.eager or is_worth_moving or not self.has_branched:
            self._branch({row: (self.place[row], ids if self.eager else (row,)) for row, ids in additions.items()})
        # A finished rollout that keeps its row is fed anything.
        inputs = [next(iter(additions.values()))] * self.count
        for row, ids in additions.items():
            inputs[self.place[row]] = ids
        self.decoder.feed(Inputs.of(inputs, hidden.device))

    def _branch(self, histories: Mapping[int, tuple[int, Row]]) -> None:
        """Give each distinct history a row: a copy of the one that it comes from."""
        distinct = {history: place for place, history in enumerate(sorted(set(histories.values())))}
        if (origins := [origin for origin, _ in distinct]) != list(range(len(self.decoder.hidden))):
            self.decoder.select(torch.tensor(origins, device=self.decoder.hidden.device))
        self.place = {row: distinct[history] for row, history in histories.items()}
        self.count, self.has_branched = len(distinct), True
