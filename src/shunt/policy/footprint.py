"""The bytes that a model's parts take, worked out from its structure. No weight is loaded."""

from dataclasses import dataclass
from typing import Any

import torch

from shunt.adapter.linear import is_linear, packs, shape_of
from shunt.adapter.peft_options import matches
from shunt.config.sections import ModelSettings
from shunt.policy.head import chunk_logits
from shunt.policy.loading import language_model_of, model_skeleton
from shunt.policy.quantization import is_4_bit

NF4_BYTES = 4.127 / 8  # for a weight, with its share of the scales


@dataclass(frozen=True)
class Footprint:
    weights: float
    block: float  # one LoRA block's float32 weights
    folded: float  # the copies that decoding runs on
    cached_token: float  # keys and values
    decoded_row: float  # its logits, and what is made of them
    layer_token: float  # what one layer keeps of a token for the backward pass
    layers: int
    state: float  # a token's hidden state
    head: float  # a chunk of logits while scoring

    @classmethod
    def of(cls, settings: ModelSettings, device: torch.device) -> "Footprint":
        model, dtype = model_skeleton(settings.model, settings.revision), getattr(torch, settings.dtype)
        config: Any = model.config.get_text_config()
        head, inside, size = model.get_output_embeddings(), set(language_model_of(model).modules()), dtype.itemsize
        linear = {name: layer for name, layer in model.named_modules() if is_linear(layer) and layer is not head}
        shapes = {name: shape_of(layer) for name, layer in linear.items() if layer in inside}
        targets = [target for target in settings.target_modules if target != "all-linear"]
        adapted = [shape for name, shape in shapes.items() if not targets or any(matches(t, name) for t in targets)]
        lora, quantized = settings.rank * sum(map(sum, adapted)), settings.quantize != "none" or is_4_bit(model.config)
        in_4_bits = sum(layer.weight.numel() for layer in linear.values()) if quantized else 0

        vocabulary, width = shape_of(head) if head is not None else (0, 0)
        layers, heads = getattr(config, "num_hidden_layers", 1), getattr(config, "num_attention_heads", 0)
        head_width = getattr(config, "head_dim", None) or width // max(1, heads)
        queries, keys = heads * head_width, (getattr(config, "num_key_value_heads", None) or heads) * head_width
        normed = queries + keys if any(name.endswith("q_norm") for name, _ in model.named_modules()) else 0
        outputs = (sum(rows for rows, _ in shapes.values()) + settings.rank * len(adapted)) / layers

        packed = packs(torch.empty(0, dtype=dtype)) and device.type == "cpu"
        copied = packed * (vocabulary * width + (0 if quantized else sum(rows * columns for rows, columns in adapted)))
        return cls(
            weights=size * (sum(weight.numel() for weight in model.parameters()) - in_4_bits) + NF4_BYTES * in_4_bits,
            block=4 * lora,
            folded=size * (copied + (0 if packed and size == 4 and not quantized else 3 * lora)),
            cached_token=2 * layers * keys * (4 if device.type == "cpu" else size),
            decoded_row=4 * 5 * vocabulary,
            layer_token=size * (outputs + queries + normed),
            layers=layers,
            state=size * width,
            head=4 * 3 * chunk_logits(device),
        )
