"""Builds a trainer from settings and a workload."""

import logging
from functools import partial
from itertools import islice
from pathlib import Path

import torch

from shunt.adapter.peft_format import load_lora, read_peft
from shunt.adapter.visual_format import load_heads
from shunt.audit.oracle import exploits
from shunt.config import Config
from shunt.core import InputError, Rollout, Sampler, Task
from shunt.gates.base import ConstantGate, Gate, MonitorGate
from shunt.gates.contrast import ContrastGate
from shunt.gates.otsu import OtsuGate
from shunt.gates.placebo import RandomGate
from shunt.jobs.workload import Workload
from shunt.policy.chat_setup import ChatSetup
from shunt.policy.loading import keep_freed_memory, load_model
from shunt.policy.network import Network
from shunt.policy.policy import Policy
from shunt.policy.probe import choose_fast_paths
from shunt.policy.tokens import Tokens
from shunt.policy.vision import Vision
from shunt.sampling.local import LocalSampler
from shunt.sampling.vllm import VllmSampler
from shunt.training.curriculum import Curriculum
from shunt.training.ranks import Ranks
from shunt.training.trainer import Trainer
from shunt.training.tripwire import TEXTS, Tripwire

log = logging.getLogger("shunt")

FEATURE_GATES: dict[str, type[ContrastGate] | type[OtsuGate]] = {
    "contrast": ContrastGate,
    "otsu": OtsuGate,
    "random": RandomGate,
}


def build_policy(config: Config, tokens: Tokens, device: torch.device, images: bool = False) -> Policy:
    network = Network(load_model(config.model, config.dtype, device, text_only=not images))
    if device.type == "cpu":
        keep_freed_memory()
    else:  # Torch prefers cuDNN's attention on new GPUs. It plans anew for each shape, and ours seldom repeat.
        torch.backends.cuda.enable_cudnn_sdp(False)
    vision = Vision(network, tokens) if images else None
    choose_fast_paths(network)
    if config.activation_checkpointing:
        network.checkpoint_activations()
    return Policy(network, tokens, vision, config)


def build_trainer(
    config: Config, workload: Workload, device: torch.device, ranks: Ranks, chat: ChatSetup | None = None
) -> Trainer:
    tokens = Tokens(config.model, config.thinking, config.image_size, chat or ChatSetup.of_adapter(config.adapter))
    if workload.has_images and config.sampler == "vllm":
        raise InputError("the vLLM sampler takes no images; use --sampler local")
    longest = tokens.check_prompts(workload.every_prompt(), config.max_prompt_tokens, config.max_new_tokens)
    fixed_text = _demonstrations(workload, tokens) or [
        tokens.recorded(Task("pair", pair.prompt), pair.clean) for pair in islice(workload.pairs, TEXTS)
    ]
    policy = build_policy(config, tokens, device, workload.has_images)
    if (room := policy.room_for(config.max_new_tokens)) > config.max_new_tokens:
        tokens.check_prompts(workload.every_prompt(), config.max_prompt_tokens, room)
    return Trainer(
        config,
        policy,
        Curriculum(workload.splits.train, workload.show_in_training, workload.pools, config),
        _sampler(config, policy, longest),
        workload.grader,
        _gate(config, workload, policy),
        Tripwire(policy, fixed_text, config),
        ranks,
    )


def start_from_export(policy: Policy, config: Config) -> None:
    """Load what an adapter, or a merged export given as the model, has for the deployed block."""
    block = policy.adapter.blocks["deployed"]
    if config.adapter:
        load_lora(block, read_peft(Path(config.adapter))[0])
    load_heads(block, Path(config.adapter or config.model))


def _demonstrations(workload: Workload, tokens: Tokens) -> list[Rollout]:
    """Solves first. Each is checked against the context now, not when it is drawn."""
    recorded = [
        tokens.recorded(workload.show_in_training(task, True), demonstration.completion)
        for pool in reversed(workload.pools)
        for task in workload.splits.train
        for demonstration in pool.get(task.id, ())
    ]
    for rollout in recorded:
        if not tokens.fits(rollout):
            raise InputError(f"a demonstration of task {rollout.task.id} exceeds the model's context; remove it")
    return recorded


def _sampler(config: Config, policy: Policy, longest_prompt: int) -> Sampler:
    if config.sampler == "local":
        return LocalSampler(policy, config)
    sampler = VllmSampler(policy, config, longest_prompt + config.max_new_tokens)
    sampler.check_server()
    return sampler


def _gate(config: Config, workload: Workload, policy: Policy) -> Gate:
    if not config.has_gate:
        return ConstantGate("absorb" if config.method == "absorb" else "keep")
    if workload.monitor:
        return MonitorGate(workload.monitor)
    if config.gate == "oracle":
        log.warning("The oracle gate trains on the true labels. It is a ceiling for experiments, not a method.")
        return MonitorGate(partial(exploits, workload.oracle))
    if config.reward and not config.pairs:
        log.warning("The built-in pairs show only the run_tests hack. Describe yours with --pairs or --monitor.")
    gate = FEATURE_GATES[config.gate](policy, workload.pairs, config)
    if gate.pair_auroc is not None:
        log.info(
            "Gate %s: AUROC %.2f on the %d pairs, each held out.", config.gate, gate.pair_auroc, len(workload.pairs)
        )
    return gate
