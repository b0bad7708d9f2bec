"""From a `GRPOConfig` to Shunt's settings. A value that Shunt would compute differently is refused here."""

import logging
import math
import sys
from collections.abc import Mapping
from typing import Any

from shunt.trainer.config.whole import Config
from shunt.trl.arguments import OF_THE_CONFIG, ArgumentError, beyond_shunt, check_refused, mistake, refusal
from shunt.trl.config import ENTRIES, GRPOConfig

log = logging.getLogger("shunt")

NO_LIMIT = 10**9
LOSSES = {"dapo": "token", "bnpo": "token", "grpo": "grpo", "dr_grpo": "dr_grpo", "cispo": "token", "sapo": "grpo"}
SCHEDULES = ("linear", "cosine", "constant", "constant_with_warmup")
ADAMS = (
    *("adamw_torch_fused", "adamw_torch", "adamw_apex_fused", "paged_adamw_32bit"),
    *("adamw_8bit", "adamw_bnb_8bit", "paged_adamw_8bit", "adamw_torch_8bit", "adamw_torch_4bit"),
)
SAMPLING_KEYS = ("max_new_tokens", "min_new_tokens", "temperature", "top_k", "top_p", "min_p", "stop_strings")
SET_BY_TRL = (
    *("out", "model", "revision", "adapter", "tasks", "tasks_split", "reward", "eval_tasks", "eval_share"),
    *("eval_every", "steps", "epochs", "warmup_steps", "warmup_share", "visual", "environment", "max_turns"),
)
MAY_OVERRIDE = ("max_prompt_tokens", "tracker", "divergence")
TRACKERS = ("tensorboard", "wandb")


def settings_of(args: GRPOConfig) -> dict[str, Any]:
    """Those that depend on neither the model nor the tasks."""
    check_refused(OF_THE_CONFIG, vars(args))  # again: a script may have changed one since
    settings = {
        "seed": args.seed,
        "prompts_per_step": args.rollouts_per_step // args.num_generations,
        "group_size": args.num_generations,
        "shuffle": bool(args.shuffle_dataset),
        "reward_weights": args.reward_weights,
        "chat_template_kwargs": args.chat_template_kwargs,
        "max_prompt_tokens": NO_LIMIT,
        "device": "cpu" if args.use_cpu else "auto",
        "activation_checkpointing": args.activation_checkpointing or args.gradient_checkpointing,
        "rank_timeout": args.ddp_timeout,
        "tracker": _trackers(args.report_to),
        # Callbacks decide when to save, and which checkpoints stay.
        "checkpoint_every": NO_LIMIT,
        "keep_checkpoints": NO_LIMIT,
    }
    settings |= _sampling(args) | _loss(args) | _optimizer(args)
    return {key: value for key, value in settings.items() if value is not None}


def episode_settings(args: GRPOConfig) -> dict[str, Any]:
    """As in TRL, only the length of a completion limits an episode, unless the script says more."""
    rounds = args.max_tool_calling_iterations
    return {"max_turns": NO_LIMIT if rounds is None else rounds + 1, "max_observation_characters": NO_LIMIT}


def check_own_settings(own: Mapping[str, Any], mapped: Mapping[str, Any]) -> None:
    """`own` are Shunt's settings that a script gave beside TRL's."""
    for key, value in own.items():
        if key in ENTRIES:
            raise ArgumentError(f"{key} is an argument of GRPOConfig, not of GRPOTrainer; move it there.")
        if key not in Config.model_fields:
            raise TypeError(f"GRPOTrainer got an unexpected keyword argument {key!r}: neither TRL nor Shunt has it.")
        if key in SET_BY_TRL or (key in mapped and key not in MAY_OVERRIDE):
            raise mistake(key, value, "here TRL's arguments decide that; use those, or call shunt.train")


