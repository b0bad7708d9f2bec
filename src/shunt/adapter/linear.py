"""The kinds of linear layer that take LoRA: torch's, GPT-2's transposed one, and bitsandbytes' 4-bit one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Product = Callable[[Tensor], Tensor]


def is_quantized(layer: nn.Module) -> bool:
    return type(layer).__name__ == "Linear4bit"


def is_linear(layer: nn.Module) -> bool:
    """A subclass with a forward of its own, such as a router, need not return W x. Falcon's does."""
    plain = type(layer).forward in (nn.Linear.forward, Conv1D.forward)
    return plain or is_quantized(layer) or type(layer).__name__ == "FalconLinear"


def weight_of(layer: nn.Module) -> Tensor:
    """An unquantised layer's matrix as [out, in]."""
    assert isinstance(layer.weight, Tensor)
    return layer.weight.T if isinstance(layer, Conv1D) else layer.weight


def shape_of(layer: Any) -> tuple[int, ...]:
    """Outputs and inputs. A quantised layer's weight is a column of bytes."""
    return (layer.out_features, layer.in_features) if is_quantized(layer) else tuple(weight_of(layer).shape)


def packs(weight: Tensor) -> bool:
    """Whether oneDNN has a layout for this matrix that is far faster with few rows."""
    native = weight.dtype == torch.float32 or (weight.dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return native and weight.is_cpu and torch.backends.mkldnn.is_available()


def fast_product(weight: Tensor, bias: Tensor | None) -> Product:
    """x -> x W' + bias, for few rows and no gradient."""
    if not packs(weight):
        return partial(nn.functional.linear, weight=weight, bias=bias)
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
    product = torch.ops.mkldnn._linear_pointwise.default
    return lambda x: product(x, packed, bias, "none", [], "")
