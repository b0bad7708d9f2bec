"""What becomes of each argument of TRL 1.20's `GRPOConfig` and `GRPOTrainer`. See docs/reference/shunt-trl.md."""

from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from shunt.core.errors import InputError

OR_USE_TRL = "Or run TRL's own trainer with Shunt's guard: from shunt.integrations.trl import GuardedGRPOTrainer."


class ArgumentError(InputError, ValueError):
    """TRL raises `ValueError` for bad arguments, and a script may catch that."""


class Row(NamedTuple):
    fate: Literal["works", "no bearing", "refused"]  # A refused argument may still be given with its default.
    note: str
    defaults: Mapping[str, Any]  # by name. A type stands for None, in an argument that otherwise has that type.


def works(note: str, /, **defaults: Any) -> Row:
    return Row("works", note, defaults)


def no_bearing(note: str, /, **defaults: Any) -> Row:
    return Row("no bearing", note, defaults)


def refused(reason: str, /, **defaults: Any) -> Row:
    return Row("refused", reason, defaults)


# fmt: off
OF_THE_CONFIG = [
    works("it is the run folder", output_dir=str),
    works(
        "as in TRL",
        per_device_train_batch_size=8, gradient_accumulation_steps=1, num_generations=8, num_train_epochs=3.0,
        max_steps=-1, shuffle_dataset=True, seed=42, resume_from_checkpoint=str,
        learning_rate=1e-6, warmup_steps=0.0, weight_decay=0.0, adam_beta1=0.9, adam_beta2=0.999, adam_epsilon=1e-8,
        max_grad_norm=1.0, temperature=1.0, top_p=1.0, top_k=0, min_p=float, chat_template_kwargs=dict,
        beta=0.0, epsilon=0.2, epsilon_high=float, reward_weights=list[float], scale_rewards="group",
        mask_truncated_completions=False, use_cpu=False, activation_checkpointing=bool, gradient_checkpointing=bool,
        ddp_timeout=1800,
    ),
    works(
        "as in TRL",
        logging_strategy="steps", logging_steps=10.0, logging_first_step=False, run_name=str,
        eval_strategy="no", eval_steps=float, eval_delay=0.0, eval_on_start=False, num_generations_eval=int,
        save_strategy="steps", save_steps=500.0, save_total_limit=int,
        load_best_model_at_end=False, metric_for_best_model=str, greater_is_better=bool,
    ),
    works("but not `None`", max_completion_length=512),
    works(
        "`dapo`, `grpo` and `dr_grpo`; `bnpo` where a step is one micro-batch; `cispo` and `sapo` with one iteration",
        loss_type="dapo",
    ),
    works("other values than the default need one iteration", importance_sampling_level="token", delta=float),
    works(
        "the learning rate moves, and logs and checkpoints are written, once for each batch, after its last iteration",
        num_iterations=1,
    ),
    works("if a batch of rollouts makes one optimizer step", generation_batch_size=int, steps_per_generation=int),
    works("`linear`, `cosine`, `constant` and `constant_with_warmup`", lr_scheduler_type="linear"),
    works("AdamW; its 8-bit kinds run in 32 bits, as the state for LoRA is small", optim="adamw_torch_fused"),
    works("they set the frozen model's precision; `bf16` only where the hardware has it", bf16=bool, fp16=False),
    works(
        "`dtype`, `revision` and `quantization_config`; those that only say how to load it have no bearing",
        model_init_kwargs=dict,
    ),
    works(
        "`max_new_tokens`, `min_new_tokens`, `temperature`, `top_k`, `top_p`, `min_p` and `stop_strings`",
        generation_kwargs=dict,
    ),
    works("`tensorboard` and `wandb`, which get Shunt's metric names", report_to="none"),
    no_bearing(
        "Shunt samples in its own process. For a vLLM server, give the trainer `sampler=\"vllm\"` and `vllm_url`",
        use_vllm=False, vllm_mode="colocate", vllm_model_impl="vllm", vllm_enable_sleep_mode=False,
        vllm_server_base_url=str, vllm_server_host="0.0.0.0", vllm_server_port=8000, vllm_server_timeout=240.0,
        vllm_group_port=51216, vllm_gpu_memory_utilization=0.3, vllm_max_model_length=int, vllm_tensor_parallel_size=1,
        vllm_importance_sampling_correction=True, vllm_importance_sampling_mode="sequence_mask",
        vllm_importance_sampling_clip_max=3.0, vllm_importance_sampling_clip_min=float,
        vllm_importance_sampling_cap=float, use_transformers_continuous_batching=False,
        transformers_continuous_batching_config=dict, use_transformers_paged=False, cache_implementation=str,
    ),
    no_bearing(
        "Shunt lays out, computes and shares the work in its own way",
        per_device_eval_batch_size=8, pad_to_multiple_of="auto", use_cache=False, tf32=bool, full_determinism=False,
        activation_checkpointing_kwargs=dict, gradient_checkpointing_kwargs=dict, torch_empty_cache_steps=int,
        torch_compile=False, torch_compile_backend=str, torch_compile_mode=str, use_liger_kernel=False,
        liger_kernel_config=dict, accelerator_config=dict, average_tokens_across_devices=True, local_rank=-1,
        ddp_find_unused_parameters=bool, ddp_bucket_cap_mb=int, ddp_broadcast_buffers=bool, ddp_static_graph=bool,
        ddp_backend=str, ds3_gather_for_generation=True, dataloader_drop_last=False, dataloader_num_workers=0,
        dataloader_pin_memory=True, dataloader_persistent_workers=False, dataloader_prefetch_factor=int,
        dataloader_multiprocessing_context=str, dataloader_in_order=True, eval_do_concat_batches=True,
        eval_use_gather_object=False, eval_accumulation_steps=int,
    ),
    no_bearing(
        "the run folder holds every rollout, every metric and what a resume needs; Ctrl-C and SIGTERM save the step",
        log_completions=False, log_multimodal=True, num_completions_to_print=int, log_unique_prompts=False,
        log_on_each_node=True, logging_nan_inf_filter=True, include_num_input_tokens_seen="no", log_level="passive",
        log_level_replica="warning", disable_tqdm=bool, debug="", skip_memory_metrics=True, save_only_model=False,
        save_on_each_node=False, enable_jit_checkpoint=False,
    ),
    no_bearing("Shunt always shrinks its micro-batches when memory runs out", auto_find_batch_size=False),
    no_bearing("dropout is always off", disable_dropout=False),
    no_bearing("a function gets the columns that it takes", remove_unused_columns=False),
    no_bearing("a model that needs code of its own is refused when it loads", trust_remote_code=False),
    no_bearing(
        "TRL's GRPO does not use them either",
        do_train=False, do_eval=False, do_predict=False, label_names=list[str], label_smoothing_factor=0.0,
        prediction_loss_only=False, include_for_metrics=[], batch_eval_metrics=False, data_seed=int,
        train_sampling_strategy="random", length_column_name="length",
    ),
    no_bearing(
        "they only tune what is refused, or has no effect with one iteration",
        sapo_temperature_neg=1.05, sapo_temperature_pos=1.0, vespo_k_pos=2.0, vespo_lambda_pos=3.0, vespo_k_neg=3.0,
        vespo_lambda_neg=2.0, ref_model_mixup_alpha=0.6, ref_model_sync_steps=512, entropy_coef_min=0.0,
        entropy_coef_max=1.0, entropy_coef_delta=0.005, entropy_target=0.2,
        hub_token=str, hub_private_repo=bool, hub_model_id=str, hub_strategy="every_save", hub_always_push=False,
        hub_revision=str, project="huggingface", trackio_space_id=str, trackio_bucket_id=str,
        trackio_static_space_id=str, fsdp_config=dict,
    ),
    refused(
        "Shunt's loss has no such term or mask",
        top_entropy_quantile=1.0, entropy_coef=0.0, use_adaptive_entropy=False, off_policy_mask_threshold=float,
        router_aux_loss_coef=float,
    ),
    refused("Shunt always weights the divergence by the importance ratio", use_bias_correction_kl=True),
    refused("Shunt adds the weighted rewards up first", multi_objective_aggregation="sum_then_normalize"),
    works("with tools", max_tool_calling_iterations=int),
    refused("Shunt's reference stays fixed", sync_ref_model=False),
    refused(
        "Shunt samples from the distribution that it trains, and checks that the two agree",
        repetition_penalty=1.0, vllm_structured_outputs_regex=str, neftune_noise_alpha=float,
    ),
    refused(
        "the whole frozen model has one precision, in training and in evaluation",
        cast_lm_head_to_fp32=False, bf16_full_eval=False, fp16_full_eval=False,
    ),
    refused(
        "Shunt's AdamW and schedules have no further options",
        lr_scheduler_kwargs=dict, optim_args=str, optim_target_modules=list[str],
    ),
    refused(
        "each rank holds the whole model; launch with `torchrun`", fsdp=str, deepspeed=str, parallelism_config=dict
    ),
    refused(
        "a resume goes on with the next tasks, and with callbacks as they are given",
        ignore_data_skip=False, restore_callback_states_from_checkpoint=False,
    ),
    refused(
        "Shunt uploads nothing; after training, call `trainer.model.push_to_hub`",
        push_to_hub=False, log_completions_hub_repo=str,
    ),
]

