"""Finds a base model, and the device and precision to run it in."""

import os
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import torch
import transformers
from torch import nn
from transformers.utils import cached_file, find_adapter_config_file

from shunt.core.disk import checksum
from shunt.core.errors import InputError
from shunt.trainer.config.sections import ModelSettings
from shunt.trainer.policy.quantization import accept_checkpoint, loading_options, prepare_4_bits

Settings = TypeVar("Settings", bound=ModelSettings)


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was given, but torch sees no GPU; use --device cpu")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    index, count = int(os.environ.get("LOCAL_RANK", 0)), torch.cuda.device_count()
    if index >= count:
        raise InputError(
            f"each process needs a GPU of its own, and torch sees {count} here; lower torchrun's --nproc-per-node, "
            "or use --device cpu"
        )
    return torch.device("cuda", index)


def with_dtype(config: Settings, device: torch.device) -> Settings:
    """Emulated bfloat16 is several times slower than float32, so `auto` asks the hardware."""
    if config.dtype != "auto":
        return config
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return config.model_copy(update={"dtype": "bfloat16" if native else "float32"})


@contextmanager
def no_progress_bars() -> Iterator[None]:
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()


def first_line(error: Exception) -> str:
    return next(iter(str(error).strip().splitlines()), type(error).__name__)


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Turn the many ways in which loading fails into one message."""
    try:
        with no_progress_bars():
            yield
    except InputError:
        raise
    except Exception as error:
        raise InputError(
            f"cannot load the model {name}: {first_line(error)} Check --model, --revision, your connection and your "
            "Hugging Face login, or give a folder that holds the model and its tokenizer."
        ) from error


def takes_images(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def read_config(name: str, revision: str | None = None) -> Any:
    """The config of a model that Shunt can train. Any other is refused here, before its weights are fetched."""
    with fetching(name):
        # With peft installed, transformers would put the adapter on the model.
        if find_adapter_config_file(name, revision=revision):
            raise InputError(
                f"{name} holds a PEFT adapter (adapter_config.json). Pass a model without one as --model, and "
                "a folder with the adapter as --adapter"
            )
        config = transformers.AutoConfig.from_pretrained(name, revision=revision)
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{name} is an encoder-decoder model; use a causal or image-text one")
    accept_checkpoint(name, config)
    return config


def _model_class(config: Any) -> Any:
    return transformers.AutoModelForImageTextToText if takes_images(config) else transformers.AutoModelForCausalLM


def language_model_of(model: Any) -> nn.Module:
    return model.get_decoder() if takes_images(model.config) else model


def load_model(
    name: str,
    dtype: str,
    device: torch.device,
    text_only: bool = False,
    revision: str | None = None,
    quantize: str = "none",
) -> Any:
    """With `text_only`, the checkpoint may lack the weights that only images need."""
    config = read_config(name, revision)
    options = loading_options(name, config, quantize, dtype, device)
    with fetching(name):
        model, report = _model_class(config).from_pretrained(
            name,
            revision=revision,
            config=config,
            dtype=getattr(torch, dtype),
            use_kernels=False,  # It would fetch kernels from the Hub, and some have no backward pass.
            ignore_mismatched_sizes=True,  # Its own error would not name them.
            output_loading_info=True,
            **options,
        )
    if model.get_output_embeddings() is None:
        raise InputError(f"{name} has no output head that Shunt can find; use another model")
    needed = [language_model_of(model), model.get_output_embeddings()] if text_only else [model]
    _require_loaded(name, model, needed, {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])})
    model.eval().requires_grad_(False)  # eval: dropout would break the replay
    if not options:
        return model.to(device)
    prepare_4_bits(name, model)
    return model


def _require_loaded(name: str, model: nn.Module, needed: Sequence[nn.Module], not_loaded: Collection[str]) -> None:
    weights = {weight for part in needed for weight in part.parameters()}
    named = model.named_parameters(remove_duplicate=False)
    if random := [key for key, weight in named if key in not_loaded and weight in weights]:
        raise InputError(
            f"{len(random)} weight(s) that its config.json calls for are missing from {name} or have another shape, "
            f"and would be random: {', '.join(random[:3])}. Use a whole checkpoint of a language model"
        )


def model_skeleton(name: str, revision: str | None = None) -> Any:
    """The module tree, without weights."""
    with fetching(name), torch.device("meta"):
        config = read_config(name, revision)
        return _model_class(config).from_config(config)


def weight_files(folder: Path) -> list[Path]:
    return sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))


def model_fingerprint(name: str, revision: str | None = None) -> str:
    """A hash of the files that decide what a loaded model computes."""
    with fetching(name):
        folder = Path(str(cached_file(name, "config.json", revision=revision))).parent
    return checksum([folder / "config.json", *folder.glob("tokenizer.json"), *weight_files(folder)])
