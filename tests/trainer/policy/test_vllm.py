import os
import threading

import pytest
import torch
from stand_in import StandIn
from tiny import config_for, policy_for, rows_of

import shunt
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.sampling.vllm_check import check_server

pytestmark = pytest.mark.slow


@pytest.fixture
def server(llama):
    with StandIn(llama) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.released.set()
        server.shutdown()


@pytest.fixture
def job(job, server):
    return job | {"sampler": "vllm", "vllm_url": server.url, "decode_rows": 4}


def assert_trained_within_the_guards(run, steps):
    rows = rows_of(run / "metrics.jsonl")
    assert [row["refused"] for row in rows] == [None] * steps
    assert all(0 < row["guard_text_mean"] < 1e-4 for row in rows)


@pytest.mark.parametrize("view", ["deployed", "full"])
def test_each_batch_has_an_adapter_of_its_own(job, server, tmp_path, view):
    (tmp_path / "shared").mkdir()
    shunt.train(job, method="route", sample_view=view, vllm_adapter_dir=tmp_path / "shared", eval_start=False)
    assert_trained_within_the_guards(tmp_path / "run", 3)
    assert [name.split("-")[1] for name in server.names] == ["full", view, view, view, "deployed", "full"]
    assert len(set(server.names)) == 6
    assert not server.adapters
    assert not list((tmp_path / "shared").iterdir())


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("no run-time adapters", "404.*must allow run-time adapters"),
        ("low rank", "greater than max_lora_rank"),
        ("ignores adapters", "ignores adapters: its log-probs are not this model's"),
        ("processed", "log-probs are not this model's"),
        ("short", "takes 8 tokens"),
        ("no ids", "no token ids"),
        ("dead", "does not answer"),
    ],
)
def test_a_wrong_set_up_is_found_before_step_1(job, server, tmp_path, fault, cause):
    server.fault = fault
    line = "VLLM_ALLOW_RUNTIME_LORA_UPDATING=True vllm serve .* --dtype float32 --enable-lora --max-lora-rank 8 "
    with pytest.raises(shunt.InputError, match=f"{cause}.*Start the server with: {line}"):
        shunt.train(job)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("rank", [1, 8])
def test_a_server_that_ignores_adapters_is_found_in_bfloat16_too(job, server, rank):
    shunt.train(job, dtype="bfloat16", rank=rank, steps=1, eval=False, out=job["out"] + "-right")
    server.fault = "ignores adapters"
    with pytest.raises(shunt.InputError, match="ignores adapters"):
        shunt.train(job, dtype="bfloat16", rank=rank)


def test_the_suggested_server_suits_the_rank_and_the_processes(job, server, llama):
    server.fault = "short"
    config = config_for(llama, rank=130, sampler="vllm", vllm_url=server.url)
    with pytest.raises(shunt.InputError, match=r"--max-loras 3 .* --max-lora-rank 320 "):
        check_server(policy_for(config), config, 64, 3, config.guard_limits("float32"))
    with pytest.raises(shunt.InputError, match="lower --rank to 256"):
        shunt.train(job, rank=257)


def failing_after_step_1(server, fault):
    def reward(completion_ids):
        server.fault = fault
        return [ids[0] for ids in completion_ids]

    return reward


@pytest.mark.parametrize(
    ("fault", "cause"),
    [("stale", "refused, the last by check text_"), ("dead", "does not answer"), ("hangs", "timed out")],
)
def test_a_server_that_fails_later_ends_the_run_and_loses_nothing(job, server, tmp_path, fault, cause):
    timeout = {"vllm_timeout": 2} if fault == "hangs" else {}
    with pytest.raises(shunt.RunError, match=cause):
        shunt.train(job, method="none", max_refusals=1, reward=failing_after_step_1(server, fault), **timeout)
    assert load_checkpoint(tmp_path / "run", None).progress.applied == 1


def test_a_busy_server_is_tried_again(job, server, tmp_path):
    shunt.train(job, reward=failing_after_step_1(server, "busy once"), steps=2, eval=False)
    assert_trained_within_the_guards(tmp_path / "run", 2)


@pytest.mark.skipif("SHUNT_TEST_VLLM_URL" not in os.environ, reason="SHUNT_TEST_VLLM_URL names no vLLM server")
@pytest.mark.parametrize("view", ["deployed", "full"])
def test_a_real_server(job, tmp_path, view):
    """It must serve SmolLM2-135M-Instruct in float32, with adapters of rank 16."""
    real = {"model": "HuggingFaceTB/SmolLM2-135M-Instruct", "vllm_url": os.environ["SHUNT_TEST_VLLM_URL"]}
    tasks = [{"prompt": [{"role": "user", "content": f"Name one {thing}."}]} for thing in ("fruit", "city", "bird")]
    summary = shunt.train(job | real, tasks=tasks, sample_view=view, rank=8, lr=1e-3, max_new_tokens=16, decode_rows=8)
    assert_trained_within_the_guards(tmp_path / "run", 3)
    assert summary["deployed"]["n"] == summary["full"]["n"] == 4


def test_more_stop_strings_than_the_server_takes(job, server, tmp_path):
    shunt.train(job, stop=list("abcdefghijklmnopqrstuvwxyz"), max_new_tokens=30, steps=1, eval=False)
    answers = [row["completion"] for row in rows_of(tmp_path / "run/rollouts.jsonl")]
    assert max(len(request["stop"]) for request in server.requests) == 4
    assert any(text[-1] in "efghijklmnopqrstuvwxyz" for text in answers)
    assert not any(letter.isascii() and letter.islower() for text in answers for letter in text[:-1])


def test_the_server_must_hold_what_an_environment_adds_to_a_prompt(job, server):
    class Wordy:
        def reset(self):
            return "Long. " * 90

    with pytest.raises(shunt.InputError, match="--max-model-len 706"):
        shunt.train(job, environment_factory=Wordy, max_prompt_tokens=700)


def test_on_a_gpu_the_printed_line_has_16_bits(llama, server, monkeypatch):
    config = config_for(llama, sampler="vllm", vllm_url=server.url)
    policy, server.fault = policy_for(config), "short"
    monkeypatch.setattr(policy.network, "device", torch.device("cuda"))
    with pytest.raises(shunt.InputError, match=r"train with --dtype bfloat16.*vllm serve .* --dtype bfloat16"):
        check_server(policy, config, 64, 1, config.guard_limits("float32"))
