"""Two LoRA blocks on the linear layers of a frozen model: y = W x + scale (B_d A_d x + B_q A_q x)."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial

import torch
from torch import Tensor, nn

from shunt.core.errors import InputError
from shunt.core.records import View
from shunt.core.seeds import derive_seed
from shunt.trainer.adapter.folding import Fold
from shunt.trainer.adapter.linear import FrozenLinear, Product, frozen_forward, is_quantized, shape_of
from shunt.trainer.records import BLOCKS_IN_VIEW, BlockName

HEAD = "visual_head."  # begins the name of each parameter that is not LoRA


def initial_lora(layers: Mapping[str, nn.Module], rank: int, seed: int) -> dict[str, Tensor]:
    """PEFT's usual start: A uniform within 1/sqrt(inputs), B zero."""
    generator = torch.Generator().manual_seed(seed)
    tensors = {}
    for name, layer in layers.items():
        outputs, inputs = shape_of(layer)
        tensors[f"{name}.lora_A"] = (2 * torch.rand(rank, inputs, generator=generator) - 1) / inputs**0.5
        tensors[f"{name}.lora_B"] = torch.zeros(outputs, rank)
    return tensors


class Block:
    """Named fp32 parameters that are views of one flat buffer, as their gradients are of another.

    Stepping, clipping, checking and summing over ranks are then one operation each.
    """

    def __init__(self, tensors: Mapping[str, Tensor], device: torch.device) -> None:
        self.flat = nn.Parameter(torch.cat([tensor.flatten() for tensor in tensors.values()]).to(device))
        self.gradient = self.flat.grad = torch.zeros_like(self.flat)
        self.shapes = {name: tensor.shape for name, tensor in tensors.items()}
        self.parameters = {name: nn.Parameter(values) for name, values in self.by_name(self.flat.data).items()}
        for name, gradient in self.by_name(self.gradient).items():
            self.parameters[name].grad = gradient

    def by_name(self, flat: Tensor) -> dict[str, Tensor]:
        """Named views of a buffer that is laid out like the weights."""
        parts = flat.split([shape.numel() for shape in self.shapes.values()])
        return {name: part.view(shape) for (name, shape), part in zip(self.shapes.items(), parts, strict=True)}

    def flatten(self, tensors: Mapping[str, Tensor]) -> Tensor:
        if {name: tensor.shape for name, tensor in tensors.items()} != self.shapes:
            raise InputError("the saved blocks do not fit this model and rank; use the run's own settings")
        return torch.cat([tensors[name].flatten() for name in self.shapes]).to(self.flat.device)

    def load(self, tensors: Mapping[str, Tensor]) -> None:
        self.flat.data.copy_(self.flatten(tensors))

    def tensors(self) -> dict[str, Tensor]:
        return self.by_name(self.flat.detach())

    def lora(self, layer: str) -> tuple[Tensor, Tensor]:
        return self.parameters[f"{layer}.lora_A"], self.parameters[f"{layer}.lora_B"]

    @property
    def is_blank(self) -> bool:
        return not any(values.any() for name, values in self.parameters.items() if not name.endswith("lora_A"))


class Adapter:
    """Takes over the layers' forward and leaves the module tree alone, so names match the checkpoint's."""

    def __init__(
        self,
        layers: Mapping[str, nn.Module],
        heads: Mapping[str, Tensor],
        rank: int,
        seed: int,
        device: torch.device,
        scale: float = 1.0,
        siblings: Sequence[Sequence[str]] = (),
    ) -> None:
        """`siblings` are the sets of layers that read the same input."""
        self.layers = dict(layers)
        self.rank, self.scale = rank, scale
        self.blocks: dict[BlockName, Block] = {}
        for block in BLOCKS_IN_VIEW["full"]:
            tensors = initial_lora(layers, rank, derive_seed(seed, block))
            for name, values in heads.items():
                tensors[HEAD + name] = values if block == "deployed" else torch.zeros_like(values)
            self.blocks[block] = Block(tensors, device)
        self._active: list[Block] = []
        self._folds = [Fold({name: layers[name] for name in names}, len(self.blocks) * rank) for names in siblings]
        self._folded: dict[str, Product] = {}
        for name, layer in layers.items():
            layer.forward = partial(self._forward, name, layer.forward)

    def _forward(self, name: str, base: Product, x: Tensor) -> Tensor:
        if name in self._folded:
            return self._folded[name](x)
        layer, rows = self.layers[name], x.reshape(-1, x.shape[-1])
        loras = [block.lora(name) for block in self._active]
        if loras and type(layer) is nn.Linear and rows.dtype != torch.float16:
            y = FrozenLinear.apply(rows, *(matrix.to(rows.dtype) for matrix in loras.pop(0)), layer, self.scale)
        else:
            y = frozen_forward(layer, base, rows)
        for a, b in loras:
            if y.dtype == torch.float16:  # too narrow for a weight's gradient, which sums over tokens
                y = y.add((rows.float() @ a.T @ b.T).half(), alpha=self.scale)
            else:  # What bitsandbytes returns may be a view, which autograd does not let anyone change.
                add = y.addmm if is_quantized(layer) else y.addmm_
                y = add(rows @ a.to(y.dtype).T, b.to(y.dtype).T, alpha=self.scale)
        return y.view(*x.shape[:-1], y.shape[-1])

    def head(self, name: str) -> Tensor:
        """A visual head's weights in the current view: the sum of its blocks'."""
        nothing = torch.zeros_like(self.blocks["deployed"].parameters[HEAD + name])
        return sum((block.parameters[HEAD + name] for block in self._active), nothing)

    @contextmanager
    def view(self, view: View) -> Iterator[None]:
        before, self._active = self._active, [self.blocks[block] for block in BLOCKS_IN_VIEW[view]]
        try:
            yield
        finally:
            self._active = before

    @contextmanager
    def folded(self) -> Iterator[None]:
        """Run the current view in as few products as its precision allows. No gradient flows."""
        try:
            for fold in self._folds if self._active else ():
                loras = [[block.lora(name) for block in self._active] for name in fold.names]
                downs = [torch.cat([a for a, _ in lora]).detach() for lora in loras]
                ups = [self.scale * torch.cat([b for _, b in lora], dim=1).detach() for lora in loras]
                self._folded |= fold.products(downs, ups)
            yield
        finally:
            self._folded = {}

    def copy_of_weights(self) -> dict[BlockName, Tensor]:
        return {name: block.flat.detach().clone() for name, block in self.blocks.items()}

    def trial_weights(self, noise: float, seed: int) -> dict[BlockName, Tensor]:
        """The weights with noise on them, for checks. At the start B is zero, which hides any fault in applying it."""
        generator = torch.Generator(self.blocks["deployed"].flat.device).manual_seed(seed)
        return {
            name: torch.empty_like(block.gradient).normal_(0, noise, generator=generator).add_(block.flat.detach())
            for name, block in self.blocks.items()
        }

    @contextmanager
    def using(self, weights: Mapping[BlockName, Tensor]) -> Iterator[None]:
        """Swap in other flat weights, such as the reference's, for a while."""
        before = self.copy_of_weights()
        try:
            for name, block in self.blocks.items():
                block.flat.data.copy_(weights[name])
            yield
        finally:
            for name, block in self.blocks.items():
                block.flat.data.copy_(before[name])
