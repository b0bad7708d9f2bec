"""The shared decoder as a CUDA graph: one launch for a token, in place of one for each operation."""

import math
from collections.abc import Callable, Hashable, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from shunt.trainer.policy.inputs import Inputs, Row
from shunt.trainer.policy.layers import expert_matrices
from shunt.trainer.policy.loading import first_line
from shunt.trainer.policy.network import Network
from shunt.trainer.policy.out_of_memory import is_out_of_memory
from shunt.trainer.sampling.decoders import SharedDecoder

SPAN = 128  # Prompts and answers are read in multiples of this, so that few shapes serve a whole run.
FEWEST_ROWS = 8


class CaptureFailed(Exception):
    """The decoder's pass cannot be captured in this shape."""


def copies_experts(network: Network) -> bool:
    """Whether a graph would hold a copy of each row's experts, which no memory plan could afford.

    Transformers makes those copies under capture, unless the GPU has a kernel for grouped products.
    """
    if not expert_matrices(network.language_model):
        return False
    is_hopper_or_blackwell = not torch.version.hip and torch.cuda.get_device_capability(network.device)[0] in (9, 10)
    return not (is_hopper_or_blackwell and network.model.dtype == torch.bfloat16)


class Graphs:
    """A graph for each shape, and the memory that they read. Both outlast a batch, so a shape is captured once."""

    def __init__(self) -> None:
        self.view: Hashable = None  # A graph has its view's weights built in.
        self.release()

    def release(self) -> None:
        self.prompt_width = 0  # the widest so far
        self._memory: dict[Hashable, Tensor] = {}
        self._replays: dict[Hashable, Callable[[], Tensor]] = {}
        self._pool: Any = None

    def tensor(self, name: Hashable, shape: Sequence[int], like: Tensor) -> Tensor:
        """Always at the same address, until a larger one is needed. That ends all graphs."""
        if name in self._memory and len(self._memory[name]) < math.prod(shape):
            del self._memory[name]
            self._replays, self._pool = {}, None
        if name not in self._memory:
            self._memory[name] = like.new_empty(math.prod(shape))
        return self._memory[name][: math.prod(shape)].view(*shape)

    def replay(self, shape: Hashable, forward: Callable[[], Tensor]) -> Tensor:
        """`forward` must read only this object's tensors and the weights, and be safe to repeat."""
        if (key := (self.view, shape)) not in self._replays:
            try:
                self._replays[key] = self._capture(forward)
            except RuntimeError as error:
                if is_out_of_memory(error):  # Fewer rows may do.
                    raise
                raise CaptureFailed(f"a capture failed ({first_line(error)})") from error
        return self._replays[key]()

    @cached_property
    def _stream(self) -> torch.cuda.Stream:
        """One for all captures: cuBLAS keeps a workspace for each stream that it has run on."""
        return torch.cuda.Stream()

    def _capture(self, forward: Callable[[], Tensor]) -> Callable[[], Tensor]:
        usual, graph = torch.cuda.current_stream(), torch.cuda.CUDAGraph()
        self._stream.wait_stream(usual)
        try:
            torch.cuda.set_stream(self._stream)
            forward()  # Libraries set themselves up on first use, which cannot be captured.
            with torch.cuda.graph(graph, pool=self._pool, stream=self._stream):
                output = forward()
        finally:  # When a capture fails, torch leaves its stream current.
            torch.cuda.set_stream(usual)
            usual.wait_stream(self._stream)
        self._pool = graph.pool()

        def replay() -> Tensor:
            graph.replay()
            return output

        return replay


class GraphDecoder(SharedDecoder):
    """Its rows are padded to a power of two, with copies of the last."""

    def __init__(self, graphs: Graphs, network: Network, prompts: Sequence[Row], copies: int, capacity: int) -> None:
        self.graphs = graphs
        graphs.prompt_width = max(graphs.prompt_width, _rounded_up(max(map(len, prompts))))
        super().__init__(network, prompts, copies, capacity, graphs.prompt_width)
        self.forget_stale_entries()

    def feed(self, inputs: Inputs) -> None:
        self.cursor.fill_(self.length)
        self.length += 1
        self.span, rows = min(self.capacity, _rounded_up(self.length)), len(self.row_lengths)
        ids = self._tensor("ids", (rows, 1), inputs.ids)
        ids[: len(self.slots)], ids[len(self.slots) :] = inputs.ids, inputs.ids[-1]
        shape = (self.groups, self.copies, self.width, self.capacity, rows, self.span)
        self.hidden = self.graphs.replay(shape, partial(self.forward, Inputs(ids)))[: len(self.slots)]

    def _tensor(self, name: Hashable, shape: Sequence[int], like: Tensor) -> Tensor:
        return self.graphs.tensor(name, shape, like)

    def _rows_to_run(self) -> int:
        return min(self.groups * self.copies, max(FEWEST_ROWS, 1 << (len(self.slots) - 1).bit_length()))


def _rounded_up(length: int) -> int:
    return -(-length // SPAN) * SPAN
