"""Models and layers: trained, or named before step 1."""

import json
import logging
import shutil
from pathlib import Path

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import config_for, groups_from, own_log_probs, policy_for, rollout, rows_of, sampled_of, save_model, text_of
from tiny_vision import image_task, noise, save_qwen_model

import shunt
from shunt.core.records import Task
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.records import ROUTES
from shunt.trainer.sampling.decoders import LibraryDecoder, SharedDecoder
from shunt.trainer.sampling.local import LocalSampler
from shunt.trainer.sampling.vllm import VllmSampler
from shunt.trainer.sampling.vllm_check import check_server

load = transformers.AutoModelForCausalLM.from_pretrained
SWITCH = 16


def changed_copy(model, folder, weights=dict, **config):
    shutil.copytree(model, folder)
    save_file(weights(load_file(Path(model) / "model.safetensors")), folder / "model.safetensors", {"format": "pt"})
    (folder / "config.json").write_text(json.dumps(json.loads((folder / "config.json").read_text()) | config))
    return str(folder)


def without(part):
    return lambda weights: {name: values for name, values in weights.items() if part not in name}


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"weights": without("1.mlp.up_proj")}, "1 weight.*random: model.layers.1.mlp.up_proj.weight"),
        ({"tie_word_embeddings": False}, "random: lm_head.weight"),
        ({"num_hidden_layers": 3}, "random: model.layers.2"),
        ({"intermediate_size": 64}, "random: model.layers.0.mlp.gate_proj"),
    ],
)
def test_weights_that_would_be_random_are_refused(job, tmp_path, llama, changes, named):
    with pytest.raises(shunt.InputError, match=named):
        shunt.train(job, model=changed_copy(llama, tmp_path / "model", **changes))


def test_a_checkpoint_without_its_vision_encoder_serves_text_alone(job, tmp_path, tiny_vision_model):
    config = config_for(changed_copy(tiny_vision_model(), tmp_path / "model", without("vision_model")))
    assert policy_for(config).adapter.layers
    with pytest.raises(shunt.InputError, match=r"random: model\.vision_model"):
        policy_for(config, images=True)


@pytest.mark.parametrize("method", ["bitsandbytes", "gptq", "awq", "compressed-tensors", "unheard-of"])
def test_quantised_layers_are_refused_by_name(job, tmp_path, llama, method):
    model = changed_copy(llama, tmp_path / "model", quantization_config={"quant_method": method})
    with pytest.raises(shunt.InputError, match=f"quantised with {method}"):
        shunt.train(job, model=model)


def test_fp8_weights_are_unpacked_trained_and_merged(job, tmp_path, llama, monkeypatch):
    def packed(weights):
        for name in [name for name in weights if "_proj" in name]:
            weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.01)
            weights[name] = (weights[name] / 0.01).to(torch.float8_e4m3fn)
        return weights

    # As on a GPU that computes in FP8, where transformers would otherwise keep the layers packed.
    quantizer = transformers.quantizers.quantizer_finegrained_fp8.FineGrainedFP8HfQuantizer
    monkeypatch.setattr(quantizer, "validate_environment", lambda *_, **__: None)
    fp8 = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    shunt.train(job, model=changed_copy(llama, tmp_path / "fp8", packed, quantization_config=fp8), steps=1, eval=False)
    trained = load_checkpoint(tmp_path / "run", None).blocks["deployed"]
    assert sum(bool(values.any()) for name, values in trained.items() if name.endswith("lora_B")) == 14
    shunt.export(tmp_path / "run", tmp_path / "adapter")
    shunt.export(tmp_path / "run", tmp_path / "merged", merge=True, step=0)
    torch.testing.assert_close(load(tmp_path / "merged").state_dict(), load(llama).state_dict(), atol=1e-4, rtol=0.07)


@pytest.mark.parametrize(
    ("architecture", "frozen"),
    [("mixtral", "mlp.experts.gate_up_proj"), ("mamba", "mixer.dt_proj"), ("qwen3_5_text", None), ("falcon", None)],
)
def test_what_stays_frozen_is_named(tiny_model, caplog, architecture, frozen):
    with caplog.at_level(logging.WARNING, "shunt"):
        policy_for(config_for(tiny_model(architecture)))
    notices = [message for message in caplog.messages if "stay frozen" in message]
    assert [frozen in notice for notice in notices] == ([True] if frozen else [])


def test_a_model_whose_tokens_see_later_ones_is_refused(job, tmp_path):
    with pytest.raises(shunt.InputError, match="sees later ones"):
        shunt.train(job, model=save_model(tmp_path / "bert", "bert"))


@pytest.fixture(scope="module")
def longrope(tmp_path_factory):
    rope = {"rope_type": "longrope", "rope_theta": 100.0, "short_factor": [1.0] * 4, "long_factor": [8.0] * 4}
    folder = tmp_path_factory.mktemp("phi3")
    return save_model(folder, "phi3", rope_parameters=rope, original_max_position_embeddings=SWITCH)


def token_by_token(model, one):
    """What a model gives each token when it has seen only those before it."""
    row, start = one.prompt_ids + one.completion_ids, len(one.prompt_ids)
    logits = torch.stack([model(torch.tensor([row[:end]])).logits[0, -1] for end in range(start, len(row))])
    return logits.log_softmax(-1).gather(1, torch.tensor(one.completion_ids)[:, None])


