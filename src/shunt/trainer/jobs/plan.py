"""`shunt plan`: a job's memory plan, also for a machine that is not at hand. It reads the model's config alone."""

from collections.abc import Mapping
from typing import Any

import torch

from shunt.core.data.splits import MOST_HELD_OUT
from shunt.core.errors import InputError
from shunt.reports.display import Display
from shunt.trainer.config.reading import make_config, overridden, read_settings
from shunt.trainer.jobs.memory_plan import Work, fitted
from shunt.trainer.policy.loading import choose_device, with_dtype


def plan(file: str | None, flags: Mapping[str, Any]) -> None:
    config = make_config(overridden(read_settings(file), read_settings(flags)))
    if config.device == "cuda" and config.memory_gib:
        device = torch.device("cuda")
        config = config.model_copy(update={"dtype": config.dtype.replace("auto", "bfloat16")})
    elif config.device == "cuda" and not torch.cuda.is_available():
        raise InputError("there is no GPU here to ask; say how much memory it has, with --memory-gib")
    else:
        config = with_dtype(config, device := choose_device(config.device))
    with Display().open():
        fitted(config, Work(config.max_prompt_tokens, config.prompts_per_step, MOST_HELD_OUT * config.eval), device)
