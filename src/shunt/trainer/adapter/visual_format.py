"""What an export holds beside PEFT's files: how the model was sampled, and its visual heads."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import SafetensorError
from safetensors.torch import load_file, save_file
from torch import Tensor

from shunt.core.errors import InputError
from shunt.core.records import View
from shunt.trainer.adapter.blocks import HEAD, Block
from shunt.trainer.records import BLOCKS_IN_VIEW, BlockName

SETTINGS_FILE, HEADS_FILE = "shunt.json", "visual_heads.safetensors"
FORMAT = 1
SETTINGS = {
    *("temperature", "top_k", "top_p", "max_new_tokens", "thinking", "image_size"),
    *("min_p", "stop", "system_prompt", "chat_template_kwargs", "quantize"),
    *("visual", "visual_gain", "max_visual_steps", "look_grid", "look_zooms", "latent_factors"),
}


def write_extras(
    blocks: Mapping[BlockName, Mapping[str, Tensor]], view: View, settings: Mapping[str, Any], folder: Path
) -> None:
    settings = {key: value for key, value in settings.items() if key in SETTINGS}
    (folder / SETTINGS_FILE).write_text(json.dumps({"format": FORMAT, "settings": settings}, indent=2) + "\n")
    heads: dict[str, Any] = {
        name: sum(blocks[block][name] for block in BLOCKS_IN_VIEW[view])
        for name in blocks["deployed"]
        if name.startswith(HEAD)
    }
    if heads:
        save_file(heads, folder / HEADS_FILE)


def read_export_settings(folder: Path) -> dict[str, Any]:
    """Nothing, for a model or an adapter that Shunt did not write."""
    if not (folder / SETTINGS_FILE).is_file():
        return {}
    try:
        saved = json.loads((folder / SETTINGS_FILE).read_bytes())
        if saved["format"] > FORMAT:
            raise InputError(f"{folder} has format {saved['format']}, and this Shunt reads {FORMAT}; upgrade Shunt")
        return {key: value for key, value in saved["settings"].items() if key in SETTINGS}
    except (ValueError, KeyError, TypeError) as error:
        raise InputError(f"{folder / SETTINGS_FILE} is damaged ({error}); export the run again") from error


def load_heads(block: Block, folder: Path) -> None:
    if (folder / HEADS_FILE).is_file():
        try:
            heads = load_file(folder / HEADS_FILE)
        except SafetensorError as error:
            raise InputError(f"{folder / HEADS_FILE} is damaged ({error}); export the run again") from error
        if any(block.shapes.get(name) != values.shape for name, values in heads.items()):
            raise InputError(f"{folder} has visual heads; use the visual settings in its {SETTINGS_FILE}")
        block.load(block.tensors() | {name: values.to(block.flat.device) for name, values in heads.items()})
