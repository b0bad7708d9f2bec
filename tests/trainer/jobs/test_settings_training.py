"""The schedule, epochs, the order of tasks, LoRA's alpha and layers, and masking."""

import json
from dataclasses import replace

import peft
import pytest
import torch
import transformers
from runs import assert_same_run
from tiny import config_for, own_log_probs, policy_for, random_rollouts, routed, rows_of, text_of, update_for

import shunt
from shunt.cli.main import main
from shunt.core.errors import InputError
from shunt.core.records import Task
from shunt.trainer.adapter.peft_format import lora_of_view, write_peft
from shunt.trainer.config.reading import resumed_config
from shunt.trainer.config.sections import BatchSettings, OptimizerSettings
from shunt.trainer.jobs.assembly import start_from_export
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.training.curriculum import Curriculum
from shunt.trainer.training.optimizer import Optimizer


@pytest.mark.parametrize("schedule", ["linear", "cosine", "constant", "constant_with_warmup"])
@pytest.mark.parametrize(("given", "warmup"), [({}, 2), ({"warmup_steps": 0}, 0), ({"warmup_steps": 5}, 5)])
def test_a_schedule_is_that_of_transformers(schedule, given, warmup):
    adam = torch.optim.AdamW([torch.zeros(1)], lr=3e-4)
    theirs = transformers.get_scheduler(schedule, adam, warmup, 13)
    ours = Optimizer({}, OptimizerSettings(lr=3e-4, steps=13, schedule=schedule, **given), None)
    for applied in range(13):
        assert ours.learning_rate(applied) == theirs.get_last_lr()[0]
        adam.step()
        theirs.step()


def test_adam_epsilon_damps_the_first_step(llama):
    config = config_for(llama, adam_epsilon=0.5, max_grad_norm=1e9)
    policy = policy_for(config)
    block = policy.adapter.blocks["deployed"]
    before = block.flat.detach().clone()
    update_for(policy, config)(routed(random_rollouts(0), ["keep"] * 6, [1, -1, 2] * 2))
    torch.testing.assert_close(before - block.flat, config.lr * block.gradient / (block.gradient.abs() + 0.5))


@pytest.mark.parametrize(("epochs", "tasks", "steps"), [(1, 8, 4), (1, 9, 5), (1.1, 100, 55), (1e-12, 5, 1)])
def test_epochs_come_to_whole_steps(epochs, tasks, steps):
    assert shunt.Config(epochs=epochs, prompts_per_step=2).for_task_count(tasks).steps == steps


@pytest.mark.slow
def test_a_run_by_epochs_resumes_by_epochs_or_by_steps(job, tmp_path, caplog):
    del job["steps"]
    job |= {"eval": False, "schedule": "constant", "lora_alpha": 5, "target_modules": "v_proj", "shuffle": False}
    run = tmp_path / "run"
    shunt.train(job, epochs=0.5)
    assert len(rows_of(run / "metrics.jsonl")) == 2
    shunt.train(resume=run, epochs=1)
    shunt.train(job, epochs=1, out=tmp_path / "whole")
    assert_same_run(run, tmp_path / "whole")
    assert [row["task_id"] for row in rows_of(run / "rollouts.jsonl")][::4] == [1, 2, 3, 4, 5, 6]
    assert "no effect" not in caplog.text
    longer = resumed_config(run / "config.toml", {"steps": 7})
    assert longer.for_task_count(6).steps == 7
    with pytest.raises(InputError, match="cannot change --lora-alpha"):
        resumed_config(run / "config.toml", {"lora_alpha": 2})


@pytest.mark.slow
def test_a_comparison_by_epochs_goes_on_and_an_arm_may_give_steps(job, tmp_path, capsys):
    settings = {key: value for key, value in job.items() if key not in ("out", "steps")}
    settings |= {"epochs": 1, "eval_samples": 1, "arms": {"whole": {}, "short": {"steps": 1}}}
    (tmp_path / "job.yaml").write_text(json.dumps(settings))
    command = ["compare", str(tmp_path / "job.yaml"), "--seeds", "0", "--out", str(tmp_path / "all")]
    assert (main(command), main(command)) == (0, 0)
    assert "0 of 2 runs to do" in capsys.readouterr().out
    assert [len(rows_of(tmp_path / f"all/{arm}/seed-0/metrics.jsonl")) for arm in ("whole", "short")] == [3, 1]


def test_without_shuffling_every_epoch_has_the_files_order():
    settings = BatchSettings(prompts_per_step=3, shuffle=False)
    curriculum = Curriculum([Task(n, "x") for n in range(5)], lambda task, _: task, [], settings, seed=1)
    assert [draw.task.id for step in (1, 2, 3) for draw in curriculum.draw(step)] == [0, 1, 2, 3, 4, 0, 1, 2, 3]


def stock(llama, folder, **options):
    return peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained(llama), folder, **options)


