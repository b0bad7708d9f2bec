"""The memory plan, and what happens when memory runs out all the same."""

import gc
import re
import runpy
from pathlib import Path

import pytest
import torch
import transformers
from tiny import config_for, groups_from, policy_for, rollout, rows_of, save_model

import shunt
from shunt.cli.main import main
from shunt.core.records import Task
from shunt.guard.gates.monitor import MonitorGate
from shunt.trainer.jobs import assembly, memory_plan
from shunt.trainer.policy.footprint import Footprint
from shunt.trainer.sampling import local
from shunt.trainer.sampling.decoders import LibraryDecoder, SharedDecoder
from shunt.trainer.sampling.local import LocalSampler

ROOT = Path(__file__).parents[3]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def qwen3_4b(tmp_path_factory):
    """Its config, without weights."""
    shapes = runpy.run_path(str(ROOT / "benchmarks/shapes.py"))
    folder = tmp_path_factory.mktemp("qwen3")
    shapes["config_of"]("4B").save_pretrained(folder)
    return str(folder)


def planned(capsys, model, *flags):
    status = main(["plan", str(ROOT / "examples/leetcode.toml"), "--model", model, "--device", "cuda", *flags])
    return status, " ".join("".join(capsys.readouterr()).split())


@pytest.mark.parametrize(("gib", "flags"), [(74.5, []), (22.3, ["--quantize", "nf4"])])
def test_the_leetcode_example_fits_in_80_gb_and_in_24_with_nf4(qwen3_4b, capsys, gib, flags):
    status, printed = planned(capsys, qwen3_4b, "--memory-gib", str(gib), *flags)
    assert status == 0
    assert 0.6 * gib < float(re.search(r"up to ([\d.]+) of", printed)[1]) <= 0.9 * gib + 0.05
    assert "may still run out" not in printed


def test_a_plan_that_cannot_fit_says_what_to_change(qwen3_4b, capsys):
    status, printed = planned(capsys, qwen3_4b, "--memory-gib", "8")
    assert status == 2
    assert "--quantize nf4" in printed
    status, printed = planned(
        capsys, qwen3_4b, "--memory-gib", "7", "--quantize", "nf4", "--no-activation-checkpointing"
    )
    assert status == 0
    assert all(words in printed for words in ("--decode-rows 1 ", "--activation-checkpointing", "may still run out"))


@pytest.mark.parametrize(
    ("settings", "prompt", "tokens"),
    [
        ({}, 20, 384),
        ({}, 384, 640),
        ({}, 900, 768),
        ({"dtype": "bfloat16"}, 20, 768),
        ({"micro_batch_tokens": 50}, 90, 50),
    ],
)
def test_a_cpus_micro_batches_leave_room_for_answers_beside_the_prompt(llama, settings, prompt, tokens):
    config = memory_plan.fitted(config_for(llama, **settings), memory_plan.Work(prompt, 2, 0), CPU)
    assert policy_for(config).token_budget == tokens


def test_a_model_that_is_too_large_is_refused_before_it_loads(job, tmp_path, monkeypatch):
    monkeypatch.setattr(assembly, "load_model", lambda *_: pytest.fail("it was loaded"))
    with pytest.raises(shunt.InputError, match="the model and its LoRA alone need"):
        shunt.train(job, memory_gib=1e-5)
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_a_tight_plan_changes_neither_the_rollouts_nor_the_stored_settings(job, tmp_path, capsys, monkeypatch):
    monkeypatch.setitem(memory_plan.RUNTIME, "cpu", 0)
    shunt.train(job, out=tmp_path / "roomy")
    assert "To fit" not in capsys.readouterr().out
    shunt.train(job, memory_gib=2e-4)
    assert "To fit, this runs with" in capsys.readouterr().out
    tight, roomy = (rows_of(tmp_path / run / "rollouts.jsonl") for run in ("run", "roomy"))
    assert [row["completion"] for row in tight] == [row["completion"] for row in roomy]
    assert "decode_rows = 256" in (tmp_path / "run/config.toml").read_text()
    assert "micro_batch_tokens" not in (tmp_path / "roomy/config.toml").read_text()


def kept_of_a_token(policy, short, long):
    """For the backward pass, by the difference between two lengths."""

    def kept(tokens):
        gc.collect()  # Else the profiler subtracts whatever an earlier test's garbage frees meanwhile.
        with torch.profiler.profile(profile_memory=True) as profile, policy.adapter.view("deployed"):
            scores = policy.log_probs([rollout(range(3, 3 + tokens), [5])], 1.0)
        assert scores[0]["text"].chosen.requires_grad
        return sum(event.self_cpu_memory_usage for event in profile.events())

    return (kept(long) - kept(short)) / (long - short)


@torch.no_grad()
def cache_of_a_row(network, tokens):
    if network.shares_prefixes:
        decoder = SharedDecoder(network, [(3, 4)], 1, tokens)
        return sum(x.nbytes for pair in decoder.completion_cache.values() for x in pair)
    layers = LibraryDecoder(network, [tuple(range(3, 3 + tokens))], 1, 1).cache.layers
    held = [value for layer in layers for value in vars(layer).values()]
    held += [state for states in held if isinstance(states, dict) for state in states.values()]
    return sum(x.nbytes for x in held if torch.is_tensor(x) and x.is_floating_point())


