"""Base weights in 4 bits, through bitsandbytes, and checkpoints that come quantised."""

import logging
from importlib.util import find_spec
from typing import Any

import torch
import transformers

from shunt.core.errors import InputError
from shunt.trainer.adapter.linear import is_quantized

log = logging.getLogger("shunt")

UNPACKED = ("fp8", "mxfp4")  # the formats that transformers can load as ordinary weights


def stored_quantization(config: Any) -> dict[str, Any]:
    """What a checkpoint's config says of it. Empty if its weights are plain."""
    sources = (config, config.get_text_config(decoder=True))
    return next(filter(None, (getattr(source, "quantization_config", None) for source in sources)), {})


def is_4_bit(config: Any) -> bool:
    return bool(stored_quantization(config).get("load_in_4bit"))


def accept_checkpoint(name: str, config: Any) -> None:
    """Refuse a format whose layers cannot be trained. Mark one that is unpacked as it loads."""
    if (stored := stored_quantization(config)) and not is_4_bit(config):
        method = stored.get("quant_method") or "bitsandbytes"  # whose early checkpoints name no method
        if method not in UNPACKED:
            raise InputError(
                f"{name} is quantised with {method}{' in 8 bits' * (method == 'bitsandbytes')}, whose layers Shunt "
                "cannot train; use the unquantised model, with --quantize nf4 if memory is short"
            )
        stored["dequantize"] = True


def loading_options(name: str, config: Any, quantize: str, dtype: str, device: torch.device) -> dict[str, Any]:
    """What `from_pretrained` needs beyond the usual."""
    stored = stored_quantization(config)
    if (
        stored
        and quantize != "none"
        and quantize != (kind := stored.get("bnb_4bit_quant_type", stored.get("quant_method")))
    ):
        raise InputError(f"{name} is already quantised, with {kind}; drop --quantize, or use the unquantised model")
    if stored and not is_4_bit(config):
        log.info("The %s weights of %s are unpacked to %s.", stored["quant_method"], name, dtype)
        return {}
    if not stored and quantize == "none":
        return {}
    if not (find_spec("bitsandbytes") and find_spec("accelerate")):
        raise InputError("4-bit weights need bitsandbytes and accelerate: pip install 'shunt-rl[quantize]'")
    placed = {"device_map": {"": device}}  # Each layer is quantised as it arrives, so the whole model never is there.
    if stored:
        stored["bnb_4bit_compute_dtype"] = dtype
        return placed
    options = {"bnb_4bit_quant_type": quantize, "bnb_4bit_use_double_quant": True, "bnb_4bit_compute_dtype": dtype}
    return placed | {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True, **options)}


def prepare_4_bits(name: str, model: Any) -> None:
    """Refuse a model that they do not suit."""
    if not (layers := list(filter(is_quantized, model.modules()))):
        raise InputError(f"transformers quantises none of the layers of {name}; drop --quantize")
    for layer in layers:
        layer.train()  # In eval mode on a CPU with AVX-512, it repacks itself for a kernel that has no backward pass.
    try:
        with torch.no_grad():
            model(input_ids=torch.zeros(1, 2, dtype=torch.long, device=model.device), use_cache=False)
    except torch.OutOfMemoryError:
        raise
    except RuntimeError as error:  # Mamba, for one, reads a layer's weight without calling the layer.
        raise InputError(f"{name} does not run in 4 bits ({error}); use it unquantised") from error
