"""Finds a base model, and the device and precision to run it in."""

import ctypes
import hashlib
import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.utils import cached_file

from shunt.config import Config
from shunt.core import InputError


def choose_device(name: str) -> torch.device:
    if name == "cuda" and not torch.cuda.is_available():
        raise InputError("--device cuda was given, but torch sees no GPU; use --device cpu")
    if name == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))


def keep_freed_memory() -> None:
    """By default glibc hands activations back to the system, and every micro-batch faults them in again."""
    if platform.libc_ver()[0] == "glibc":
        trim_threshold, mmap_threshold = -1, -3
        ctypes.CDLL(None).mallopt(mmap_threshold, 32 << 20)
        ctypes.CDLL(None).mallopt(trim_threshold, 2**31 - 1)


def with_dtype(config: Config, device: torch.device) -> Config:
    """Emulated bfloat16 is several times slower than float32, so `auto` asks the hardware."""
    if config.dtype != "auto":
        return config
    if device.type == "cuda":
        native = torch.cuda.is_bf16_supported(including_emulation=False)
    else:
        native = torch.cpu._is_avx512_bf16_supported()
    return config.model_copy(update={"dtype": "bfloat16" if native else "float32"})


@contextmanager
def fetching(name: str) -> Iterator[None]:
    """Quiet progress bars, and turn the many ways in which loading fails into one message."""
    had_bars = transformers.logging.is_progress_bar_enabled()
    transformers.logging.disable_progress_bar()
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        cause = next(iter(str(error).strip().splitlines()), type(error).__name__)
        raise InputError(
            f"cannot load the model {name}: {cause} Check --model, your connection and your Hugging Face "
            "login, or give a folder that holds the model and its tokenizer."
        ) from error
    finally:
        if had_bars:
            transformers.logging.enable_progress_bar()


def takes_images(config: Any) -> bool:
    return hasattr(config, "vision_config") and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING


def _config_and_class(name: str) -> tuple[Any, Any]:
    config = transformers.AutoConfig.from_pretrained(name)
    if getattr(config, "is_encoder_decoder", False):
        raise InputError(f"{name} is an encoder-decoder model; use a causal or image-text one")
    kind = transformers.AutoModelForImageTextToText if takes_images(config) else transformers.AutoModelForCausalLM
    return config, kind


def load_model(name: str, dtype: str, device: torch.device) -> Any:
    with fetching(name):
        # By default, transformers would fetch kernels from the Hub, and pick ones that need have no backward pass.
        model = _config_and_class(name)[1].from_pretrained(name, dtype=getattr(torch, dtype), use_kernels=False)
    return model.to(device).eval().requires_grad_(False)  # eval: dropout would break the replay


def model_skeleton(name: str) -> Any:
    """The module tree, without weights."""
    with fetching(name), torch.device("meta"):
        config, kind = _config_and_class(name)
        return kind.from_config(config)


def model_fingerprint(name: str) -> str:
    """A hash of the files that decide what a loaded model computes."""
    with fetching(name):
        folder = Path(str(cached_file(name, "config.json"))).parent
    weights = sorted(folder.glob("model*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    digest = hashlib.sha256()
    for path in [folder / "config.json", *folder.glob("tokenizer.json"), *weights]:
        with path.open("rb") as file:
            digest.update(hashlib.file_digest(file, "sha256").digest())
    return digest.hexdigest()
