"""Keeps the cheapest activations out of memory, and computes them again in the backward pass.

No matrix product is repeated, so it costs next to no time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


def recomputable(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """The function's result. If the backward pass needs it, the arguments are kept in its place."""
    result: Any = function(*arguments)
    if result.requires_grad:
        kept = [partial(_unchanged, x.detach(), x._version) if torch.is_tensor(x) else x for x in arguments]
        result.shunt_recipe = lambda: function(*(x() if callable(x) else x for x in kept))
    return result


def recomputing() -> torch.autograd.graph.saved_tensors_hooks:
    return torch.autograd.graph.saved_tensors_hooks(_recipe, lambda recipe: recipe())


def _recipe(saved: Tensor) -> Callable[[], Tensor]:
    whole: Any = saved if saved._base is None else saved._base
    node, shape, place = whole.grad_fn, saved.shape, (saved.stride(), saved.storage_offset())
    if whole._version == 0 and (recipe := getattr(whole, "shunt_recipe", None)):
        return lambda: recipe().as_strided(shape, *place)
    # A gated MLP. The node that made a tensor holds its inputs, and lets go only after the tensor's users have run.
    if whole._version == 0 and whole.numel() == saved.numel() and whole.is_contiguous() and saved.is_contiguous():
        if _is_silu(node):
            return lambda: torch.nn.functional.silu(node._saved_self).view(shape)
        if node and node.name() == "MulBackward0" and _is_silu(node.next_functions[0][0]) and node.next_functions[1][0]:
            return lambda: (node._saved_self * node._saved_other).view(shape)
    return partial(_unchanged, saved.detach(), saved._version)


def _unchanged(kept: Tensor, version: int) -> Tensor:
    """Autograd's own check, which it leaves out under hooks."""
    if kept._version != version:
        raise RuntimeError("a tensor that the backward pass needs was modified in place")
    return kept


def _is_silu(node: Any) -> bool:
    return node is not None and node.name() == "SiluBackward0"
