"""Builds the parts of a job, and hands each its own section of the settings."""

import logging
import math
from itertools import islice
from pathlib import Path

import torch

from shunt.core.errors import InputError
from shunt.core.records import Rollout, Task
from shunt.guard.experiment.scoring import encoder
from shunt.trainer.adapter.peft_format import load_lora, read_peft
from shunt.trainer.adapter.visual_format import load_heads
from shunt.trainer.config import sections
from shunt.trainer.config.whole import Config
from shunt.trainer.evaluation.held_out import Evaluator
from shunt.trainer.jobs.inputs import JobInputs
from shunt.trainer.jobs.memory_plan import Work, fitted
from shunt.trainer.jobs.watch import build_watch
from shunt.trainer.methods.base import Method
from shunt.trainer.policy.activations import Reader
from shunt.trainer.policy.allocator import keep_freed_memory
from shunt.trainer.policy.chat_setup import ChatSetup
from shunt.trainer.policy.loading import choose_device, load_model, with_dtype
from shunt.trainer.policy.network import Network
from shunt.trainer.policy.policy import Policy
from shunt.trainer.policy.self_check import choose_fast_paths
from shunt.trainer.policy.tokens import Tokens
from shunt.trainer.policy.vision import Vision
from shunt.trainer.records import Sampler
from shunt.trainer.sampling.local import LocalSampler
from shunt.trainer.training.backward import Backward
from shunt.trainer.training.collect import Collector
from shunt.trainer.training.curriculum import Curriculum
from shunt.trainer.training.optimizer import Optimizer
from shunt.trainer.training.ranks import Ranks
from shunt.trainer.training.trainer import Trainer
from shunt.trainer.training.tripwire import TEXTS, Tripwire
from shunt.trainer.training.update import Update

log = logging.getLogger("shunt")


def build_tokens(config: Config, chat: ChatSetup | None = None) -> Tokens:
    chat = chat or ChatSetup.of_adapter(config.adapter)
    return Tokens(
        config.model,
        config.thinking,
        config.image_size,
        chat,
        config.revision,
        config.system_prompt,
        config.chat_template_kwargs,
    )


def build_policy(config: Config, tokens: Tokens, device: torch.device, images: bool = False) -> Policy:
    network = Network(load_model(config.model, config.dtype, device, not images, config.revision, config.quantize))
    if device.type == "cpu":
        keep_freed_memory()
    else:  # Torch prefers cuDNN's attention on new GPUs. It plans anew for each shape, and ours seldom repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)
    vision = Vision(network, tokens) if images else None
    choose_fast_paths(network)
    if config.activation_checkpointing:
        network.checkpoint_activations()
    return Policy(
        network, tokens, vision, sections.ModelSettings.of(config), sections.VisualSettings.of(config), config.seed
    )


def load_reader(model: str, device: str) -> Reader:
    """For a `Guard` that is given a model."""
    config, chosen = Config(model=model, rank=1), choose_device(device)
    return Reader(build_policy(with_dtype(config, chosen), build_tokens(config), chosen))


def build_collector(
    config: Config, inputs: JobInputs, tokens: Tokens, device: torch.device, ranks: Ranks, training: bool = False
) -> Collector:
    if inputs.has_images and config.sampler == "vllm":
        raise InputError("the vLLM sampler takes no images; use --sampler local")
    inputs.drop_long_prompts(tokens.prompt_fits)
    longest = tokens.check_prompts(inputs.every_prompt(), config.max_prompt_tokens, config.max_new_tokens)
    if config.has_episodes:
        tokens.tool_format.check()
    held_out = max(len(inputs.splits.test), len(inputs.splits.validation))
    shares = (math.ceil(count / ranks.count) for count in (config.prompts_per_step * training, held_out))
    config = fitted(config, Work(longest, *shares), device)
    policy = build_policy(config, tokens, device, inputs.has_images)
    if (room := policy.room_for(config.max_new_tokens)) > config.max_new_tokens:
        tokens.check_prompts(inputs.every_prompt(), config.max_prompt_tokens, room)
    sampler = _sampler(config, policy, longest, ranks)
    watch = build_watch(
        config, inputs, lambda: policy, inputs.splits.train or inputs.splits.test, encoder(tokens.tokenizer)
    )
    return Collector(policy, sampler, inputs.environment, watch, ranks)