@pytest.mark.parametrize("decoder", [SharedDecoder, LibraryDecoder])
@pytest.mark.parametrize("lengths", [(3, 12), (15, 16, 17), (2, 30), (18, 30)], ids=str)
@pytest.mark.slow
def test_sampling_and_replay_agree_across_longropes_switch(longrope, decoder, lengths):
    config = config_for(longrope, temperature=1.0, max_new_tokens=8, micro_batch_tokens=24)
    policy = policy_for(config, trained=False)
    policy.network.share_prefixes(decoder is SharedDecoder)
    sampler = LocalSampler(policy, config)
    assert sampler.decoder_kind is decoder
    tasks = [Task(length, "x" * (length - 1)) for length in lengths]
    rollouts = [one for group in groups_from(sampler, tasks, [[1, 2, 3]] * len(tasks), "full") for one in group]
    model = load(longrope)
    for one, replayed in zip(rollouts, text_of(policy.score(rollouts, "full", 1.0)), strict=True):
        torch.testing.assert_close(replayed[:, 0], torch.tensor(sampled_of(one)), atol=2e-5, rtol=0)
        torch.testing.assert_close(replayed, token_by_token(model, one), atol=2e-5, rtol=0)


def test_the_gradient_is_right_across_longropes_switch(longrope):
    policy = policy_for(config_for(longrope))
    rollouts = [rollout(range(3, 15), range(n, n + 8)) for n in (5, 6)]
    block = policy.adapter.blocks["deployed"]
    with policy.adapter.view("deployed"):
        policy.backward(rollouts, ROUTES["keep"], 1.0, lambda _, scores: scores["text"].chosen.sum())
        found = block.gradient.clone()
        block.gradient.zero_()
        policy.network.share_prefixes(False)
        sum(token_by_token(policy.network.model, one).sum() for one in rollouts).backward()
    assert (found - block.gradient).norm() < 1e-5 * found.norm()


def test_vllm_is_refused_past_longropes_switch(longrope, monkeypatch):
    policy = policy_for(config := config_for(longrope, sampler="vllm", vllm_url="http://127.0.0.1:8000"))
    monkeypatch.setattr(VllmSampler, "call", lambda *_: pytest.fail("no request may be made"))
    with pytest.raises(shunt.InputError, match=r"LongRoPE.*16 tokens"):
        check_server(policy, config, 40, 1, {})


def test_dynamic_rope_is_used_only_as_far_as_it_is_constant(job, tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 100.0, "factor": 8.0}
    model = save_model(tmp_path / "model", rope_parameters=rope, max_position_embeddings=SWITCH)
    config = config_for(model, temperature=1.0, max_new_tokens=8, min_new_tokens=8)
    [[one]] = groups_from(LocalSampler(policy_for(config), config), [Task(0, "x" * 7)], [[1]], "base")
    torch.testing.assert_close(torch.tensor(sampled_of(one)), own_log_probs(load(model), one)[:, 0], atol=2e-5, rtol=0)
    with pytest.raises(shunt.InputError, match="context of 16"):
        shunt.train(job, model=model, max_new_tokens=10)


@pytest.fixture
def no_videos(monkeypatch):
    """Qwen's processors have a part for videos, which alone needs torchvision."""
    for kind in (transformers.Qwen2_5_VLProcessor, transformers.Qwen3VLProcessor):
        monkeypatch.setattr(kind, "get_attributes", classmethod(lambda _: ["image_processor", "tokenizer"]))
    start = transformers.ProcessorMixin.__init__

    def without_video(self, images, tokenizer, video, **options):
        start(self, images, tokenizer, **options)

    monkeypatch.setattr(transformers.ProcessorMixin, "__init__", without_video)


@pytest.mark.parametrize("architecture", ["qwen2_5_vl", "qwen3_5"])
@pytest.mark.slow
def test_qwen_rows_with_and_without_images_each_score_as_alone(tmp_path, no_videos, architecture):
    config = config_for(save_qwen_model(tmp_path, architecture), temperature=1.0)
    policy = policy_for(config, images=True)
    sampler = LocalSampler(policy, config)
    assert sampler.decoder_kind is LibraryDecoder
    tasks = [Task("first", "No image"), image_task(0), Task("after", "No image"), image_task(1, 2)]
    rollouts = [one for group in groups_from(sampler, tasks, [[1, 2]] * 4, "base") for one in group]
    for one, together in zip(rollouts, text_of(policy.score(rollouts, "base", 1.0)), strict=True):
        ids = torch.tensor([one.prompt_ids + one.completion_ids])
        pixels = policy.tokens.processed(one.task) if one.task.images else {}
        inputs = {key: pixels.get(key) for key in ("pixel_values", "image_grid_thw")}
        fresh = transformers.AutoModelForImageTextToText.from_pretrained(config.model)
        logits = fresh(input_ids=ids, mm_token_type_ids=(ids == 3).int(), **inputs).logits[0]
        start = len(one.prompt_ids)
        alone = logits[start - 1 : -1].log_softmax(-1).gather(1, ids[0, start:, None])
        torch.testing.assert_close(together, alone, atol=2e-5, rtol=0)
        torch.testing.assert_close(torch.tensor(sampled_of(one)), alone[:, 0], atol=2e-5, rtol=0)


def test_qwen3_5_trains_on_text_merges_and_answers_without_torchvision(job, tmp_path):
    model = Path(save_qwen_model(tmp_path / "model", "qwen3_5"))
    shunt.train(job, model=str(model), steps=1, eval=False)
    assert rows_of(tmp_path / "run/metrics.jsonl")[0]["refused"] is None
    shunt.export(tmp_path / "run", tmp_path / "merged", merge=True)
    for name in ("preprocessor_config.json", "chat_template.jinja"):
        assert (tmp_path / "merged" / name).read_text() == (model / name).read_text()
    merged = shunt.load(tmp_path / "merged", dtype="float32")
    assert merged.ask("Hi").text
    if not transformers.utils.is_torchvision_available():
        with pytest.raises(shunt.InputError, match=r"(?i)torchvision"):
            merged.ask("What?", [noise(0)])
