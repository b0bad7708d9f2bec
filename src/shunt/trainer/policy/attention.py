"""Lets a layout, or the decoder's cache, stand in for a model's attention. The rest is the model's own."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface

IMPLEMENTATION = "shunt"


class Unsupported(Exception):
    """The model's attention does something that the shared paths do not."""


@dataclass(frozen=True)
class AttentionOptions:
    scale: float
    window: int | None
    softcap: float | None

    def cap(self, scores: Tensor) -> Tensor:
        return scores if self.softcap is None else (scores / self.softcap).tanh() * self.softcap


def masked_attention(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """[1, heads, tokens, dim] -> [tokens, keys' heads, heads for each, dim]. `mask` is added to the scores.

    If it is repeated for each head that shares a key, their queries are taken as one run, in larger products.
    """
    # Each key and its heads are a row of a batch, because CUDA's masked kernels want a key for every head.
    shape = (key.shape[1], -1, query.shape[2], value.shape[3])
    query = query.reshape(key.shape[1], -1, len(mask), query.shape[3])
    key, value = (x.transpose(0, 1).expand(-1, query.shape[1], -1, -1) for x in (key, value))
    if options.softcap is None:
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, scale=options.scale)
    else:
        scores = options.cap(query.float() @ key.float().mT * options.scale) + mask
        output = scores.softmax(-1).to(value.dtype) @ value
    return output.reshape(shape).permute(2, 0, 1, 3)


def attention_scores(queries: Tensor, keys: Tensor, scale: float) -> Tensor:
    """[n, queries, dim] and [n, dim, keys] -> float32. Only a GPU takes 16 bits here.

    Scores can be in the thousands, as from Qwen2's biases, and 16 bits would round their differences away.
    """
    if keys.dtype != torch.float32:
        return torch.bmm(queries, keys, out_dtype=torch.float32).mul_(scale)
    return queries.new_empty(*queries.shape[:2], keys.shape[2]).baddbmm_(queries, keys, beta=0, alpha=scale)


def _attention(module: Any, query: Tensor, key: Tensor, value: Tensor, *_: Any, **given: Any) -> tuple[Tensor, None]:
    window = given.get("sliding_window")
    # A window is usually longer than any self-check, so a wrong one has to be caught by its settings.
    if window != _configured_window(module) or any(given.get(k) is not None for k in ("s_aux", "position_bias")):
        raise Unsupported("its attention has sinks, a bias or an undeclared window")
    options = AttentionOptions(given.get("scaling") or query.shape[-1] ** -0.5, window, given.get("softcap"))
    return given["shunt_attention"].attend(id(module), query, key, value, options), None


def _configured_window(module: Any) -> int | None:
    kinds = getattr(module.config, "layer_types", None)
    if kinds and kinds[module.layer_idx] == "full_attention":
        return None
    return getattr(module.config, "sliding_window", None) or None


def has_only_attention(config: Any) -> bool:
    """False for recurrent, convolutional and chunked layers, which would leak between a tree's branches."""
    return set(getattr(config, "layer_types", None) or ()) <= {"full_attention", "sliding_attention"}


AttentionInterface.register(IMPLEMENTATION, _attention)
