"""Finds a vLLM server that is set up wrongly before step 1, and gives the command that starts a right one."""

import shlex
from collections.abc import Mapping
from urllib.parse import urlsplit

import torch
from torch import Tensor

from shunt.core.errors import InputError, RunError
from shunt.core.records import Rollout, Task, View
from shunt.trainer.config.sections import SamplingSettings
from shunt.trainer.objective.replay import Refused, read_replay
from shunt.trainer.policy.policy import Policy
from shunt.trainer.sampling.rollouts import roll_out
from shunt.trainer.sampling.vllm import VllmSampler

SERVER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)  # what --max-lora-rank takes
SHARED_GPU = 0.4  # the server's share of a GPU that the trainer is on too; left alone, it takes nearly all
# With these settings, log-probs after temperature or truncation are far from those before.
TRIAL = {"temperature": 0.5, "top_k": 2, "max_new_tokens": 8, "min_new_tokens": 8}
NOISES = (0.02, 0.05, 0.15, 0.5)  # of the trial adapter's weights
CLEAR_EFFECT = 0.3  # nats a token: several times bfloat16's rounding


def check_server(
    policy: Policy, settings: SamplingSettings, length: int, processes: int, guard_limits: Mapping[str, float]
) -> None:
    """`length` is that of the longest prompt with its completion."""
    network, length = policy.network, max(length, 32)
    if network.crosses_switch(0, length):
        raise InputError(
            f"this model's LongRoPE changes its frequencies after {network.rope_switch} tokens, and a vLLM server "
            f"keeps one set throughout. This run needs {length} tokens; shorten it, or use --sampler local"
        )
    sampler = VllmSampler(policy, settings.model_copy(update=TRIAL))
    try:
        served = sampler.call("GET", "/v1/models")["data"]
        if (longest := min(model.get("max_model_len") or length for model in served)) < length:
            raise RunError(f"the vLLM server takes {longest} tokens, and this run needs {length}")
        _try_an_adapter(sampler, guard_limits)
    except (RunError, Refused, LookupError, TypeError, ValueError) as failure:
        cause = str(failure)
        if isinstance(failure, Refused):
            cause = (
                f"the vLLM server's log-probs are not this model's ({failure}). It has another model or "
                "precision, or reports log-probs after temperature"
            )
        elif not isinstance(failure, RunError):
            cause = f"{sampler.url} does not answer as a vLLM server does"
        dtype, advice = str(network.model.dtype).removeprefix("torch."), "Start the server"
        if dtype == "float32" and network.device.type == "cuda":
            dtype, advice = "bfloat16", "On a GPU, vLLM's LoRA takes 16 bits: train with --dtype bfloat16, and start it"
        elif dtype == "float32":
            advice = "If it is on a GPU, give it and this run --dtype bfloat16 instead. Start the server"
        raise InputError(f"{cause}. {advice} with: {_serve_line(sampler, length, processes, dtype)}") from failure


def _try_an_adapter(sampler: VllmSampler, guard_limits: Mapping[str, float]) -> None:
    """Sample through an adapter of the full view's rank that clearly changes the model, and replay the result.

    The guards alone would not do: in bfloat16, their limits are wider than a mild adapter's whole effect.
    """
    policy = sampler.policy

    def error(rollout: Rollout, view: View) -> Tensor:
        [scores] = policy.score([rollout], view, temperature=1.0)
        return scores["text"].chosen - torch.tensor(rollout.sampled_in("text"))

    for size in NOISES:
        with policy.adapter.using(policy.adapter.trial_weights(size, seed=0)):
            [[rollout]] = roll_out(policy, sampler, [Task("check", "One, two, three")], [[0]], "full")
            with_adapter, without = error(rollout, "full"), error(rollout, "base")
        if (with_adapter - without).abs().mean() >= min(CLEAR_EFFECT, 10 * guard_limits["mean"]):
            break
    if without.norm() < with_adapter.norm() / 2:
        raise RunError("the vLLM server ignores adapters: its log-probs are not this model's, but the base model's")
    for reading in read_replay("text", [("a trial completion", with_adapter)], guard_limits):
        reading.check()


def _serve_line(sampler: VllmSampler, length: int, processes: int, dtype: str) -> str:
    tokens, network = sampler.policy.tokens, sampler.policy.network
    options = {
        "--revision": tokens.revision,
        "--tokenizer-revision": tokens.revision,
        "--host": "127.0.0.1",
        "--port": urlsplit(sampler.url).port or 8000,
        "--max-loras": processes if processes > 1 else None,  # Each process loads an adapter of its own.
        "--gpu-memory-utilization": SHARED_GPU if network.device.type == "cuda" else None,
        "--dtype": dtype,
    }
    named = shlex.join(word for name, value in options.items() if value for word in (name, str(value)))
    rank = next(rank for rank in SERVER_RANKS if rank >= 2 * sampler.policy.adapter.rank)
    return (
        f"VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve {shlex.quote(tokens.model)} {named} --enable-lora "
        f"--max-lora-rank {rank} --max-model-len {length} --logprobs-mode raw_logprobs --generation-config vllm"
    )