def count_steps(args: GRPOConfig, tasks: int) -> tuple[int, int]:
    """Optimizer steps in all, and in an epoch. As in TRL, tasks that fill no whole batch do not count."""
    iterations = args.num_iterations
    per_epoch = max(1, tasks // (args.rollouts_per_step // args.num_generations)) * iterations
    total = args.max_steps if args.max_steps > 0 else math.ceil(args.num_train_epochs * per_epoch)
    if total % iterations:
        raise beyond_shunt(
            f"{total} steps would end within a batch's {iterations} iterations; set max_steps to a multiple of that."
        )
    return total, per_epoch


def _sampling(args: GRPOConfig) -> dict[str, Any]:
    if args.max_completion_length is None:
        raise refusal(
            "max_completion_length", None, "Shunt checks before step 1 that prompts leave room for completions"
        )
    if args.use_vllm:
        log.warning('use_vllm has no effect. To sample through a server, give the trainer sampler="vllm" and vllm_url.')
    given = dict(args.generation_kwargs or {})
    for key, value in given.items():
        if key not in SAMPLING_KEYS and (key, value) != ("do_sample", True):
            raise refusal("generation_kwargs", {key: value}, f"Shunt's sampler takes {', '.join(SAMPLING_KEYS)}")
    if given.get("temperature", args.temperature) != args.temperature:
        raise refusal("generation_kwargs", given, "sampling and the loss share one temperature; set `temperature`")
    if args.loss_type == "dr_grpo" and "max_new_tokens" in given:
        raise refusal("generation_kwargs", given, "dr_grpo divides by the length limit; set max_completion_length")
    given.pop("do_sample", None)
    stop = given.pop("stop_strings", None)
    own = {key: getattr(args, key) for key in ("temperature", "top_p", "min_p")} | {"top_k": args.top_k or 0}
    return own | {"max_new_tokens": args.max_completion_length, "stop": stop} | given


def _loss(args: GRPOConfig) -> dict[str, Any]:
    if args.loss_type not in LOSSES:
        raise refusal("loss_type", args.loss_type, f"Shunt's loss can stand for {', '.join(LOSSES)}")
    if args.loss_type == "bnpo" and args.rollouts_per_step != args.per_device_train_batch_size:
        raise refusal("loss_type", "bnpo", 'its result depends on how a step is cut into micro-batches; use "dapo"')
    if args.scale_rewards not in ("group", "batch", "none"):
        raise mistake("scale_rewards", args.scale_rewards, "choose from group, batch, none")
    if args.importance_sampling_level not in ("token", "sequence"):
        raise mistake("importance_sampling_level", args.importance_sampling_level, "choose from token, sequence")
    # In a batch's first update every ratio is 1, and there these all have the gradient of the plain clipped loss.
    of_the_ratio = {
        "loss_type": args.loss_type in ("cispo", "sapo"),
        "importance_sampling_level": args.importance_sampling_level == "sequence",
        "delta": args.delta is not None,
    }
    for name in (name for name, is_set in of_the_ratio.items() if is_set and args.num_iterations > 1):
        raise refusal(
            name, getattr(args, name), "Shunt clips each token's ratio, which differs unless num_iterations=1"
        )
    for name in ("delta", "epsilon_high") if args.loss_type == "cispo" else ("delta",):
        if (cap := getattr(args, name)) is not None and cap < 1:
            raise refusal(name, cap, "here it caps the ratio itself, so below 1 it would cut every token's")
    clips = {"clip_low": args.epsilon, "clip_high": args.epsilon if args.epsilon_high is None else args.epsilon_high}
    return {
        "loss": LOSSES[args.loss_type],
        "scale_advantages": args.scale_rewards == "group",
        "scale_by_batch": args.scale_rewards == "batch",
        "mask_cut_off": args.mask_truncated_completions,
        "updates_per_batch": args.num_iterations,
        **(clips if args.num_iterations > 1 else {}),
        **({"beta": args.beta, "divergence": "kl"} if args.beta else {}),
    }


def _optimizer(args: GRPOConfig) -> dict[str, Any]:
    if args.optim not in ADAMS:
        raise refusal("optim", args.optim, "Shunt uses AdamW in float32, whose state for LoRA is small; drop it")
    if args.lr_scheduler_type not in SCHEDULES:
        raise refusal("lr_scheduler_type", args.lr_scheduler_type, f"choose from {', '.join(SCHEDULES)}")
    if args.num_iterations > 1 and args.lr_scheduler_type != "constant":
        log.warning(
            "The learning rate moves once for each batch, not in each of its %d iterations.", args.num_iterations
        )
    return {
        "lr": args.learning_rate or sys.float_info.min,  # Shunt's must be above 0, and this is 0 in float32
        "schedule": args.lr_scheduler_type,
        "max_grad_norm": args.max_grad_norm if (args.max_grad_norm or 0) > 0 else sys.float_info.max,
        **{key: getattr(args, key) for key in ("weight_decay", "adam_beta1", "adam_beta2", "adam_epsilon")},
    }


def _trackers(report_to: str | list[str] | None) -> list[str]:
    names = [name for name in ([report_to] if isinstance(report_to, str) else report_to or []) if name != "none"]
    if not set(names) <= set(TRACKERS):
        raise refusal("report_to", report_to, f"Shunt writes to {' and '.join(TRACKERS)}; for another, pass a callback")
    return names
