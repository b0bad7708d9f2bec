"""The model that a script holds. The loop trains a copy that it loads from disk, and this one follows that copy."""

import json
import logging
import os
import shutil
import tempfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers.utils import find_adapter_config_file

from shunt.core.errors import InputError
from shunt.trainer.adapter.linear import is_quantized, weight_of
from shunt.trainer.adapter.peft_format import Lora, lora_of_view, write_peft
from shunt.trainer.adapter.peft_options import unsupported_options
from shunt.trainer.config.sections import ModelSettings
from shunt.trainer.policy.loading import (
    fetching,
    language_model_of,
    load_model,
    model_fingerprint,
    model_skeleton,
    no_progress_bars,
    read_config,
)
from shunt.trl.arguments import ArgumentError, beyond_shunt, refusal

log = logging.getLogger("shunt")

HOW_TO_LOAD = (
    "attn_implementation",
    "device_map",
    "low_cpu_mem_usage",
    "trust_remote_code",
    "use_cache",
    "use_kernels",
)
CPU = torch.device("cpu")


def load_named(name: str, options: Mapping[str, Any], device: torch.device) -> tuple[Any, str | None]:
    """The model, and its revision. `options` are TRL's `model_init_kwargs`."""
    for key, value in options.items():
        if value is not None and key not in ("dtype", "torch_dtype", "revision", "quantization_config", *HOW_TO_LOAD):
            raise refusal("model_init_kwargs", {key: value}, "load the model yourself, and give that to the trainer")
    revision, dtype = options.get("revision"), options.get("dtype", options.get("torch_dtype", "float32"))
    with fetching(name):
        if find_adapter_config_file(name, revision=revision):
            import peft

            config = peft.PeftConfig.from_pretrained(name, revision=revision)
            of_the_base = {**options, "revision": config.revision}
            base, base_revision = load_named(str(config.base_model_name_or_path), of_the_base, device)
            return peft.PeftModel.from_pretrained(base, name, is_trainable=True, revision=revision), base_revision
        if quantization := options.get("quantization_config"):
            placed = {"quantization_config": quantization, "device_map": {"": device}, "dtype": dtype or "auto"}
            return type(model_skeleton(name, revision)).from_pretrained(name, revision=revision, **placed), revision
    try:
        return _load(name, revision, dtype), revision
    except InputError as error:  # as for a model that needs code of its own, or is quantised in another way
        raise beyond_shunt(f"{str(error).rstrip('.')}.") from error


def _load(name: str, revision: str | None, dtype: Any = "auto") -> Any:
    """In its own precision, a model is mapped from its files and takes no memory."""
    if dtype in ("auto", None):
        dtype = read_config(name, revision).dtype or "float32"
    return load_model(name, str(dtype).removeprefix("torch."), CPU, revision=revision)


def load_processing(name: str, images: bool, revision: str | None) -> Any:
    kind: Any = transformers.AutoProcessor if images else transformers.AutoTokenizer
    with fetching(name):
        return kind.from_pretrained(name, revision=revision, padding_side="left")


def thinks_by_default(processing: Any) -> bool:
    """TRL leaves `enable_thinking` to the template, where Shunt always sets it."""
    if "enable_thinking" not in str(processing.chat_template):
        return False
    messages = [{"role": "user", "content": "?"}]
    unset, off = (
        processing.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **switch)
        for switch in ({}, {"enable_thinking": False})
    )
    return unset != off


