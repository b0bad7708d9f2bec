"""The bytes that a model's parts take, worked out from its structure. No weight is loaded."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.cache_utils import CacheLayerMixin, DynamicCache

from shunt.trainer.adapter.linear import is_linear, packs, shape_of
from shunt.trainer.adapter.peft_options import matches
from shunt.trainer.config.sections import ModelSettings
from shunt.trainer.policy.attention import has_only_attention
from shunt.trainer.policy.head import chunk_logits
from shunt.trainer.policy.layers import expert_matrices
from shunt.trainer.policy.loading import language_model_of, model_skeleton
from shunt.trainer.policy.quantization import is_4_bit

NF4_BYTES = 4.127 / 8  # for a weight, with its share of the scales
# What transformers' recurrent layers keep of a token for the backward pass, as measured without optional kernels:
CHUNKED_COPIES = 30  # of its values, in a layer that goes by chunks
SCANNED_COPIES = 3.5  # of the whole state, in one that goes token by token


@dataclass(frozen=True)
class Footprint:
    weights: float
    block: float  # one LoRA block's float32 weights
    folded: float  # the copies that decoding runs on
    shares_prompts: bool  # Else each rollout holds its prompt, in the cache and in scoring.
    cached_token: float  # keys and values
    cached_row: float  # the recurrent layers' states
    decoded_row: float  # its logits, and what is made of them
    layer_token: float  # what the average layer keeps of a token for the backward pass
    layers: int
    state: float  # a token's hidden state
    head: float  # a chunk of logits while scoring

    @classmethod
    def of(cls, settings: ModelSettings, device: torch.device) -> "Footprint":
        model, dtype = model_skeleton(settings.model, settings.revision), getattr(torch, settings.dtype)
        config: Any = model.config.get_text_config()
        language_model, head, size = language_model_of(model), model.get_output_embeddings(), dtype.itemsize
        inside, shares_prompts = set(language_model.modules()), has_only_attention(config)
        linear = {name: layer for name, layer in model.named_modules() if is_linear(layer) and layer is not head}
        shapes = {name: shape_of(layer) for name, layer in linear.items() if layer in inside}
        targets = [target for target in settings.target_modules if target != "all-linear"]
        adapted = [shape for name, shape in shapes.items() if not targets or any(matches(t, name) for t in targets)]
        lora, quantized = settings.rank * sum(map(sum, adapted)), settings.quantize != "none" or is_4_bit(model.config)
        in_4_bits = sum(layer.weight.numel() for layer in linear.values()) if quantized else 0

        vocabulary, width = shape_of(head) if head is not None else (0, 0)
        layers, heads = getattr(config, "num_hidden_layers", 1), getattr(config, "num_attention_heads", 0)
        head_width = getattr(config, "qk_head_dim", None) or getattr(config, "head_dim", None) or width // max(1, heads)
        key_heads = getattr(config, "num_key_value_heads", None) or heads
        queries, keys = heads * head_width, key_heads * head_width
        values = key_heads * (getattr(config, "v_head_dim", None) or head_width)
        normed = queries + keys if any(name.endswith("q_norm") for name, _ in model.named_modules()) else 0
        attending = layers if shares_prompts else _layers_with_keys(model.config)
        outputs = sum(rows for rows, _ in shapes.values()) + settings.rank * len(adapted)
        outputs += attending * (queries + normed) + _kept_by_experts(language_model, width)
        recurrent = [_recurrent(module) for module in inside]

        packed = packs(dtype, device, width)
        copied = packed * (vocabulary * width + (0 if quantized else sum(rows * columns for rows, columns in adapted)))
        return cls(
            weights=size * (sum(weight.numel() for weight in model.parameters()) - in_4_bits) + NF4_BYTES * in_4_bits,
            block=4 * lora,
            folded=size * (copied + (0 if packed and size == 4 and not quantized else 3 * lora)),
            shares_prompts=shares_prompts,
            cached_token=attending * (keys + values) * (4 if device.type == "cpu" and shares_prompts else size),
            cached_row=4 * sum(state for state, _ in recurrent),
            decoded_row=4 * 5 * vocabulary,
            layer_token=(size * outputs + 4 * sum(kept for _, kept in recurrent)) / layers,
            layers=layers,
            state=size * width,
            head=4 * 3 * chunk_logits(device),
        )


def _layers_with_keys(config: Any) -> int:
    return sum(isinstance(layer, CacheLayerMixin) for layer in DynamicCache(config=config).layers)


def _kept_by_experts(model: Any, width: int) -> int:
    """Of one token, over all layers: each of its experts' outputs, and their copies of its hidden state."""
    # Configs have many names for the experts that a token takes, and routers have one.
    chosen = [module.top_k for module in model.modules() if isinstance(getattr(module, "top_k", None), int)]
    shapes = [matrices.shape[1:] for matrices in expert_matrices(model)]
    return max(chosen, default=1) * sum(outputs + width * (inputs == width) for outputs, inputs in shapes)


def _recurrent(module: Any) -> tuple[int, float]:
    """The float32 numbers in a row's state, and those that are kept of a token beside its linear layers' outputs."""
    convolution = sum(part.weight.numel() for part in module.children() if isinstance(part, nn.Conv1d))
    if hasattr(module, "head_k_dim") and hasattr(module, "value_dim"):  # the gated delta rule
        return convolution + module.value_dim * module.head_k_dim, CHUNKED_COPIES * module.value_dim
    if hasattr(module, "ssm_state_size") and hasattr(module, "intermediate_size"):  # Mamba
        values, state = module.intermediate_size, module.intermediate_size * module.ssm_state_size
        return convolution + state, CHUNKED_COPIES * values if hasattr(module, "chunk_size") else SCANNED_COPIES * state
    return convolution, 0
