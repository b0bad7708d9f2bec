"""The shared decoder as a CUDA graph: one launch for a token, in place of one for each operation."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from shunt.policy.inputs import Inputs, Row
from shunt.policy.network import Network
from shunt.sampling.decoders import SharedDecoder

SPAN = 128  # The cache is read in multiples of this, so one graph serves this many tokens.


def capture(forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
    """`forward` must read and write the same tensors every time, and be safe to repeat."""
    stream = torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        forward()  # Libraries set themselves up on first use, which cannot be captured.
    torch.cuda.current_stream().wait_stream(stream)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = forward()

    def replay() -> Tensor:
        graph.replay()
        return output

    return replay


class GraphDecoder(SharedDecoder):
    def __init__(self, network: Network, prompts: Sequence[Row], copies: int, capacity: int) -> None:
        super().__init__(network, prompts, copies, capacity)
        self._replay: Callable[[], Tensor] | None = None
        for caches in self.completion_cache.values():
            for cache in caches:
                cache.zero_()  # Masked entries are read too, and zero times NaN is NaN.

    def feed(self, inputs: Inputs) -> None:
        self.cursor.fill_(self.length)
        self.length += 1
        if self._replay is None or self.length > self.span:
            self.span = min(self.capacity, -(-self.length // SPAN) * SPAN)
            self._ids = inputs.ids.clone()
            self._replay = capture(partial(self.forward, Inputs(self._ids)))
        self._ids.copy_(inputs.ids)
        self.hidden = self._replay()

    def select(self, rows: Tensor) -> None:
        super().select(rows)
        self._replay = None
