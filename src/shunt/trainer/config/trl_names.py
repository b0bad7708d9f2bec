"""What to tell someone who gives the command or a config file one of TRL's names for a setting."""

from collections.abc import Callable

# Of GRPOConfig, ModelConfig, ScriptArguments and LoraConfig. Each name in braces is one of our settings.
_HINTS = {
    "model_name_or_path": "{model}",
    "model_revision": "{revision}",
    "torch_dtype bf16 fp16": "{dtype}",
    "use_cpu": "{device}, set to cpu",
    "model_init_kwargs": "{revision} and {dtype}",
    "lora_r r": "{rank}",
    "lora_target_modules": "{target_modules}",
    "use_peft peft_config": "{rank}, {lora_alpha} and {target_modules}; Shunt always trains LoRA",
    "dataset_name train_dataset": "{tasks}",
    "dataset_config": "{tasks_config}",
    "dataset_train_split": "{tasks_split}",
    "dataset_test_split": "{eval_tasks} with {eval_tasks_split}",
    "eval_dataset": "{eval_tasks}",
    "shuffle_dataset": "{shuffle}",
    "reward_funcs": "{reward}",
    "output_dir": "{out}",
    "resume_from_checkpoint": "`shunt train --resume RUN`",
    "report_to": "{tracker}",
    "save_steps save_strategy": "{checkpoint_every}",
    "save_total_limit": "{keep_checkpoints}",
    "eval_steps eval_strategy": "{eval_every}",
    "do_eval": "{eval}",
    "eval_on_start": "{eval_start}",
    "data_seed": "{seed}",
    "num_generations": "{group_size}",
    "num_generations_eval": "{eval_samples}",
    "per_device_train_batch_size gradient_accumulation_steps generation_batch_size steps_per_generation": (
        "{prompts_per_step} and {group_size} for the batch, and {micro_batch_tokens} to bound memory"
    ),
    "gradient_checkpointing": "{activation_checkpointing}",
    "max_completion_length": "{max_new_tokens}",
    "max_prompt_length": "{max_prompt_tokens}, with {drop_long_prompts}",
    "generation_kwargs": "{stop}, {min_new_tokens} and the other settings of sampling",
    "stop_strings": "{stop}",
    "use_vllm vllm_mode": "{sampler}, set to vllm, with {vllm_url}",
    "vllm_server_base_url vllm_server_host vllm_server_port": "{vllm_url}",
    "vllm_server_timeout": "{vllm_timeout}",
    "max_steps": "{steps}",
    "num_train_epochs": "{epochs}",
    "learning_rate": "{lr}",
    "lr_scheduler_type": "{schedule}",
    "warmup_ratio": "{warmup_share}",
    "num_iterations": "{updates_per_batch}",
    "epsilon": "{clip_low} and {clip_high}",
    "epsilon_high": "{clip_high}",
    "loss_type": "{loss}, where `token` stands for dapo and bnpo",
    "scale_rewards": "{scale_advantages} or {scale_by_batch}",
    "mask_truncated_completions": "{mask_cut_off}",
}
HINTS = {name: hint for names, hint in _HINTS.items() for name in names.split()}

# The nearest spelling among our settings would mean something else.
WITHOUT_COUNTERPART = (
    *("repetition_penalty", "lora_dropout", "disable_dropout", "trust_remote_code", "remove_unused_columns", "optim"),
    *("delta", "importance_sampling_level", "multi_objective_aggregation", "top_entropy_quantile", "sync_ref_model"),
    *("off_policy_mask_threshold", "use_bias_correction_kl", "use_adaptive_entropy", "router_aux_loss_coef"),
    *("cast_lm_head_to_fp32", "ds3_gather_for_generation", "pad_to_multiple_of", "cache_implementation"),
    *("max_tool_calling_iterations", "num_completions_to_print", "push_to_hub", "per_device_eval_batch_size"),
    *("log_completions", "log_multimodal", "log_unique_prompts", "logging_steps", "run_name"),
    *("entropy_", "ref_model_", "sapo_", "vespo_", "use_transformers_", "transformers_continuous_batching"),
    *("vllm_model_impl", "vllm_enable_sleep_mode", "vllm_structured_outputs", "vllm_group_port", "vllm_gpu_memory"),
    *("vllm_max_model_length", "vllm_tensor_parallel_size", "vllm_importance_sampling"),
)


def trl_hint(name: str, spell: Callable[[str], str] = str) -> str | None:
    """None unless the name is TRL's. `spell` writes one of our keys as the user would."""
    if name in HINTS:
        pieces = HINTS[name].replace("}", "{").split("{")
        return "that is TRL's name; use " + "".join(spell(text) if n % 2 else text for n, text in enumerate(pieces))
    if name.startswith(WITHOUT_COUNTERPART):
        return "that is one of TRL's settings, and Shunt has none like it; drop it"
    return None
