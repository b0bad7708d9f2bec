"""Counts the work of the GPU's paths without a GPU: operations for a decoded token, and pairs that attention scores."""

import argparse
import random
from collections import Counter
from itertools import pairwise
from unittest import mock

import torch
import transformers
from shapes import SHAPES
from torch.utils._python_dispatch import TorchDispatchMode

from shunt.trainer.adapter.blocks import Adapter
from shunt.trainer.policy import tree_attention
from shunt.trainer.policy.attention import AttentionOptions
from shunt.trainer.policy.inputs import Inputs
from shunt.trainer.policy.layers import siblings
from shunt.trainer.policy.layouts import PrefixTree
from shunt.trainer.policy.network import Network
from shunt.trainer.policy.norms import fuse_norms
from shunt.trainer.sampling.decoders import SharedDecoder

TILE = 64  # FlashAttention scores queries and keys in tiles, and skips only those that are wholly masked.


class Operations(TorchDispatchMode):
    """Of torch's dispatcher, without those that only make a view or reserve memory."""

    def __init__(self) -> None:
        super().__init__()
        self.counts = Counter()

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        name = operation.overloadpacket.__name__
        if not (operation.is_view or "empty" in name or name == "_unsafe_view"):
            self.counts[name] += 1
        return operation(*arguments, **options or {})


def as_on_a_gpu(x: torch.Tensor, *_: object) -> torch.Tensor:
    """There, `rms_norm` is one kernel, which needs contiguous input. Elsewhere torch takes it apart."""
    return x.contiguous().renorm(2, 0, 1)


def with_float32_output(first: torch.Tensor, second: torch.Tensor, out_dtype: object = None) -> torch.Tensor:
    """One operation, in place of the `bmm` that only a GPU has."""
    return torch.zeros(*first.shape[:2], second.shape[2], dtype=out_dtype or first.dtype)


@torch.no_grad()
def operations(shape: str) -> Counter:
    """The model's pass for one token of 8 × 8 rollouts in bfloat16, as a CUDA graph holds it."""
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.Qwen3Config(**SHAPES[shape] | {"vocab_size": 256, "intermediate_size": 8, "hidden_size": 8}),
        dtype=torch.bfloat16,
    )
    fuse_norms(model.requires_grad_(False))
    network = Network(model)
    layers = {name: layer for name, layer in model.model.named_modules() if isinstance(layer, torch.nn.Linear)}
    adapter = Adapter(layers, {}, 32, 0, network.device, siblings=siblings(network, layers, (1, 2)))
    network.share_prefixes(True)
    network.cache_dtype = torch.bfloat16
    with (
        mock.patch("shunt.trainer.adapter.linear.has_one_dnn", return_value=False),
        mock.patch("torch.bmm", with_float32_output),
        mock.patch("torch.nn.functional.rms_norm", as_on_a_gpu),
        adapter.view("deployed"),
        adapter.folded(),
    ):
        decoder = SharedDecoder(network, [(n, 1, 2) for n in range(8)], 8, 4)
        decoder.select(torch.arange(64) // 8)
        inputs = Inputs.of([[3]] * 64, network.device)
        decoder.feed(inputs)
        with Operations() as counted:
            decoder.feed(inputs)
    return counted.counts


def pairs(prompt: int, new: int, groups: int = 2, seed: int = 0) -> dict[str, float]:
    """Computed over needed pairs of a query and a key, for groups of 8 answers of half to all of `new` tokens."""
    rng = random.Random(seed)

    def text(length: int) -> tuple[int, ...]:
        return tuple(rng.choices(range(4), k=length))  # so few tokens that answers often begin alike

    prompts = [text(prompt) for _ in range(groups)]
    rows = [start + text(rng.randint(new // 2, new)) for start in prompts for _ in range(8)]
    nodes, found = PrefixTree(rows, torch.device("cpu")).nodes, {}
    for device, step in tree_attention.BLOCK_STEP.items():
        blocks = tree_attention.query_blocks(nodes, step)
        found[f"masked blocks, {device}"] = sum((b - a) * len(nodes.seen_by(a, b)) for a, b in blocks)
    chains = tree_attention.Chains(nodes, AttentionOptions(1.0, None, None), nodes.end)
    lengths = zip(*([b - a for a, b in pairwise(offsets.tolist())] for offsets in chains.offsets), strict=True)
    found["FlashAttention"] = sum(
        TILE * TILE * -(-(keys - queries + min(start + TILE, queries)) // TILE)
        for queries, keys in lengths
        for start in range(0, queries, TILE)
    )
    return {name: count / int((nodes.depth + 1).sum()) for name, count in found.items()}


if __name__ == "__main__":
    argparse.ArgumentParser(description=__doc__).parse_args()
    counts = operations("0.6B")
    print(f"{counts.total()} operations a token:", ", ".join(f"{n} {name}" for name, n in counts.most_common(12)))
    for prompt, new in ((384, 320), (384, 64), (1536, 1536)):
        print(f"{prompt}+{new}:", "; ".join(f"{name} {ratio:.2f}×" for name, ratio in pairs(prompt, new).items()))
