"""The two kinds of model in which a token's position depends on more than its place in the row."""

from typing import Any

from torch import nn


def rope_switch(text_config: Any) -> int | None:
    """The length past which LongRoPE (Phi-3) turns to other frequencies, for every token in the forward pass.

    Dynamic RoPE needs no such care: it changes only past the model's context, where no rollout may go.
    """
    parameters = getattr(text_config, "rope_parameters", None) or {}
    for own in [parameters, *parameters.values()]:  # Some models have a set for each type of layer.
        if isinstance(own, dict) and own.get("rope_type") == "longrope":
            return own["original_max_position_embeddings"]
    return None


def forget_image_offsets(model: nn.Module) -> None:
    """Qwen-VL's kind remembers how far its last image moved the positions, and would so move a prompt with none."""
    for module in model.modules():
        if hasattr(module, "rope_deltas"):
            module.rope_deltas = None  # type: ignore[assignment]