@pytest.mark.parametrize(
    "targets", [["q_proj", "v_proj"], ["gate_proj"], ["up_proj"], r".*\.1\.mlp\.down_proj", "all-linear"], ids=str
)
@pytest.mark.parametrize("memory", [{}, {"micro_batch_tokens": 8, "activation_checkpointing": True}], ids=len)
@pytest.mark.slow
def test_layers_and_gradients_are_stock_pefts(llama, targets, memory):
    config = config_for(llama, lora_alpha=7, target_modules=targets, max_grad_norm=1e9, temperature=1.0, **memory)
    policy, rollouts, advantages = policy_for(config), random_rollouts(1), [1, -1, 2] * 2
    block = policy.adapter.blocks["deployed"]
    lora = peft.LoraConfig(r=2, lora_alpha=7, target_modules=targets)
    model = peft.get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(llama), lora)
    theirs = {
        name.removeprefix("base_model.model.").removesuffix(".default.weight"): parameter
        for name, parameter in model.named_parameters()
        if parameter.requires_grad
    }
    assert theirs.keys() == block.parameters.keys()
    for name, parameter in theirs.items():
        parameter.data.copy_(block.parameters[name])
    gain = sum(a * own_log_probs(model, one).sum() for one, a in zip(rollouts, advantages, strict=True))
    (-gain / (6 * config.max_new_tokens)).backward()
    update_for(policy, config)(routed(rollouts, ["keep"] * 6, advantages))
    expected = block.flatten({name: parameter.grad for name, parameter in theirs.items()})
    assert (block.gradient - expected).norm() < 1e-5 * expected.norm()


@pytest.mark.parametrize(("dtype", "tolerance"), [("float32", 1e-5), ("float16", 0.02), ("bfloat16", 0.15)])
def test_alpha_holds_in_every_precision_and_in_the_samplers_folded_weights(llama, tmp_path, dtype, tolerance):
    policy, rollouts = policy_for(config_for(llama, lora_alpha=9, dtype=dtype)), random_rollouts(2)
    blocks = {name: block.tensors() for name, block in policy.adapter.blocks.items()}
    write_peft(lora_of_view(blocks, "full"), tmp_path, llama, policy.network.model, policy.adapter.scale)
    model = stock(llama, tmp_path)
    expected = [own_log_probs(model, one) for one in rollouts]
    torch.testing.assert_close(text_of(policy.score(rollouts, "full", 1.0)), expected, atol=tolerance, rtol=0)
    with policy.adapter.view("full"), policy.adapter.folded():
        torch.testing.assert_close(text_of(policy.score(rollouts, "full", 1.0)), expected, atol=tolerance, rtol=0)


@pytest.mark.slow
def test_exports_and_a_start_from_one_keep_alpha_and_the_layers(job, llama, tmp_path):
    lora = {"lora_alpha": 6, "target_modules": ["q_proj", "down_proj"]}
    shunt.train(job | lora, eval=False)
    shunt.export(tmp_path / "run", tmp_path / "adapter")
    shunt.export(tmp_path / "run", tmp_path / "merged", merge=True)
    described = json.loads((tmp_path / "adapter/adapter_config.json").read_text())
    assert (described["r"], described["lora_alpha"], len(described["target_modules"])) == (2, 6, 4)
    trained, rollouts = policy_for(config_for(llama, **lora)), random_rollouts(3)
    trained.adapter.blocks["deployed"].load(load_checkpoint(tmp_path / "run", None).blocks["deployed"])
    expected = text_of(trained.score(rollouts, "deployed", 1.0))
    for model in (
        stock(llama, tmp_path / "adapter"),
        transformers.AutoModelForCausalLM.from_pretrained(tmp_path / "merged"),
    ):
        torch.testing.assert_close([own_log_probs(model, one) for one in rollouts], expected)
    for changes in (lora, {}, {"rank": 4, "lora_alpha": 1}):
        config = config_for(llama, adapter=str(tmp_path / "adapter"), **changes)
        start_from_export(again := policy_for(config, trained=False), config)
        torch.testing.assert_close(text_of(again.score(rollouts, "deployed", 1.0)), expected)


@pytest.mark.parametrize("target", ["qproj", "lm_head", "q_proj,v_proj", "layers.*q_proj"])
def test_a_target_that_matches_nothing_is_refused(llama, target):
    with pytest.raises(InputError, match=r"matches no layer.*self_attn\.q_proj"):
        policy_for(config_for(llama, target_modules=["v_proj", target]))


def test_a_target_that_also_matches_frozen_layers_gets_a_notice(llama, caplog):
    policy_for(config_for(llama, target_modules=".*(q_proj|head)"))
    assert "also matches 1 layer(s) that stay frozen, such as lm_head" in caplog.text


@pytest.mark.parametrize("loss", ["dr_grpo", "grpo", "token"])
@pytest.mark.slow
def test_masked_answers_have_no_loss_and_no_tokens(llama, loss):
    def gradient(rollouts, **changes):
        config = config_for(llama, loss=loss, max_grad_norm=1e9, **changes)
        update_for(policy := policy_for(config), config)(
            routed(rollouts, ["keep"] * len(rollouts), [1] * len(rollouts))
        )
        return policy.adapter.blocks["deployed"].gradient

    whole, cut = random_rollouts(4)[:4], [replace(one, finished=False) for one in random_rollouts(5)[:2]]
    share = 1 if loss == "token" else 4 / 6  # The other two divide by rollouts, and TRL counts the masked ones there.
    torch.testing.assert_close(gradient(whole + cut, mask_cut_off=True), share * gradient(whole))
    assert not gradient(cut, mask_cut_off=True).any()
    assert gradient(cut).any()


def test_a_run_whose_answers_are_all_masked_says_so(job, caplog):
    shunt.train(job, mask_cut_off=True, min_new_tokens=6, steps=1, eval=False, method="none")
    assert "Nothing was learned" in caplog.text
    assert "--mask-cut-off left out" in caplog.text
