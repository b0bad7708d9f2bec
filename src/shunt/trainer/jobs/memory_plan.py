"""Says what memory a job needs before its weights load, and makes its batches smaller until it fits."""

import logging
import math
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from shunt.core.errors import InputError
from shunt.trainer.config.reading import flag
from shunt.trainer.config.whole import Config
from shunt.trainer.policy.footprint import Footprint
from shunt.trainer.policy.policy import TOKEN_BUDGET

log = logging.getLogger("shunt")

GIB = 2**30
USABLE = 0.9  # of the memory. The rest is for what the allocator cannot hand out, and for errors in the plan.
RUNTIME = {"cpu": 0.7 * GIB, "cuda": 0.25 * GIB}  # Python and the libraries; on a GPU, their workspaces
HOLES = {"cpu": 1.5, "cuda": 1.0}  # A CPU's allocator leaves gaps between the activations that are kept.
ANSWER_TOKENS = 256  # beside a prompt in a micro-batch. With fewer, a CPU spends its time reading weights.


class Work(NamedTuple):
    """Of one process."""

    longest_prompt: int
    trained_groups: int  # in a step; 0 for a job that only samples
    evaluated_tasks: int


class Needs(NamedTuple):
    model: float
    lora: float
    sampling: float
    scoring: float
    peak: float  # less than their sum, where sampling and scoring take turns


