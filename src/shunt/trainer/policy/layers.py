"""Chooses the layers that get the two blocks, and tells the user which weights training cannot change."""

import logging
import math
import re
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from shunt.core.errors import InputError
from shunt.trainer.adapter.linear import is_linear, is_quantized, shape_of, stays_in_place
from shunt.trainer.adapter.peft_options import matches
from shunt.trainer.policy.inputs import Row
from shunt.trainer.policy.network import Network

log = logging.getLogger("shunt")


def layers_to_train(network: Network, probe_row: Row, targets: Sequence[str] = ()) -> dict[str, nn.Module]:
    """The language model's linear layers but the output head, or the targets among them, by their whole names."""
    inside = set(network.language_model.modules()) - {network.head}
    modules = {name: module for name, module in network.model.named_modules() if module in inside}
    layers = {name: module for name, module in modules.items() if is_linear(module)}
    # A model may read a layer's weight without calling the layer. One row reaches only some of a layer's experts.
    learning = _inputs(network, layers, probe_row).keys() | {name for name in layers if "expert" in name}
    if learning and targets and "all-linear" not in targets:
        return _targeted(network.model, {name: layers[name] for name in layers if name in learning}, targets)
    matrices = {
        f"{name}.{key}".removesuffix(".weight"): (_size(module, weight), name in learning)
        for name, module in modules.items()
        if not isinstance(module, nn.Embedding | nn.Conv1d)  # These are frozen under any LoRA, as norms are.
        for key, weight in module.named_parameters(recurse=False)
        if weight.squeeze().ndim > 1 or (is_quantized(module) and key == "weight")
    }
    frozen = {name: size for name, (size, learns) in matrices.items() if not learns}
    if not learning:
        raise InputError(f"this model has no linear layer that LoRA can train, only {_kinds(frozen)}; use another")
    if frozen:
        log.warning(
            "These are not run as plain linear layers, so they stay frozen: %s. They hold %.1f%% of the weights "
            "in the language model's layers.",
            _kinds(frozen),
            100 * sum(frozen.values()) / sum(size for size, _ in matrices.values()),
        )
    return layers


def _targeted(model: nn.Module, trainable: Mapping[str, nn.Module], targets: Sequence[str]) -> dict[str, nn.Module]:
    for target in targets:
        if not any(matches(target, name) for name in trainable):
            raise InputError(
                f"--target-modules {target!r} matches no layer that Shunt can train. Give each name by itself, from "
                f"these: {_kinds(trainable)}. A regular expression must match a whole name, such as {min(trainable)}"
            )
    with_weights = [name for name, module in model.named_modules() if hasattr(module, "weight")]
    matched = [name for name in with_weights if any(matches(target, name) for target in targets)]
    if frozen := [name for name in matched if name not in trainable]:
        log.warning(
            "--target-modules also matches %d layer(s) that stay frozen, such as %s. Shunt trains only the language "
            "model's linear layers, without its output head.",
            len(frozen),
            frozen[0],
        )
    return {name: trainable[name] for name in matched if name in trainable}


def siblings(network: Network, layers: Mapping[str, nn.Module], probe_row: Row) -> list[list[str]]:
    """The layers, in sets that read the same input. One whose weights cannot be joined with others' is alone."""
    inputs, sets = _inputs(network, layers, probe_row), dict[int, list[str]]()
    for name, layer in layers.items():
        sets.setdefault(id(layer if stays_in_place(layer) else inputs.get(name, layer)), []).append(name)
    return list(sets.values())


def expert_matrices(model: nn.Module) -> list[Tensor]:
    """Of a mixture that stores its experts as one tensor, each as [experts, outputs, inputs]."""
    return [
        weight.mT if getattr(module, "is_transposed", False) else weight
        for module in model.modules()
        for weight in module.parameters(recurse=False)
        if weight.ndim == 3 and len(weight) == getattr(module, "num_experts", None)
    ]


@torch.no_grad()
def _inputs(network: Network, layers: Mapping[str, nn.Module], row: Row) -> dict[str, Tensor]:
    """Of the layers that are called for this row."""
    inputs: dict[str, Tensor] = {}
    with ExitStack() as hooks:
        for name, layer in layers.items():
            hooks.enter_context(layer.register_forward_pre_hook(partial(_record, inputs, name)))
        network.run(network.lay_out([row]))
    return inputs


def _record(inputs: dict[str, Tensor], name: str, _: nn.Module, given: tuple[Tensor, ...]) -> None:
    inputs[name] = given[0]


def _size(module: nn.Module, weight: Tensor) -> int:
    return math.prod(shape_of(module)) if is_quantized(module) else weight.numel()


def _kinds(names: Iterable[str]) -> str:
    """`model.layers.3.mlp.gate` and `model.layers.4.mlp.gate` are both `mlp.gate`."""
    return ", ".join(dict.fromkeys(re.sub(r"^.*?\.\d+\.", "", name) for name in names))
