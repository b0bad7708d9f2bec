"""Which options of PEFT's `LoraConfig` still mean y = W x + scale B A x, on the base model as it is."""

import re
from collections.abc import Mapping
from typing import Any

ANY_VALUE = {
    *("r", "lora_alpha", "use_rslora"),  # the scale
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern"),  # see `is_targeted`
    *("task_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),  # descriptions
    *("lora_dropout", "inference_mode", "runtime_config"),  # for PEFT's own training
    "fan_in_fan_out",  # PEFT sets it from each layer's type
    *("bias", "modules_to_save", "ensure_weight_tying"),  # They act through extra tensors, which are refused.
    *("eva_config", "loftq_config", "corda_config", "astra_config", "lora_ga_config"),  # `init_lora_weights` decides
    *("megatron_core", "qalora_group_size"),  # of options that must be off
}
SOME_VALUES = {
    "peft_type": ("LORA",),
    # The others (PiSSA, OLoRA, CorDA, Astra, LoftQ, LoRA-GA) also change the base model's weights.
    "init_lora_weights": (True, "gaussian", "eva", "orthogonal", "mica", "nora"),
}


def unsupported_options(config: Mapping[str, Any]) -> list[str]:
    """Any option that is not listed above must be off, so one that a later PEFT adds is refused."""
    return [
        f"{key} = {value!r:.60}"
        for key, value in config.items()
        if value and key not in ANY_VALUE and value not in SOME_VALUES.get(key, ())
    ]


def matches(target: str, layer: str) -> bool:
    """Whether PEFT selects the layer by this target, as one of a list of names or as a regular expression."""
    return target == "all-linear" or f".{layer}".endswith(f".{target}") or bool(re.fullmatch(target, layer))


def is_targeted(layer: str, config: Mapping[str, Any]) -> bool:
    """PEFT ignores the tensors of a layer that the config does not select."""

    def selects(names: str | list[str]) -> bool:
        if isinstance(names, str):
            return names == "all-linear" or bool(re.fullmatch(names, layer))
        return any(f".{layer}".endswith(f".{name}") for name in names)

    targets, depths = config.get("target_modules") or ".*", config.get("layers_to_transform")
    if not selects(targets) or selects(config.get("exclude_modules") or []):
        return False
    if depths in (None, []) or layer in targets:
        return True
    return any(f".{depth}." in layer for depth in (depths if isinstance(depths, list) else [depths]))
