"""The kinds of linear layer that take LoRA: torch's, GPT-2's transposed one, and bitsandbytes' 4-bit one."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

Product = Callable[[Tensor], Tensor]

LARGE_PRODUCT = 1 << 24  # multiplications, from which it pays that oneDNN compiles a kernel for each shape
WIDE = 2048  # as in models from about 1B parameters, where a second copy on a CPU costs more than it gains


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


def stays_in_place(layer: Any) -> bool:
    """Whether decoding reads its weights where they are, and does not join them with other layers' in a copy."""
    return is_quantized(layer) or (layer.weight.is_cpu and min(shape_of(layer)) >= WIDE)


def has_one_dnn(dtype: torch.dtype, device: torch.device) -> bool:
    native = dtype == torch.float32 or (dtype == torch.bfloat16 and torch.cpu._is_avx512_bf16_supported())
    return native and device.type == "cpu" and torch.backends.mkldnn.is_available()


def packs(dtype: torch.dtype, device: torch.device, width: int) -> bool:
    """Whether a matrix whose shorter side is `width` is copied into oneDNN's layout, which is faster with few rows."""
    return has_one_dnn(dtype, device) and width < WIDE


def fast_product(weight: Tensor, bias: Tensor | None) -> Product:
    """x -> x W' + bias, for few rows and no gradient."""
    if packs(weight.dtype, weight.device, min(weight.shape)):
        packed = torch.ops.mkldnn._reorder_linear_weight(weight.contiguous(), 16)
        return partial(_one_dnn, weight=packed, bias=bias)
    product = _swapped if has_one_dnn(weight.dtype, weight.device) else nn.functional.linear
    return partial(product, weight=weight, bias=bias)


def _swapped(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """As (W x')'. oneDNN then packs the few rows of x, and reads W where it is."""
    y = _one_dnn(weight, x.reshape(-1, x.shape[-1]), None).T.contiguous().view(*x.shape[:-1], len(weight))
    return y if bias is None else y.add_(bias)


def frozen_forward(layer: nn.Module, forward: Product, rows: Tensor) -> Tensor:
    """`forward(rows)`, in the faster library."""
    if type(layer) is nn.Linear and _suits_one_dnn(rows, layer.weight):
        return FrozenLinear.apply(rows, None, None, layer, 1.0)
    return forward(rows)


class FrozenLinear(torch.autograd.Function):
    """A frozen `nn.Linear`, with or without LoRA, as one node. Its input's two slopes then add up within a product."""

    @staticmethod
    def forward(ctx: Any, rows: Tensor, a: Tensor | None, b: Tensor | None, layer: nn.Linear, scale: float) -> Tensor:
        ctx.weight, ctx.scale, output = layer.weight, scale, _product(rows, layer.weight, layer.bias)
        if a is None or b is None:
            return output
        ctx.save_for_backward(rows, a, b, low := (rows @ a.T).mul_(scale))
        return output.addmm_(low, b.T)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        slope, saved = upstream[0], ctx.saved_tensors
        of_rows = _product(slope, ctx.weight.T, None) if ctx.needs_input_grad[0] else None
        if not saved:
            return of_rows, None, None, None, None
        rows, a, b, low = saved
        of_low = (slope @ b).mul_(ctx.scale)
        return None if of_rows is None else of_rows.addmm_(of_low, a), of_low.T @ rows, slope.T @ low, None, None


def _suits_one_dnn(rows: Tensor, weight: Tensor) -> bool:
    """Torch leaves float32 to MKL, which on AMD's AVX-512 runs at half of oneDNN's speed."""
    is_large = rows.dtype == torch.float32 and len(rows) * weight.numel() >= LARGE_PRODUCT
    return is_large and has_one_dnn(weight.dtype, weight.device) and torch.backends.cpu.get_cpu_capability() == "AVX512"


def _product(rows: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return (_one_dnn if _suits_one_dnn(rows, weight) else nn.functional.linear)(rows, weight, bias)


def _one_dnn(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise.default(x, weight, bias, "none", [], "")
