"""The `trainer_state` that TRL hands to reward functions."""

import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from transformers import TrainerState

from shunt.trainer.config.whole import Config


def trainer_state(config: Config, step: int, tasks: int, history: Sequence[Mapping[str, Any]] = ()) -> TrainerState:
    """After this many steps. Of the metrics, it holds nothing that the oracle found."""
    epochs_per_step = config.prompts_per_step / max(1, tasks)
    return TrainerState(
        global_step=step,
        max_steps=config.steps,
        epoch=step * epochs_per_step,
        num_train_epochs=math.ceil(config.steps * epochs_per_step),
        logging_steps=1,
        eval_steps=config.eval_every,
        save_steps=config.checkpoint_every,
        log_history=[
            {key: row[key] for key in ("step", "reward", "loss")} | {"learning_rate": row["lr"]} for row in history
        ],
        is_world_process_zero=os.environ.get("RANK", "0") == "0",
        is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
    )
