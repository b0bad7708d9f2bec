"""Attention over a prefix tree, in which a node sees its ancestors alone. Tensors are [1, heads, nodes, dim]."""

from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

from shunt.trainer.policy.attention import AttentionOptions, Unsupported, masked_attention
from shunt.trainer.policy.recompute import recomputable

# Smaller blocks skip more masked pairs, and cost more calls.
BLOCK_STEP, LARGEST_BLOCK = {"cpu": 32, "cuda": 64}, 1024
WASTE = 1.25  # A block grows while it computes at most this many times the pairs that it needs.


class Nodes(NamedTuple):
    """In depth-first order, on the CPU. Node k is an ancestor of node q exactly if k <= q < end[k]."""

    end: Tensor
    depth: Tensor
    first: int  # The nodes before it have keys and no queries.

    def seen_by(self, start: int, stop: int) -> Tensor:
        """The nodes that any from `start` up to `stop` sees."""
        return (self.end[:stop] > start).nonzero()[:, 0]

    @property
    def chain_starts(self) -> list[int]:
        """In a chain, each node is the child of the one before."""
        branches = (self.depth[self.first :].diff() != 1).nonzero()[:, 0] + self.first + 1
        return [self.first, *branches.tolist()]


class MaskedBlocks:
    """Blocks of queries, each with the keys that any of them sees and a mask. It runs anywhere."""

    def __init__(self, nodes: Nodes, options: AttentionOptions, like: Tensor, key_heads: int) -> None:
        """`like` is a query."""
        # A CPU's backward pass shares the runs out among its threads, so each thread must get one.
        heads_in_a_run = like.shape[1] // key_heads if like.is_cpu and key_heads >= torch.get_num_threads() else 1
        self.options, self.sizes, self.blocks = options, list[int](), list[tuple[Tensor, Tensor]]()
        end, depth = nodes.end.to(like.device), nodes.depth.to(like.device)
        for start, stop in query_blocks(nodes, BLOCK_STEP[like.device.type]):
            keys = nodes.seen_by(start, stop).to(like.device)
            queries = torch.arange(start, stop, device=like.device)[:, None]
            visible = (keys <= queries) & (queries < end[keys])
            if options.window:
                visible &= depth[queries] - depth[keys] < options.window
            self.sizes.append(stop - start)
            self.blocks.append((keys, torch.where(visible, 0.0, -torch.inf).to(like.dtype).repeat(heads_in_a_run, 1)))

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        outputs = [
            masked_attention(queries, _gathered(key, 2, keys), _gathered(value, 2, keys), mask, self.options)
            for queries, (keys, mask) in zip(query.split(self.sizes, dim=2), self.blocks, strict=True)
        ]
        return recomputable(lambda *parts: torch.cat(parts).contiguous(), *outputs).flatten(1, 2)[None]


class Chains:
    """One call of FlashAttention's kernel for variable lengths: a sequence for each chain, after its ancestors' keys.

    It needs no mask, a GPU, and 16 bits.
    """

    def __init__(self, nodes: Nodes, options: AttentionOptions, like: Tensor) -> None:
        if options.softcap is not None:
            raise Unsupported("its attention caps its scores")
        chains = list(pairwise([*nodes.chain_starts, len(nodes.end)]))
        keys = [nodes.seen_by(start, stop) for start, stop in chains]
        lengths = [[stop - start for start, stop in chains], list(map(len, keys))]  # of queries, and of keys
        self.options, self.keys, self.longest = options, torch.cat(keys).to(like.device), list(map(max, lengths))
        self.offsets = [torch.tensor([0, *accumulate(each)], dtype=torch.int32).to(like.device) for each in lengths]

    def __call__(self, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        query, key, value = (x[0].transpose(0, 1) for x in (query, key, value))
        key, value = (_gathered(x, 0, self.keys) for x in (key, value))
        return flash_attention(query, key, value, self.offsets, self.longest, self.options)[None]


def flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    offsets: Sequence[Tensor],
    longest: Sequence[int],
    options: AttentionOptions,
) -> Tensor:
    """Causal, with a sequence's last query at its last key. Torch's `varlen_attn` wraps this, anew in each version."""
    window = {"window_size_left": options.window - 1, "window_size_right": 0} if options.window else {}
    kernel, dropout, causal, debug = torch.ops.aten._flash_attention_forward, 0.0, True, False
    return kernel(query, key, value, *offsets, *longest, dropout, causal, debug, scale=options.scale, **window)[0]


def query_blocks(nodes: Nodes, step: int) -> Iterator[tuple[int, int]]:
    """Runs of queries, cut at the starts of chains and after every `step` nodes within one."""
    chains = pairwise([*nodes.chain_starts, len(nodes.end)])
    cuts = [*(cut for start, stop in chains for cut in range(start, stop, step)), len(nodes.end)]
    depths, needed = nodes.depth.tolist(), [0, *(nodes.depth + 1).cumsum(0).tolist()]
    start = nodes.first
    while start < len(nodes.end):
        stops = cuts[bisect_right(cuts, start) : bisect_right(cuts, start + LARGEST_BLOCK)]
        stop = max(
            stop
            for stop in stops
            if (size := stop - start) <= step or size * (depths[start] + size) <= WASTE * (needed[stop] - needed[start])
        )
        yield start, stop
        start = stop


def _gathered(x: Tensor, dim: int, nodes: Tensor) -> Tensor:
    return recomputable(torch.index_select, x, dim, nodes)