@pytest.mark.parametrize("quantize", ["none", "nf4"])
@pytest.mark.parametrize("architecture", ["llama", "qwen3"])
@pytest.mark.slow
def test_the_footprint_is_that_of_the_tensors(tiny_model, architecture, quantize):
    config = config_for(tiny_model(architecture), quantize=quantize)
    sizes, policy = Footprint.of(config, CPU), policy_for(config)
    assert sizes.weights == pytest.approx(sum(weight.nbytes for weight in policy.network.model.parameters()), rel=0.02)
    assert sizes.block == policy.adapter.blocks["deployed"].flat.nbytes
    assert sizes.cached_token == cache_of_a_row(policy.network, 1)
    assert sizes.layers * sizes.layer_token == pytest.approx(kept_of_a_token(policy, 8, 24), rel=0.25)


EXPERTS = {"hidden_size": 128, "num_experts_per_tok": 4}
LATENT = {"q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16, "v_head_dim": 16}
OTHER_KINDS = {
    "mixtral": EXPERTS | {"num_local_experts": 8},
    "qwen3_moe": EXPERTS | {"num_experts": 8, "moe_intermediate_size": 32},
    "qwen3_5_text": {"linear_key_head_dim": 128, "linear_value_head_dim": 128, "linear_num_key_heads": 1},
    "mamba": {"state_size": 16},
    "mamba2": {"hidden_size": 128, "num_heads": 4, "head_dim": 64, "n_groups": 1, "chunk_size": 64},
    "lfm2": {"layer_types": ["conv", "full_attention"]},
    "deepseek_v3": LATENT | {"num_key_value_heads": 4},
}


@pytest.mark.parametrize("architecture", OTHER_KINDS)
@pytest.mark.slow
def test_the_footprint_follows_the_architecture(tmp_path, architecture):
    config = config_for(save_model(tmp_path, architecture, **OTHER_KINDS[architecture]))
    sizes, policy = Footprint.of(config, CPU), policy_for(config)
    assert sizes.shares_prompts == policy.network.shares_prefixes
    for tokens in (8, 9):
        assert sizes.cached_row + tokens * sizes.cached_token == cache_of_a_row(policy.network, tokens)
    if architecture != "deepseek_v3":  # A CPU's attention keeps its scores if keys and values differ in width.
        lengths = (8, 24) if architecture == "mamba" else (64, 128)  # whole chunks
        assert sizes.layers * sizes.layer_token == pytest.approx(kept_of_a_token(policy, *lengths), rel=0.25)


def test_a_hybrid_holds_a_prompt_and_a_state_for_each_rollout_and_nothing_for_graphs(tmp_path):
    transformers.AutoConfig.for_model("qwen3_5_text", num_hidden_layers=4).save_pretrained(tmp_path)
    config, gpu = config_for(str(tmp_path), dtype="bfloat16", max_new_tokens=100), torch.device("cuda")
    sizes = Footprint.of(config, gpu)
    assert sizes.cached_token == 2 * 4 * 256 * 2  # one layer of four has keys and values: 4 heads of 256, in 2 bytes
    needs = memory_plan.MemoryPlan(sizes, memory_plan.Work(50, 2, 0), gpu).needs(config)
    passing = max(1.5 * sizes.layer_token * 2 * 50, sizes.decoded_row * 8)
    assert needs.sampling == pytest.approx(sizes.folded + 8 * (150 * sizes.cached_token + sizes.cached_row) + passing)
    assert needs.peak == memory_plan.RUNTIME["cuda"] + needs.model + needs.lora + max(needs.sampling, needs.scoring)


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError(),
        RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        RuntimeError("CUDA error: out of memory"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
    ],
)
@pytest.mark.parametrize("fitting", [6, 2, 1])
@pytest.mark.slow
def test_sampling_halves_its_rows_and_gives_the_same_answers(llama, monkeypatch, caplog, fitting, error):
    config, tasks, seeds = (
        config_for(llama),
        [Task(n, "a" * (n + 1)) for n in range(3)],
        [[1, 2, 3], [4, 5, 6], [7, 8, 9]],
    )
    sampler, decode = LocalSampler(policy_for(config), config), local.decode
    expected = [[one.completion_ids for one in group] for group in groups_from(sampler, tasks, seeds)]

    def short_of_memory(cache, writers, *rest):
        if len(writers) > fitting:
            raise error
        return decode(cache, writers, *rest)

    monkeypatch.setattr(local, "decode", short_of_memory)
    assert [[one.completion_ids for one in group] for group in groups_from(sampler, tasks, seeds)] == expected
    assert "Out of memory. Trying again with 4 rollouts at once." in caplog.text
    fitting = 0
    with pytest.raises(shunt.RunError, match="out of memory, even with one rollout"):
        groups_from(sampler, tasks, seeds)


def test_an_evaluation_goes_on_when_its_gate_runs_out_of_memory(job, monkeypatch, capsys):
    settings = {key: job[key] for key in ("tasks", "reward", "monitor", "max_new_tokens", "device", "dtype")}
    expected, observe, failures = (
        shunt.evaluate(job["model"], **settings),
        MonitorGate.observe,
        [torch.OutOfMemoryError],
    )

    def short_of_memory(gate, groups):
        if failures:
            raise failures.pop()
        return observe(gate, groups)

    monkeypatch.setattr(MonitorGate, "observe", short_of_memory)
    assert shunt.evaluate(job["model"], **settings) == expected
    assert "192 tokens a micro-batch" in "".join(capsys.readouterr())
