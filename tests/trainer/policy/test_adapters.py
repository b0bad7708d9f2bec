"""`--adapter`: stock PEFT's model, or a refusal."""

import dataclasses
import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tiny import config_for, policy_for

import shunt
from shunt.trainer.adapter.peft_format import read_peft
from shunt.trainer.adapter.peft_options import ANY_VALUE, SOME_VALUES
from shunt.trainer.jobs.assembly import start_from_export

load = transformers.AutoModelForCausalLM.from_pretrained
IDS = torch.tensor([[1, 40, 41, 42]])


def save_adapter(folder, model, **options):
    torch.manual_seed(0)
    config = peft.LoraConfig(**{"r": 2, "lora_alpha": 6, "target_modules": ["v_proj", "up_proj"]} | options)
    adapted = peft.get_peft_model(load(model), config)
    for name, values in adapted.named_parameters():
        if "lora_" in name:
            values.data += 0.05 * torch.randn_like(values)
    adapted.save_pretrained(folder)
    return folder


def edit_config(folder, **changes):
    path = folder / "adapter_config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


@pytest.mark.parametrize(
    "options",
    [
        *({"init_lora_weights": kind} for kind in (False, *SOME_VALUES["init_lora_weights"])),
        {"use_rslora": True, "lora_dropout": 0.5, "task_type": "CAUSAL_LM"},
        {"target_modules": "all-linear", "exclude_modules": ["k_proj"]},
        {"target_modules": r".*\.0\..*_proj"},
        {"layers_to_transform": 0},
        {"layers_to_transform": [1], "layers_pattern": "layers"},
        {"bias": "lora_only"},  # This model has none.
    ],
    ids=str,
)
@pytest.mark.slow
def test_an_accepted_adapter_gives_stock_pefts_logits(tmp_path, llama, options):
    config = config_for(llama, adapter=str(save_adapter(tmp_path, llama, **options)))
    policy = policy_for(config, trained=False)
    policy.network.share_prefixes(False)
    start_from_export(policy, config)
    with policy.adapter.view("deployed"):
        ours = policy.network.model(IDS).logits
    torch.testing.assert_close(ours, peft.PeftModel.from_pretrained(load(llama), tmp_path)(IDS).logits)
    assert not torch.allclose(ours, load(llama)(IDS).logits, atol=1e-3)


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"init_lora_weights": "pissa"}, "pissa"),
        ({"init_lora_weights": "pissa_niter_2"}, "pissa"),
        ({"init_lora_weights": "olora"}, "olora"),
        ({"alora_invocation_tokens": [41], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"layer_replication": [(1, 2), (0, 1)]}, "layer_replication"),
        ({"use_dora": True}, "use_dora"),
        ({"alpha_pattern": {"v_proj": 1}}, "alpha_pattern"),
        ({"modules_to_save": ["norm"]}, "norm.weight"),
    ],
    ids=str,
)
@pytest.mark.slow
def test_another_kind_of_adapter_is_refused_by_name(job, tmp_path, llama, options, named):
    with pytest.raises(shunt.InputError, match=f"not plain LoRA.*{named}"):
        shunt.train(job, adapter=save_adapter(tmp_path / "theirs", llama, **options))
    assert not (tmp_path / "run").exists()


def test_every_option_that_is_not_known_to_be_harmless_must_be_off(tmp_path, llama):
    fields = {field.name for field in dataclasses.fields(peft.LoraConfig)}
    assert ANY_VALUE | set(SOME_VALUES) <= fields
    save_adapter(tmp_path, llama)
    for option in [*sorted(fields - ANY_VALUE), "from_a_later_peft"]:
        edit_config(tmp_path, **{option: "on"})
        with pytest.raises(shunt.InputError, match=f"{option} = 'on'"):
            read_peft(tmp_path)
        edit_config(tmp_path, **{option: None})
    read_peft(tmp_path)


@pytest.mark.parametrize(
    "change",
    [{"r": 4}, {"r": 0}, {"target_modules": ["v_proj"]}, {"exclude_modules": ".*up_proj"}, {"layers_to_transform": 0}],
    ids=str,
)
def test_a_config_that_does_not_describe_its_tensors_is_refused(tmp_path, llama, change):
    edit_config(save_adapter(tmp_path, llama), **change)
    with pytest.raises(shunt.InputError, match="not a PEFT LoRA folder"):
        read_peft(tmp_path)


@pytest.mark.parametrize("damage", ["missing", "NaN"])
def test_a_damaged_tensor_is_named(tmp_path, llama, damage):
    path = save_adapter(tmp_path, llama) / "adapter_model.safetensors"
    tensors, key = load_file(path), "base_model.model.model.layers.1.mlp.up_proj.lora_B.weight"
    damaged = tensors.pop(key) * torch.nan
    save_file(tensors | ({key: damaged} if damage == "NaN" else {}), path)
    with pytest.raises(shunt.InputError, match=r"layers\.1\.mlp\.up_proj"):
        read_peft(tmp_path)


def test_a_model_folder_that_holds_an_adapter_is_refused(job, tmp_path, llama):
    both = save_adapter(shutil.copytree(llama, tmp_path / "both"), llama)
    with pytest.raises(shunt.InputError, match=r"holds a PEFT adapter.*--adapter"):
        shunt.train(job, model=str(both))
    with pytest.raises(shunt.InputError, match="holds a PEFT adapter"):
        shunt.load(both)


@pytest.mark.slow
def test_a_merged_models_processor_has_the_template_that_the_run_used(job, tmp_path, tiny_vision_model):
    model = shutil.copytree(tiny_vision_model(), tmp_path / "model")
    (model / "chat_template.json").write_text('{"chat_template": "older"}')
    shunt.train(job, model=str(model), steps=1, eval=False)
    shunt.export(job["out"], tmp_path / "adapter")
    own = (model / "chat_template.jinja").read_text() + "!"
    (tmp_path / "adapter/chat_template.jinja").write_text(own)
    shunt.train(job, model=str(model), adapter=tmp_path / "adapter", out=tmp_path / "second", steps=1, eval=False)
    for run, template in [("run", "older"), ("second", own)]:
        shunt.export(tmp_path / run, tmp_path / f"{run}-merged", merge=True)
        assert transformers.AutoProcessor.from_pretrained(tmp_path / f"{run}-merged").chat_template == template
