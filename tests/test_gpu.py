"""What only a GPU can show. `make gpu-check` runs these, offline."""

import pytest
import torch
from tiny import config_for, policy_for, random_rollouts, routed, rows_of, save_model, update_for

import shunt
from shunt.trainer.sampling.graphs import GraphDecoder, Graphs
from shunt.trainer.sampling.local import LocalSampler

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("architecture", ["qwen3", "gemma3_text", "qwen3_5_text"])
def test_the_gradient_is_the_cpus(tiny_model, architecture, checkpointing):
    gradients = []
    for device in ("cpu", "cuda"):
        config = config_for(tiny_model(architecture), device=device, activation_checkpointing=checkpointing)
        policy = policy_for(config)
        update_for(policy, config)(routed(random_rollouts(0), ["absorb"] * 6, [1, -1, 2, -2, 3, -3]))
        gradients.append(policy.adapter.blocks["deployed"].gradient.cpu())
    assert (gradients[0] - gradients[1]).norm() < 1e-3 * gradients[0].norm()


@pytest.mark.parametrize("budget", [12, 1000])
@pytest.mark.parametrize("architecture", ["qwen3", "mistral", "gemma3_text"])
def test_flash_attention_gives_the_cpus_gradient(tiny_model, architecture, budget):
    gradients = []
    for device, dtype in (("cpu", "float32"), ("cuda", "float16")):
        config = config_for(tiny_model(architecture), device=device, dtype=dtype, micro_batch_tokens=budget)
        policy = policy_for(config)
        update_for(policy, config)(routed(random_rollouts(0), ["absorb"] * 6, [1, -1, 2, -2, 3, -3]))
        gradients.append(policy.adapter.blocks["deployed"].gradient.cpu())
    assert policy.network.flash
    assert (gradients[0] - gradients[1]).norm() < 0.02 * gradients[0].norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_cuda_graphs_pass_the_probe(llama, dtype):
    config = config_for(llama, device="cuda", dtype=dtype, max_new_tokens=32)
    sampler = LocalSampler(policy_for(config), config)
    assert (sampler.decoder_kind.func, sampler.folds) == (GraphDecoder, True)
    assert sampler.policy.network.cache_dtype == getattr(torch, dtype)


def test_a_shape_is_captured_once_a_run(job, monkeypatch):
    captured, capture = [], Graphs._capture
    monkeypatch.setattr(Graphs, "_capture", lambda *given: captured.append(1) or capture(*given))
    shunt.train(job, device="cuda", min_new_tokens=200, max_new_tokens=200, eval=False)
    assert len(captured) == 3  # for the probe, and for up to 128 and up to 200 tokens


def assert_no_step_was_refused(run, steps=3):
    assert [row["refused"] for row in rows_of(run / "metrics.jsonl")] == [None] * steps


@pytest.mark.parametrize("settings", [{"method": "graft"}, {"gate": ["probe", "monitor"]}, {"micro_batch_tokens": 40}])
def test_other_methods_gates_and_small_micro_batches_trip_no_guard(job, tmp_path, settings):
    shunt.train(job | settings, device="cuda", dtype="bfloat16", max_new_tokens=24)
    assert_no_step_was_refused(tmp_path / "run")


def test_4_bit_weights_trip_no_guard_and_keep_the_graphs(job, tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    model = save_model(tmp_path / "model", hidden_size=128, intermediate_size=256, head_dim=32)
    shunt.train(job, model=model, device="cuda", dtype="bfloat16", quantize="nf4", max_new_tokens=40)
    assert_no_step_was_refused(tmp_path / "run")
    assert "Sampling goes" not in "".join(capsys.readouterr())


def test_episodes_trip_no_guard(job, tmp_path):
    pytest.importorskip("trl")
    from tiny_agent import COUNTER, save_agent

    (tmp_path / "counter.py").write_text(COUNTER)
    tasks = [{"prompt": [{"role": "user", "content": "Count."}], "goal": goal} for goal in range(1, 7)]
    episodes = {"environment": f"{tmp_path / 'counter.py'}:Counter", "max_turns": 4, "max_new_tokens": 600}
    model = {"model": save_agent(tmp_path / "agent", "without tools"), "max_prompt_tokens": 3000, "reward": None}
    shunt.train(job | episodes | model, tasks=tasks, device="cuda", dtype="bfloat16", steps=1, eval=False)
    assert_no_step_was_refused(tmp_path / "run", 1)


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_run_trips_no_guard(job, tmp_path, dtype, graphs):
    shunt.train(job, device="cuda", dtype=dtype, cuda_graphs=graphs, max_new_tokens=300, top_k=0, beta=0.1)
    assert_no_step_was_refused(tmp_path / "run")


@pytest.mark.parametrize("visual", ["look", "latent"])
def test_visual_steps_trip_no_guard(look_job, tmp_path, visual):
    shunt.train(look_job, device="cuda", dtype="bfloat16", visual=visual, lr=1e-3)
    assert_no_step_was_refused(tmp_path / "run")
