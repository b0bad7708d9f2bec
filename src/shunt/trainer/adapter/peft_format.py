"""Reads and writes PEFT's LoRA folders, and merges one into a model's weights."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from shunt.core.errors import InputError
from shunt.core.records import View
from shunt.trainer.adapter.blocks import Block
from shunt.trainer.adapter.linear import weight_of
from shunt.trainer.adapter.peft_options import is_targeted, unsupported_options
from shunt.trainer.records import BLOCKS_IN_VIEW, BlockName

Lora = dict[str, tuple[Tensor, Tensor]]  # layer name -> (A [rank, in], B [out, rank])
CONFIG_FILE, WEIGHTS_FILE = "adapter_config.json", "adapter_model.safetensors"
PREFIX = "base_model.model."
MALFORMED = (OSError, ValueError, KeyError, TypeError, AttributeError, ArithmeticError, re.error, SafetensorError)


def lora_of_view(blocks: Mapping[BlockName, Mapping[str, Tensor]], view: View) -> Lora:
    """A view as one adapter. Two blocks side by side are one of twice the rank."""
    shown = [blocks[name] for name in BLOCKS_IN_VIEW[view]]
    layers = [key.removesuffix(".lora_A") for key in shown[0] if key.endswith(".lora_A")]
    return {
        layer: (
            torch.cat([block[f"{layer}.lora_A"] for block in shown], dim=0),
            torch.cat([block[f"{layer}.lora_B"] for block in shown], dim=1),
        )
        for layer in layers
    }


def write_peft(
    lora: Lora, folder: Path, base_model: str, model: Any, scale: float = 1.0, revision: str | None = None
) -> None:
    """`model` only has to have the base model's structure."""
    rank = len(next(iter(lora.values()))[0])
    alpha = round(scale * rank, 9)  # PEFT scales by alpha / r
    config = {
        "peft_type": "LORA",
        "task_type": None if hasattr(model.config, "vision_config") else "CAUSAL_LM",
        "auto_mapping": {"base_model_class": type(model).__name__, "parent_library": type(model).__module__},
        "base_model_name_or_path": base_model,
        "revision": None if Path(base_model).is_dir() else revision,
        "r": rank,
        "lora_alpha": int(alpha) if alpha == int(alpha) else alpha,
        "lora_dropout": 0.0,
        "bias": "none",
        "fan_in_fan_out": any(isinstance(model.get_submodule(layer), Conv1D) for layer in lora),
        "target_modules": sorted(lora),
        "inference_mode": True,
    }
    tensors = {
        f"{PREFIX}{layer}.lora_{letter}.weight": matrix.contiguous()
        for layer, matrices in lora.items()
        for letter, matrix in zip("AB", matrices, strict=True)
    }
    (folder / CONFIG_FILE).write_text(json.dumps(config, indent=2) + "\n")
    save_file(tensors, folder / WEIGHTS_FILE, metadata={"format": "pt"})


def read_peft(folder: Path) -> tuple[Lora, dict[str, Any]]:
    """The adapter, with its scale folded into B, and its config. All but plain LoRA is refused."""
    try:
        config = json.loads((folder / CONFIG_FILE).read_bytes())
        if options := unsupported_options(config):
            raise _not_plain(folder, f"it has {', '.join(options)}")
        tensors = load_file(folder / WEIGHTS_FILE)
        scale = config["lora_alpha"] / config["r"] ** (0.5 if config.get("use_rslora") else 1)
        lora = {}
        for key in [key for key in tensors if key.endswith(".lora_A.weight")]:
            a, b = tensors.pop(key), tensors.pop(key.replace("lora_A", "lora_B"))
            layer = key.removeprefix(PREFIX).removesuffix(".lora_A.weight")
            if (a.ndim, b.ndim) != (2, 2) or {len(a), b.shape[1]} != {config["r"]} or not is_targeted(layer, config):
                raise ValueError(f"its tensors for {layer} do not fit its {CONFIG_FILE}")
            if not (a.isfinite().all() and b.isfinite().all()):
                raise ValueError(f"its tensors for {layer} hold NaN or infinity")
            lora[layer] = (a.float(), b.float() * scale)
        if tensors:
            raise _not_plain(folder, f"it also holds {min(tensors).removeprefix(PREFIX)}")
        if not lora:
            raise ValueError("it has no tensors")
    except MALFORMED as error:
        raise InputError(f"{folder} is not a PEFT LoRA folder ({error}); `shunt export` makes one") from error
    return lora, config


def _not_plain(folder: Path, reason: str) -> InputError:
    return InputError(
        f"{folder} is not plain LoRA of one rank: {reason}. If PEFT can merge it (merge_and_unload), "
        "pass the result as --model"
    )


def load_lora(block: Block, lora: Lora, scale: float = 1.0) -> None:
    """Make a blank block of this scale compute `lora`. Spare rank keeps its random A and zero B, and so can learn."""
    for layer, (a, b) in lora.items():
        if f"{layer}.lora_A" not in block.parameters:
            raise InputError(
                f"the adapter changes {layer}, which is no adapted layer here; check --model and --target-modules"
            )
        block_a, block_b = block.lora(layer)
        if a.shape[1] != block_a.shape[1] or len(b) != len(block_b):
            raise InputError(f"the adapter's {layer} has another size than this model's; check --model")
        if len(a) > len(block_a):
            raise InputError(f"the adapter has rank {len(a)}; pass --rank {len(a)} or more")
        block_a.data[: len(a)] = a
        block_b.data[:, : len(a)] = b / scale


@torch.no_grad()
def merge(model: nn.Module, lora: Lora, narrow: torch.dtype, scale: float = 1.0) -> float:
    """Add the adapter to an fp32 model. Returns the error of rounding to `narrow`, over the update's size."""
    error = size = 0.0
    for layer, (a, b) in lora.items():
        weight, update = weight_of(model.get_submodule(layer)), scale * (b @ a)
        surviving = (weight + update).to(narrow).float() - weight.to(narrow).float()
        error += float((surviving - update).square().sum())
        size += float(update.square().sum())
        weight += update
    return (error / size) ** 0.5 if size else 0.0