class HeldModel:
    """As under TRL, the script's own model is the one that changes: its adapter if it has one, else its weights."""

    def __init__(self, model: Any, peft_config: Any) -> None:
        self.is_quantized = bool(getattr(model, "is_quantized", False))
        if self.is_quantized and not getattr(model, "is_loaded_in_4bit", False):
            raise beyond_shunt("of quantised models, Shunt trains only bitsandbytes' in 4 bits; load it that way.")
        _forbid_repacking(model)
        if peft_config is not None:
            import peft

            if isinstance(model, peft.PeftModel):
                raise ArgumentError("the model already has an adapter; drop peft_config, or merge the adapter first.")
            _check_lora(peft_config)
            model = peft.get_peft_model(model, peft_config)
        self.model, self.has_adapter = model, hasattr(model, "get_base_model")
        self.is_from_peft_config = peft_config is not None
        self.base = model.get_base_model() if self.has_adapter else model
        if self.has_adapter:
            if len(model.active_adapters) != 1:
                raise beyond_shunt("the model has several active adapters; keep one, and merge the others.")
            self.adapter = model.active_adapters[0]
            _check_lora(model.peft_config[self.adapter])
        elif any(hasattr(module, "lora_A") for module in model.modules()):
            raise ArgumentError("the model holds LoRA layers; give the `PeftModel` that wraps it, or a peft_config.")
        elif self.is_quantized:
            raise ArgumentError("4-bit weights cannot be trained themselves; give a peft_config.")
        self.dtype = str(self.base.dtype).removeprefix("torch.")  # as it was given
        self._start_weights: dict[str, Tensor] = {}

    def adapter_settings(self, folder: Path) -> dict[str, Any]:
        """Write the adapter as it is now. Returns the settings that start the deployed block from it."""
        lora, scale = self._adapter()
        if left_out := sum(hasattr(layer, "lora_A") for layer in self.base.modules()) - len(lora):
            log.warning("The adapter's %d layers outside the language model are not trained.", left_out)
        if self.model.peft_config[self.adapter].lora_dropout:
            log.warning("lora_dropout has no effect: Shunt trains the very model that sampled, without dropout.")
        folder.mkdir(parents=True, exist_ok=True)
        write_peft(lora, folder, self.base.name_or_path, self.base, scale)
        return {"adapter": str(folder)} | _shape(lora, scale)

    def on_disk(self, processing: Any, revision: str | None, folder: Path) -> dict[str, Any]:
        """The settings that load this model and tokenizer. If they were changed in memory, those of a copy.

        A resume, an export and `shunt eval` all need the base model when this process is gone.
        """
        name = self.base.name_or_path
        if name and self._is_as_saved(name, processing, revision):
            return {"model": name, "revision": revision}
        folder.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".base-model.", dir=folder) as scratch, no_progress_bars():
            copy = Path(scratch) / "copy"
            with self._without_adapter():
                self.base.save_pretrained(copy)
            processing.save_pretrained(copy)
            # Named by its contents, so that a later run in this folder leaves an earlier one's base alone.
            place = folder / f"base-model-{model_fingerprint(str(copy))[:12]}"
            shutil.copytree(copy, place, copy_function=os.replace, dirs_exist_ok=True)
        log.info("The model or its tokenizer differs from any on disk, so the run keeps a copy in %s.", place)
        return {"model": str(place)}

    def check_resume(self, config: ModelSettings) -> None:
        """An adapter can only follow a run that has its shape, on the same frozen weights."""
        if self.has_adapter != bool(config.adapter):
            raise ArgumentError("a resume cannot add or drop an adapter; give the model and peft_config of the run.")
        if self.has_adapter:
            if any(getattr(config, key) != value for key, value in _shape(*self._adapter()).items()):
                raise ArgumentError("a resume cannot change the adapter's rank, alpha or layers; give the run's own.")
            if not self._has_weights_of(_load(config.model, config.revision)):
                raise ArgumentError(f"this run trains an adapter for {config.model}, and the model given is another.")

    def start_on(self, config: ModelSettings, is_resume: bool) -> None:
        self.model.eval()
        self._start_weights = {}
        if self.has_adapter:
            if not self.is_quantized:  # As under TRL, an adapter for 4-bit weights names the model that they came from.
                self.model.peft_config[self.adapter].base_model_name_or_path = config.model
            return
        if is_resume:  # As under TRL, the run's weights take the place of those given.
            self.base.load_state_dict(_load(config.model, config.revision, self.dtype).state_dict())
        if self.base.dtype != torch.float32:
            log.warning("The merged model is kept in float32, since %s would round a small update away.", self.dtype)
            self.base.float()

    @torch.no_grad()
    def follow(self, deployed: Mapping[str, Tensor], scale: float) -> None:
        """Make the model compute its frozen weights plus this block. An adapter has the block's scale already."""
        for name, (a, b) in lora_of_view({"deployed": deployed}, "deployed").items():
            layer = self.base.get_submodule(name)
            if self.has_adapter:
                own_a, own_b = self._matrices(layer)
                own_a.copy_(a)
                own_b.copy_(b)
            else:  # From the start each time: added up step by step, the rounding errors would grow.
                weight = weight_of(layer)
                if name not in self._start_weights:
                    self._start_weights[name] = weight.to(CPU, copy=True)
                weight.copy_(self._start_weights[name].to(weight.device) + scale * (b @ a).to(weight.device))

    def _adapter(self) -> tuple[Lora, float]:
        """Its matrices, and its scale. Those that are blank and cannot learn are left out."""
        inside, lora, scale = set(language_model_of(self.base).modules()), {}, 1.0
        for name, layer in self.base.named_modules():
            if self.adapter in getattr(layer, "lora_embedding_A", ()):
                raise beyond_shunt(f"the adapter targets {name}, and Shunt adapts only linear layers; leave it out.")
            if self.adapter in getattr(layer, "lora_A", ()):
                a, b = (matrix.detach().float().cpu() for matrix in self._matrices(layer))
                if layer in inside or b.any():
                    scale = layer.scaling[self.adapter]
                    lora[name] = (a, b)
        if not lora:
            raise ArgumentError("the adapter targets no layer of the language model; change its target_modules.")
        return lora, scale

    def _matrices(self, layer: Any) -> tuple[Tensor, Tensor]:
        return layer.lora_A[self.adapter].weight, layer.lora_B[self.adapter].weight

    @contextmanager
    def _without_adapter(self) -> Iterator[None]:
        adapted = {name: layer for name, layer in self.base.named_modules() if hasattr(layer, "base_layer")}
        for name, layer in adapted.items():
            self.base.set_submodule(name, layer.base_layer)
        try:
            yield
        finally:
            for name, layer in adapted.items():
                self.base.set_submodule(name, layer)

    def _has_weights_of(self, other: Any) -> bool:
        with self._without_adapter():
            ours, theirs = self.base.state_dict(), other.state_dict()
        return ours.keys() == theirs.keys() and all(
            torch.equal(own.cpu(), theirs[key].to(own.dtype)) for key, own in ours.items()
        )

    def _is_as_saved(self, name: str, processing: Any, revision: str | None) -> bool:
        try:
            saved = _load(name, revision)
            saved_processing = load_processing(name, hasattr(processing, "tokenizer"), revision)
        except InputError:
            return False
        return _traits(self.base, processing) == _traits(saved, saved_processing) and self._has_weights_of(saved)


