"""What only a GPU can show. `make gpu-check` runs these, offline."""

import pytest
import torch
from tiny import config_for, policy_for, random_rollouts, routed, rows_of, update_for

import shunt
from shunt.sampling.graphs import GraphDecoder
from shunt.sampling.local import LocalSampler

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


def test_cuda_graphs_pass_the_probe(llama):
    config = config_for(llama, device="cuda")
    assert LocalSampler(policy_for(config), config).decoder_kind is GraphDecoder


@pytest.mark.parametrize("graphs", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_a_run_trips_no_guard(job, tmp_path, dtype, graphs):
    shunt.train(job, device="cuda", dtype=dtype, cuda_graphs=graphs, max_new_tokens=300, top_k=0, beta=0.1)
    assert [row["refused"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == [None] * 3


@pytest.mark.parametrize("visual", ["look", "latent"])
def test_visual_steps_trip_no_guard(look_job, tmp_path, visual):
    shunt.train(look_job, device="cuda", dtype="bfloat16", visual=visual, lr=1e-3)
    assert [row["refused"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == [None] * 3