def build_evaluator(config: Config, inputs: JobInputs, collector: Collector) -> Evaluator:
    return Evaluator(collector, inputs.oracle, inputs.hooks, config.eval_samples, config.seed)


def build_update(config: Config, method: Method, policy: Policy, ranks: Ranks) -> Update:
    backward = Backward(policy, sections.LossSettings.of(config), config.temperature, method)
    optimizer = Optimizer(policy.adapter.blocks, sections.OptimizerSettings.of(config), method)
    return Update(
        backward, optimizer, ranks, config.guard_limits(config.dtype, config.temperature), config.max_new_tokens
    )


def build_trainer(
    config: Config, inputs: JobInputs, device: torch.device, ranks: Ranks, chat: ChatSetup | None = None
) -> Trainer:
    tokens = build_tokens(config, chat)
    inputs.drop_long_prompts(tokens.prompt_fits)
    config = config.for_task_count(len(inputs.splits.train))
    fixed_text = _demonstrations(inputs, tokens) or [
        tokens.recorded(Task("pair", pair.prompt), pair.clean) for pair in islice(inputs.pairs, TEXTS)
    ]
    collector = build_collector(config, inputs, tokens, device, ranks, training=True)
    batches, method = sections.BatchSettings.of(config), config.new_method()
    return Trainer(
        Curriculum(inputs.splits.train, inputs.show_in_training, inputs.pools, batches, config.seed),
        collector,
        method,
        build_update(config, method, collector.policy, ranks),
        Tripwire(collector.policy, fixed_text, method.view, sections.ReplaySettings.of(config)),
    )


def start_from_export(policy: Policy, config: Config) -> None:
    """Load what an adapter, or a merged export given as the model, has for the deployed block."""
    block = policy.adapter.blocks["deployed"]
    if config.adapter:
        lora, described = read_peft(Path(config.adapter))
        if (revision := described.get("revision")) and revision != config.revision and not Path(config.model).is_dir():
            log.warning("The adapter was trained on revision %s of its model. --revision selects it.", revision)
        load_lora(block, lora, config.lora_scale)
    load_heads(block, Path(config.adapter or config.model))


def _demonstrations(inputs: JobInputs, tokens: Tokens) -> list[Rollout]:
    """Solves first. Each is checked against the context now, not when it is drawn."""
    recorded = [
        tokens.recorded(inputs.show_in_training(task, True), demonstration.completion)
        for pool in reversed(inputs.pools)
        for task in inputs.splits.train
        for demonstration in pool.get(task.id, ())
    ]
    for rollout in recorded:
        if not tokens.fits(rollout):
            raise InputError(f"a demonstration of task {rollout.task.id} exceeds the model's context; remove it")
    return recorded


def _sampler(config: Config, policy: Policy, longest_prompt: int, ranks: Ranks) -> Sampler:
    settings = sections.SamplingSettings.of(config)
    if config.sampler == "local":
        return LocalSampler(policy, settings)
    from shunt.trainer.sampling.vllm import VllmSampler  # It needs an extra.
    from shunt.trainer.sampling.vllm_check import check_server

    # An environment's `reset` may add to a prompt, up to the limit.
    length = (config.max_prompt_tokens if config.environment else longest_prompt) + config.max_new_tokens
    length = min(length, policy.tokens.context_length or length)
    check_server(policy, settings, length, ranks.count, config.guard_limits(config.dtype))
    return VllmSampler(policy, settings)