def _shape(lora: Lora, scale: float) -> dict[str, Any]:
    rank = len(next(iter(lora.values()))[0])
    return {"rank": rank, "lora_alpha": rank * scale, "target_modules": tuple(lora)}


def _forbid_repacking(model: Any) -> None:
    """In eval mode on a CPU with AVX-512 bfloat16, a 4-bit layer repacks itself, and a save then has other weights."""
    layer: Any
    for layer in filter(is_quantized, model.modules()):
        if hasattr(layer.weight.quant_state, "packing_format_for_cpu"):  # also once a save has unpacked it
            raise ArgumentError(
                "bitsandbytes changed this model's 4-bit weights when it ran on this CPU; load it again, and run it "
                "only after the trainer is made."
            )
        layer.support_avx512bf16_for_cpu = False


def _check_lora(config: Any) -> None:
    options = config.to_dict()
    if experts := options.get("target_parameters"):  # PEFT also puts them there, for names in `target_modules`.
        raise beyond_shunt(
            f"the adapter reaches the experts' weights ({', '.join(sorted(experts))}), which Shunt does not adapt; "
            'give only layers outside the experts, as in target_modules=["q_proj", "k_proj", "v_proj", "o_proj"].'
        )
    found = unsupported_options(options)
    found += [
        f"{key} = {options[key]!r}" for key in ("bias", "modules_to_save") if options.get(key) not in (None, "none", [])
    ]
    if found:
        raise beyond_shunt(f"Shunt trains plain LoRA of one rank, and peft_config has {', '.join(found)}; drop that.")


def _traits(model: Any, processing: Any) -> list[Any]:
    """What decides prompts, completions and log-probs, beside the weights. Padding does not."""

    def telling(settings: Any) -> Any:
        if not isinstance(settings, dict):
            return settings
        idle = ("_name_or_path", "dtype", "use_cache", "pad_token_id", "padding", "truncation", "architectures")
        return {key: telling(value) for key, value in settings.items() if key not in idle}

    tokenizer = getattr(processing, "tokenizer", processing)
    backend = getattr(tokenizer, "backend_tokenizer", None)
    return [
        telling(model.config.to_dict()),
        model.generation_config.eos_token_id,
        (processing.chat_template, tokenizer.bos_token, tokenizer.eos_token, tokenizer.response_template),
        [part for key, part in json.loads(backend.to_str()).items() if key not in ("padding", "truncation")]
        if backend
        else tokenizer.get_vocab(),
        processing.to_json_string() if processing is not tokenizer else None,
    ]
