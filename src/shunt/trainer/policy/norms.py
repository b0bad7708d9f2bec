"""Runs a model's RMS norms as torch's own, which is one operation on a GPU in place of eight."""

import copy
import inspect
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from shunt.trainer.policy.recompute import recomputable


def fuse_norms(model: Any) -> dict[nn.Module, Callable[..., Any]]:
    """Returns the forwards that it replaced. Other norms, such as Gemma's, which adds 1 to its weight, stay."""
    replaced = {}
    for module in model.modules():
        epsilon: Any = getattr(module, "variance_epsilon", getattr(module, "eps", None))
        if type(module).__name__.endswith("RMSNorm") and _is_plain(module, epsilon):
            replaced[module] = module.forward
            module.forward = partial(_forward, module.forward, module.weight, epsilon)
    return replaced


def _is_plain(module: Any, epsilon: Any) -> bool:
    with suppress(Exception):  # It may have no weight, or want more arguments.
        twin, generator = copy.deepcopy(module).to("cpu", torch.float32), torch.Generator().manual_seed(0)
        twin.weight.data = torch.randn(twin.weight.shape, generator=generator)
        x = torch.randn(2, len(twin.weight), generator=generator) * epsilon**0.5  # so small that epsilon counts
        same = torch.allclose(twin(x), _rms_norm(x, twin.weight, epsilon), rtol=1e-4)
        return same and len(inspect.signature(module.forward).parameters) == 1
    return False


def _rms_norm(x: Tensor, weight: Tensor, epsilon: float) -> Tensor:
    return nn.functional.rms_norm(x, weight.shape, weight, epsilon)


def _forward(original: Callable[[Tensor], Tensor], weight: Tensor, epsilon: float, x: Tensor) -> Tensor:
    return recomputable(_rms_norm, x, weight, epsilon) if x.dtype == weight.dtype else original(x)