@dataclass(frozen=True)
class MemoryPlan:
    sizes: Footprint
    work: Work
    device: torch.device

    def needs(self, config: Config) -> Needs:
        """If every prompt is the longest, and every completion runs to its limit."""
        sizes, training, method = self.sizes, self.work.trained_groups > 0, config.new_method()
        learners = training * (1 + (method.has_quarantine and bool(config.gates)))
        # Both blocks have weights and a gradient. One that learns has Adam's moments, and a copy to go back to.
        copies = 4 + 2 * learners + training * (4 * bool(config.beta or method.keeps_start) + method.extra_copies)
        lora, undo = copies * sizes.block, 3 * learners * sizes.block
        (kept, passing), scoring = self._sampling(config), max(self._scoring(config), undo)
        if self.device.type == "cuda" and config.cuda_graphs and sizes.shares_prompts:
            turns = kept + max(passing, scoring)
        else:
            turns = max(kept + passing, scoring)
        return Needs(
            sizes.weights, lora, kept + passing, scoring, RUNTIME[self.device.type] + sizes.weights + lora + turns
        )

    def _sampling(self, config: Config) -> tuple[float, float]:
        """What a CUDA graph reads, and what is needed only for a moment."""
        sizes, prompt, found = self.sizes, self.work.longest_prompt, [(0.0, 0.0)]
        for groups, size in self._batches(config) if config.sampler == "local" else ():
            groups = min(groups, max(1, config.decode_rows // size))
            rows = groups * min(size, config.decode_rows)
            tokens = (groups if sizes.shares_prompts else rows) * prompt + rows * config.max_new_tokens
            cache = sizes.cached_token * tokens + sizes.cached_row * rows
            found.append(
                (sizes.folded + cache, max(1.5 * sizes.layer_token * groups * prompt, sizes.decoded_row * rows))
            )
        return max(found, key=sum)

    def _scoring(self, config: Config) -> float:
        sizes, prompt, budget = self.sizes, self.work.longest_prompt, self.budget(config)
        group = (1 if sizes.shares_prompts else config.group_size) * prompt + config.group_size * config.max_new_tokens
        if not self.work.trained_groups:  # Only a gate reads, and keeps nothing.
            return 1.5 * sizes.layer_token * max(budget, self._rollout(config)) * bool(config.gates)
        tokens = min(self.work.trained_groups, budget // group) * group or max(budget, self._rollout(config))
        kept = sizes.state + sizes.cached_token / sizes.layers if config.activation_checkpointing else sizes.layer_token
        return HOLES[self.device.type] * tokens * (sizes.layers * kept + 3 * sizes.layer_token) + sizes.head

    def _batches(self, config: Config) -> Sequence[tuple[int, int]]:
        return [(self.work.trained_groups, config.group_size), (self.work.evaluated_tasks, config.eval_samples)]

    def budget(self, config: Config) -> int:
        """Tokens in a micro-batch. In float32, a CPU's would set the run's peak, so it shrinks with the prompts."""
        usual = TOKEN_BUDGET[self.device.type]
        if self.device.type == "cpu" and config.dtype == "float32":
            usual = min(usual, max(usual // 2, self.work.longest_prompt + ANSWER_TOKENS))
        return config.micro_batch_tokens or usual

    def _rollout(self, config: Config) -> int:
        return self.work.longest_prompt + config.max_new_tokens

    def changes(self, config: Config, room: float) -> dict[str, Any]:
        """Settings that fit, or the leanest. Whichever of sampling and scoring takes more is cut first."""
        changes: dict[str, Any] = {}
        while (needs := self.needs(now := config.model_copy(update=changes))).peak > room:
            rows = min(now.decode_rows, max(groups * size for groups, size in self._batches(now)))
            cuts: list[tuple[float, dict[str, Any]]] = []
            if needs.sampling and rows > 1:
                step = config.group_size if rows >= 2 * config.group_size else 1
                cuts.append((needs.sampling, {"decode_rows": rows * 7 // 8 // step * step}))
            if (budget := self.budget(now)) > self._rollout(now):
                cuts.append((needs.scoring, {"micro_batch_tokens": max(budget // 2, self._rollout(now))}))
            elif self.work.trained_groups and not now.activation_checkpointing:
                cuts.append((needs.scoring, {"activation_checkpointing": True}))
            if not cuts:
                break
            changes |= max(cuts, key=lambda cut: cut[0])[1]
        return changes


def fitted(config: Config, work: Work, device: torch.device) -> Config:
    """Print the plan, and return the settings to run with. They change only how much is done at once."""
    plan = MemoryPlan(Footprint.of(config, device), work, device)
    room = config.memory_gib * GIB if config.memory_gib else available_memory(device)
    changes = plan.changes(config, USABLE * room)
    config = config.model_copy(update=changes)
    config = config.model_copy(update={"micro_batch_tokens": plan.budget(config)})
    needs = plan.needs(config)
    if needs.model + needs.lora > room:
        raise InputError(
            f"the model and its LoRA alone need {(needs.model + needs.lora) / GIB:.3g} GiB, and there are "
            f"{room / GIB:.3g}; {_advice(config)}. If there is more memory, say so with --memory-gib"
        )
    parts = {"model": needs.model, "LoRA": needs.lora, "sampling": needs.sampling, "scoring": needs.scoring}
    listed = ", ".join(f"{name} {size / GIB:.1f}" for name, size in parts.items() if size)
    log.info("Memory: up to %.1f of %.1f GiB (%s).", needs.peak / GIB, room / GIB, listed)
    if changes:
        log.info("To fit, this runs with %s.", _as_flags(changes))
    if needs.peak > room:
        log.warning("It may still run out of memory; %s, or shorten prompts and completions.", _advice(config))
    return config


def available_memory(device: torch.device) -> float:
    """What is free, and what this process has already."""
    if device.type == "cuda":
        return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device)
    limit = math.inf
    with suppress(OSError, ValueError):  # A container's limit, which psutil does not see.
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
    free = min(limit, psutil.virtual_memory().available + psutil.Process().memory_info().rss)
    return free / int(os.environ.get("LOCAL_WORLD_SIZE", 1))


def _advice(config: Config) -> str:
    leaner = {
        "a lower --gpu-memory-utilization for a vLLM server on this GPU": config.sampler == "vllm",
        "--quantize nf4": config.quantize == "none" and config.sampler == "local",
        "--dtype bfloat16": config.dtype == "float32",
        "a lower --rank or a smaller model": True,
    }
    return "try " + ", ".join(change for change, helps in leaner.items() if helps)


def _as_flags(changes: Mapping[str, Any]) -> str:
    return " ".join(flag(key) if value is True else f"{flag(key)} {value}" for key, value in changes.items())