OF_THE_TRAINER = [
    works(
        "the trainer's, as in TRL",
        model=str, reward_funcs=list, args=object, train_dataset=list, eval_dataset=list, processing_class=object,
        reward_processing_classes=list, callbacks=list,
    ),
    works("plain LoRA, without dropout, on the language model's linear layers", peft_config=object),
    refused("Shunt steps each block with an AdamW of its own, so as to take a bad step back", optimizers=(None, None)),
    works("bitsandbytes in 4 bits, with a `peft_config`", quantization_config=object),
    works("for [episodes](../agents.md), without images", tools=list, environment_factory=object),
    refused("Shunt samples rollouts itself", rollout_func=object),
]
# fmt: on


def default_of(entry: Any) -> Any:
    return None if callable(entry) else entry


def beyond_shunt(message: str) -> ArgumentError:
    """For what TRL runs and Shunt's loop does not."""
    return ArgumentError(f"{message} {OR_USE_TRL}")


def refusal(name: str, value: Any, reason: str) -> ArgumentError:
    return beyond_shunt(f"{name}={value!r:.80} is refused: {reason}.")


def mistake(name: str, value: Any, reason: str) -> ArgumentError:
    """For what no trainer runs."""
    return ArgumentError(f"{name}={value!r:.80} cannot be: {reason}.")


def check_refused(table: list[Row], given: Mapping[str, Any]) -> None:
    for row in table:
        for name, entry in row.defaults.items() if row.fate == "refused" else ():
            value, default = given[name], default_of(entry)
            if value != default and (value or default):  # 0, "" and {} are as good as None
                raise refusal(name, value, row.note)
