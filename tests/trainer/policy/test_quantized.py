"""Base weights in 4 bits."""

import json

import peft
import pytest
import torch
import transformers
from tiny import byte_tokenizer, config_for, own_log_probs, policy_for, random_rollouts, rows_of, same_tensors, text_of

import shunt
from shunt.trainer.adapter.linear import is_quantized
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.policy import quantization
from shunt.trainer.records import ROUTES

pytestmark = pytest.mark.slow


def in_4_bits(kind="nf4"):
    return transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=True)


def saved_in_4_bits(model, folder, kind="nf4"):
    transformers.AutoModelForCausalLM.from_pretrained(model, quantization_config=in_4_bits(kind)).save_pretrained(
        folder
    )
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def gradient_of(policy):
    policy.backward(random_rollouts(3), ROUTES["keep"], 0.7, lambda n, scores: (n - 2.5) * scores["text"].chosen.sum())
    return policy.adapter.blocks["deployed"].gradient


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_the_gradient_is_that_of_the_rounded_weights_also_on_a_cpu_with_avx512(tiny_model, tmp_path, architecture):
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(architecture), quantization_config=in_4_bits())
    rounded = transformers.AutoModelForCausalLM.from_pretrained(tiny_model(architecture))
    for name, layer in model.named_modules():
        if is_quantized(layer):
            matrix = layer.train()(torch.eye(layer.in_features)) - (0 if layer.bias is None else layer.bias)
            rounded.get_submodule(name).weight.data = (matrix if architecture == "gpt2" else matrix.T).contiguous()
    rounded.save_pretrained(tmp_path)
    byte_tokenizer().save_pretrained(tmp_path)

    policy = policy_for(config_for(tiny_model(architecture), quantize="nf4"))
    assert policy.network.shares_prefixes
    for layer in policy.adapter.layers.values():
        assert is_quantized(layer)
        layer.support_avx512bf16_for_cpu = True
    found, expected = gradient_of(policy), gradient_of(policy_for(config_for(str(tmp_path))))
    assert (found - expected).norm() < 1e-4 * expected.norm()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_a_run_trips_no_guard_and_takes_every_fast_path(job, tmp_path, capsys, dtype):
    shunt.train(job, quantize="nf4", dtype=dtype, max_new_tokens=20, activation_checkpointing=dtype == "float32")
    assert [row["refused"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == [None] * 3
    printed = "".join(capsys.readouterr())
    assert not [words for words in ("Sampling goes", "plain rows", "stay frozen") if words in printed]


def test_images_and_visual_steps_trip_no_guard(look_job, tmp_path):
    shunt.train(look_job, quantize="nf4", eval=False)
    assert [row["refused"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == [None] * 3


def test_a_checkpoint_in_4_bits_trains_as_quantising_at_the_start_does(job, llama, tmp_path):
    shunt.train(job, quantize="nf4", eval=False)
    shunt.train(job, model=saved_in_4_bits(llama, tmp_path / "small"), out=tmp_path / "other", eval=False)
    assert same_tensors(*(load_checkpoint(tmp_path / run, None).blocks for run in ("run", "other")))


@pytest.mark.parametrize("stored", [False, True])
def test_exports_are_the_model_that_was_trained(job, llama, tmp_path, stored):
    base = {"model": saved_in_4_bits(llama, tmp_path / "small")} if stored else {"quantize": "nf4"}
    shunt.train(job | base, eval=False, method="none")
    policy, [one, *_] = policy_for(config_for(llama, quantize="nf4")), random_rollouts(0)
    policy.adapter.blocks["deployed"].load(load_checkpoint(tmp_path / "run", None).blocks["deployed"])
    [expected] = text_of(policy.score([one], "deployed", 1.0))

    shunt.export(tmp_path / "run", tmp_path / "adapter")
    shunt.export(tmp_path / "run", tmp_path / "merged", merge=True)
    options = {} if stored else {"quantization_config": in_4_bits()}
    stock = peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "adapter", **options)
    for layer in filter(is_quantized, stock.modules()):
        layer.train()  # Or a CPU with AVX-512 computes in bfloat16.
    for model in (stock, transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged")):
        torch.testing.assert_close(own_log_probs(model, one), expected, atol=1e-4, rtol=0)
    for export in ("adapter", "merged"):
        [found] = text_of(
            shunt.load(tmp_path / export, device="cpu", dtype="float32")._policy.score([one], "deployed", 1.0)
        )
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=0)
    assert "quantization_config" not in json.loads((tmp_path / "merged/config.json").read_text())
    assert ("load_in_4bit" in (tmp_path / "adapter/README.md").read_text()) == (not stored)


@pytest.mark.parametrize(("architecture", "cause"), [("falcon", "quantises none"), ("mamba", "does not run in 4 bits")])
def test_a_model_that_4_bits_do_not_suit_is_refused(job, tiny_model, architecture, cause):
    with pytest.raises(shunt.InputError, match=cause):
        shunt.train(job, model=tiny_model(architecture), quantize="nf4")


def test_what_cannot_work_is_refused_by_name(job, llama, tmp_path, monkeypatch):
    with pytest.raises(shunt.InputError, match="already quantised, with fp4"):
        shunt.train(job, model=saved_in_4_bits(llama, tmp_path / "fp4", "fp4"), quantize="nf4")
    with pytest.raises(shunt.InputError, match="vLLM server would not sample from these 4-bit weights"):
        shunt.train(job, quantize="nf4", sampler="vllm", vllm_url="http://127.0.0.1:1")
    shunt.train(job, eval=False, steps=1)
    with pytest.raises(shunt.InputError, match="quantize"):
        shunt.train(resume=tmp_path / "run", quantize="nf4")
    monkeypatch.setattr(quantization, "find_spec", lambda name: None)
    with pytest.raises(shunt.InputError, match=r"shunt-rl\[quantize\]"):
        shunt.train(job, quantize="nf4", out=tmp_path / "other")
