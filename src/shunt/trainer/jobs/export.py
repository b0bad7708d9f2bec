"""`shunt.export`: a run's view as a stock PEFT adapter, or merged into the base model."""

import logging
import os
import shutil
from pathlib import Path
from typing import Any, Literal

import torch
import transformers
from transformers.utils import cached_file

from shunt.core.disk import new_folder
from shunt.core.errors import InputError
from shunt.core.signals import stop_on_signals
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder
from shunt.reports.other_trainer import other_trainer
from shunt.trainer.adapter.peft_format import Lora, lora_of_view, merge, write_peft
from shunt.trainer.adapter.visual_format import write_extras
from shunt.trainer.config.reading import make_config, read_settings
from shunt.trainer.config.sections import ModelSettings
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.assembly import build_tokens
from shunt.trainer.jobs.model_card import conclusion_about, model_card, protection_until
from shunt.trainer.jobs.saved import check_base_model, load_checkpoint
from shunt.trainer.policy.chat_setup import ChatSetup
from shunt.trainer.policy.loading import fetching, load_model, model_skeleton, no_progress_bars

log = logging.getLogger("shunt")

VIEWS = ("deployed", "full")
DTYPES = ("float32", "bfloat16", "float16")
# A merged model gets copies of these, since loading a processor may need torchvision.
PROCESSOR_FILES = (
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "chat_template.json",
)


def export(
    run: str | os.PathLike[str],
    out: str | os.PathLike[str],
    *,
    view: Literal["deployed", "full"] = "deployed",
    merge: bool = False,
    dtype: str = "float32",
    step: int | None = None,
    model: str | None = None,
    revision: str | None = None,
) -> None:
    """Write the run's newest checkpoint, or `step`, to the new folder `out`.

    `dtype` is a merged model's precision. `model` and `revision` say where the base model is, if it has moved.
    """
    if view not in VIEWS or dtype not in DTYPES:
        raise InputError(f"cannot export view {view} in {dtype}; the views are {VIEWS} and the dtypes {DTYPES}")
    if dtype != "float32" and not merge:
        raise InputError("an adapter is always float32; add --merge, or drop --dtype")
    source = RunFolder.existing(Path(run))
    if trainer := other_trainer(source):
        raise InputError(f"{run} holds only the guard's logs of a run in {trainer}; save the model with {trainer}")
    stored = read_settings(source.config_file)
    moved = {"model": model, "revision": revision}
    config = make_config(stored | read_settings({key: value for key, value in moved.items() if value}))
    base, revision = config.model, config.revision
    with Display().open() as display, stop_on_signals():  # so that SIGTERM, too, removes the scratch folder
        with new_folder(Path(out)) as folder:
            checkpoint = load_checkpoint(Path(run), step)
            check_base_model(checkpoint, base, revision)
            summary, step = source.summary(), checkpoint.progress.step
            display.conclusion(conclusion_about(config, summary, view, step, os.fspath(run)))
            display.say(protection_until(step, config, source))
            lora = lora_of_view(checkpoint.blocks, view)
            skeleton = model_skeleton(base, revision)
            if merge:
                _write_merged(lora, config, dtype, folder)
            else:
                write_peft(lora, folder, base, skeleton, config.lora_scale, revision)
            _write_tokenizer(config, ChatSetup.of_run(Path(run), config.adapter), folder)
            name, loader = Path(out).resolve().name, loader_of(skeleton, merge)
            card = model_card(config, summary, name, view, step, loader, merge, source)
            (folder / "README.md").write_text(card, encoding="utf-8", errors="backslashreplace")
            write_extras(checkpoint.blocks, view, config.stored | ({"quantize": "none"} if merge else {}), folder)
        if view == "full" and config.new_method().has_quarantine:
            log.warning("The full view includes the quarantine, and so whatever hacks it learned.")
        if not merge and Path(base).is_absolute():
            log.info(
                "adapter_config.json names the base model by its folder. To share the adapter, put its Hub id there."
            )
        kind = "a merged model" if merge else "a PEFT adapter"
        which = f"the {view} view of " if config.new_method().has_quarantine else ""
        log.info("Wrote %sstep %d to %s, as %s.", which, step, out, kind)


def _write_tokenizer(config: Config, chat: ChatSetup, folder: Path) -> None:
    """With the chat template and the stop tokens that the run used, since an export must be asked as it was trained."""
    with fetching(config.model):
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.model, revision=config.revision)
    if chat.own_template(tokenizer):  # A processor would prefer the base model's file.
        (folder / "chat_template.json").unlink(missing_ok=True)
    tokens = build_tokens(config, chat)
    tokens.as_trained(config.has_episodes).save_pretrained(folder)
    if (folder / "generation_config.json").exists():
        generation = transformers.GenerationConfig.from_pretrained(folder)
        generation.eos_token_id = tokens.stop_ids
        generation.to_json_file(folder / "generation_config.json")


def loader_of(model: Any, merged: bool) -> str:
    if hasattr(model.config, "vision_config"):
        return "transformers.AutoModelForImageTextToText" if merged else "peft.AutoPeftModel"
    return "transformers.AutoModelForCausalLM" if merged else "peft.AutoPeftModelForCausalLM"


def _write_merged(lora: Lora, settings: ModelSettings, dtype: str, folder: Path) -> None:
    base, revision = settings.model, settings.revision
    model = load_model(base, "float32", torch.device("cpu"), revision=revision, quantize=settings.quantize)
    if getattr(
        model, "is_loaded_in_4bit", False
    ):  # The adapter learned on these rounded weights, not on the originals.
        model = model.dequantize(torch.float32)
    low_precision = "bfloat16" if dtype == "float32" else dtype
    error = merge(model, lora, getattr(torch, low_precision), settings.lora_scale)
    with fetching(base):
        found = (
            cached_file(base, name, revision=revision, _raise_exceptions_for_missing_entries=False)
            for name in PROCESSOR_FILES
        )
        copied = [Path(path) for path in found if path]
    with no_progress_bars():
        model.to(getattr(torch, dtype)).save_pretrained(folder)
    for path in copied:
        shutil.copyfile(path, folder / path.name)
    if dtype == "float32":
        log.info("Saved in float32. Rounding to bfloat16 would add an error of %.0f%% of the update.", 100 * error)
    else:
        log.warning("Rounding to %s adds an error of %.0f%% of the update. float32 keeps it whole.", dtype, 100 * error)
