"""`GRPOConfig`. It is no `TrainingArguments`, since that needs accelerate and sets up devices as it is made."""

import json
import math
import os
from dataclasses import asdict, field, make_dataclass
from enum import Enum
from typing import Any

import torch
import transformers

from shunt.guard.settings import GateSettings
from shunt.trainer.config.catalog import own_sections
from shunt.trainer.config.sections import MethodSettings
from shunt.trainer.policy.loading import choose_device
from shunt.trl.arguments import OF_THE_CONFIG, OR_USE_TRL, ArgumentError, check_refused, default_of, mistake, refusal

ENTRIES = {name: entry for row in OF_THE_CONFIG for name, entry in row.defaults.items()}
# Shunt's own, which are None unless given.
_SECTIONS: list[Any] = [GateSettings, MethodSettings, *own_sections()]
GATE_SETTINGS = tuple(key for section in _SECTIONS for key in section.model_fields)
STRATEGIES = {
    "logging_strategy": ("no", "steps", "epoch"),
    "eval_strategy": ("no", "steps", "epoch"),
    "save_strategy": ("no", "steps", "epoch", "best"),
}


def _field(name: str, entry: Any) -> tuple[str, Any, Any]:
    """With a type, so that `HfArgumentParser` can make a flag of it."""
    if isinstance(entry, list):
        return name, list[str], field(default_factory=list)
    kind = (str if entry is dict else entry) | None if callable(entry) else type(entry)
    return name, kind, field(default=default_of(entry))


_Fields: Any = make_dataclass(
    "_Fields", [_field(*pair) for pair in (ENTRIES | dict.fromkeys(GATE_SETTINGS, str)).items()]
)


class GRPOConfig(_Fields):
    """TRL 1.20's arguments, with their meanings and defaults, and Shunt's settings of gates and methods."""

    def __init__(self, *args: Any, **arguments: Any) -> None:
        super().__init__(*args, **arguments)
        self.__post_init__()

    def __post_init__(self) -> None:
        for name, entry in ENTRIES.items():
            value = getattr(self, name)
            if isinstance(value, Enum):
                setattr(self, name, value.value)
            elif entry is dict and isinstance(value, str):
                setattr(self, name, json.loads(value))
        check_refused(OF_THE_CONFIG, vars(self))
        self.output_dir: str = os.fspath(self.output_dir or "trainer_output")
        self.bf16: bool = not self.fp16 if self.bf16 is None else self.bf16
        self.scale_rewards: Any = {True: "group", False: "none"}.get(self.scale_rewards, self.scale_rewards)
        self._fill_batch()
        self._fill_intervals()

    @property
    def world_size(self) -> int:
        return int(os.environ.get("WORLD_SIZE", 1))

    @property
    def process_index(self) -> int:
        return int(os.environ.get("RANK", 0))

    @property
    def local_process_index(self) -> int:
        return int(os.environ.get("LOCAL_RANK", 0))

    @property
    def device(self) -> torch.device:
        return choose_device("cpu" if self.use_cpu else "auto")

    @property
    def n_gpu(self) -> int:
        return int(self.device.type == "cuda")

    @property
    def should_save(self) -> bool:
        return self.process_index == 0

    should_log = should_save

    def get_process_log_level(self) -> int:
        name = self.log_level if self.should_log else self.log_level_replica
        return transformers.logging.get_log_levels_dict().get(name, transformers.logging.get_verbosity())

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(f"the GRPOConfig of shunt.trl has no `{name}`. {OR_USE_TRL}")

    @property
    def rollouts_per_step(self) -> int:
        return self.per_device_train_batch_size * self.world_size * self.gradient_accumulation_steps

    def get_warmup_steps(self, num_training_steps: int) -> int:
        """A value below 1 is a share of the steps."""
        return int(self.warmup_steps) if self.warmup_steps >= 1 else math.ceil(num_training_steps * self.warmup_steps)

    def to_dict(self) -> dict[str, Any]:
        return asdict(self) | {"hub_token": self.hub_token and "<HUB_TOKEN>"}

    def to_json_string(self) -> str:
        return json.dumps(self.to_dict(), indent=2, default=str)

    def _fill_batch(self) -> None:
        rollouts = self.rollouts_per_step
        whole = {"generation_batch_size": rollouts, "steps_per_generation": self.gradient_accumulation_steps}
        for name, value in whole.items():
            if getattr(self, name) not in (None, value):
                raise refusal(
                    name,
                    getattr(self, name),
                    f"each optimizer step learns from one whole batch of rollouts, so it must be {value}. "
                    "For a larger batch, raise gradient_accumulation_steps",
                )
            setattr(self, name, value)
        if self.num_generations < 2:
            raise mistake("num_generations", self.num_generations, "an advantage needs a group of 2 or more")
        if rollouts % self.num_generations:
            raise ArgumentError(
                f"a step's {rollouts} rollouts (per_device_train_batch_size × gradient_accumulation_steps × ranks) "
                f"must be divisible by num_generations ({self.num_generations})."
            )

    def _fill_intervals(self) -> None:
        for name, allowed in STRATEGIES.items():
            if getattr(self, name) not in allowed:
                raise mistake(name, getattr(self, name), f"choose from {', '.join(allowed)}")
        if self.eval_strategy == "steps" and not self.eval_steps:
            self.eval_steps: float = self.logging_steps
        for kind in ("logging", "eval", "save"):
            every = getattr(self, f"{kind}_steps")
            if getattr(self, f"{kind}_strategy") == "steps" and (every < 0 or (every > 1 and every % 1) or not every):
                raise mistake(f"{kind}_steps", every, "give a whole number of steps, or a share of them below 1")
            if every and every >= 1:
                setattr(self, f"{kind}_steps", int(every))
        if self.load_best_model_at_end or self.save_strategy == "best":
            if self.eval_strategy == "no":
                raise ArgumentError("the best model is found by evaluation; set eval_strategy.")
            self.metric_for_best_model: str = self.metric_for_best_model or "loss"
        if self.metric_for_best_model and self.greater_is_better is None:
            self.greater_is_better: bool = not self.metric_for_best_model.endswith("loss")
