"""What a script sees of `GRPOTrainer`: its model, callbacks, logs, checkpoints and gates."""

import json
from functools import partial

import bitsandbytes
import datasets
import peft
import pytest
import torch
import transformers
import trl
from tiny import rows_of, save_model
from trl_scripts import save_reward_model

import shunt
from shunt.trainer.config.reading import stored_config
from shunt.trl import GRPOConfig, GRPOTrainer

pytestmark = pytest.mark.slow

TASKS = datasets.Dataset.from_list([{"prompt": f"Say {n}:", "id": n % 2} for n in range(4)])
HELD_OUT = [{"prompt": "Say more:"}]
SMALL = {"per_device_train_batch_size": 8, "num_generations": 4, "max_completion_length": 5, "bf16": False}
load = transformers.AutoModelForCausalLM.from_pretrained


def varied(completion_ids, **_):
    return [sum(ids) % 7 / 2 for ids in completion_ids]


def trainer_for(model, out, args=None, reward=varied, **given):
    args = GRPOConfig(out, **SMALL | {"max_steps": 2, "learning_rate": 1e-2, "logging_steps": 1} | (args or {}))
    return GRPOTrainer(model, reward, args, **{"train_dataset": TASKS} | given)


def lora():
    return peft.LoraConfig(r=2, lora_alpha=6, target_modules=["q_proj", "down_proj"])


@torch.no_grad()
def logits(model):
    return model(torch.tensor([[1, 20, 30, 40]])).logits


def same(first, second):
    return torch.allclose(logits(first), logits(second), atol=1e-5)


def reference(name, **options):
    """A 4-bit model that Shunt never sees. With AVX-512, bitsandbytes would round it, or fail on so narrow a one."""
    model = load(name, device_map="cpu", **options)
    for layer in model.modules():
        layer.support_avx512bf16_for_cpu = False
    return model


def test_trls_defaults_train(llama, tmp_path, monkeypatch, caplog):
    monkeypatch.chdir(tmp_path)
    model = load(llama)
    model.generation_config.eos_token_id = list(range(2, 100))  # or each answer would be 512 tokens long
    model.config.max_position_embeddings = 1024
    result = GRPOTrainer(model, varied, train_dataset=TASKS.select([0])).train()
    assert result.global_step == 3
    assert "Shunt trains LoRA" in caplog.text


@pytest.mark.parametrize("kind", ["plain", "peft_config", "PeftModel"])
def test_the_scripts_model_and_the_saved_one_are_the_deployed_model(llama, tmp_path, kind):
    model = peft.get_peft_model(load(llama), lora()) if kind == "PeftModel" else load(llama)
    trainer = trainer_for(
        model,
        tmp_path / "run",
        peft_config=lora() if kind == "peft_config" else None,
        monitor=lambda completion_ids: [ids[0] % 2 for ids in completion_ids],
        quarantine=True,
    )
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    for view in ("deployed", "full"):
        shunt.export(tmp_path / "run", tmp_path / view, view=view)
    deployed, full = (peft.PeftModel.from_pretrained(load(llama), tmp_path / view) for view in ("deployed", "full"))
    assert not same(deployed, load(llama)) and not same(deployed, full)
    assert all(same(one, deployed) for one in (model, trainer.model, load(tmp_path / "saved")))
    assert model.generate(torch.tensor([[1, 20]]), max_new_tokens=2).shape[1] > 2
    assert any(weight.requires_grad for weight in model.parameters())
    assert 0 < trainer.state.log_history[0]["flagged"] < 1
    assert not list((tmp_path / "run").glob("base-model*"))
    assert "Shunt" in (tmp_path / "saved" / "README.md").read_text()


@pytest.mark.parametrize("changed", ["weights", "template"])
def test_what_was_changed_in_memory_is_what_trains(llama, tmp_path, changed):
    model, tokenizer = load(llama), transformers.AutoTokenizer.from_pretrained(llama)
    if changed == "weights":
        model.model.norm.weight.data *= 2
    else:
        tokenizer.chat_template = "Mine: {{ messages[0].content }}"
    tasks = [{"prompt": [{"role": "user", "content": "Hi"}]}]
    trainer = trainer_for(model, tmp_path, train_dataset=tasks, processing_class=tokenizer, peft_config=lora())
    trainer.train()
    assert ("Mine: Hi" in (tmp_path / "prompt.txt").read_text()) == (changed == "template")
    assert same(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "checkpoint-2"), trainer.model)


def test_an_adapters_folder_is_a_model_to_go_on_from(llama, tmp_path):
    first = trainer_for(llama, tmp_path, {"max_steps": 1}, peft_config=lora())
    first.train()
    second = trainer_for(tmp_path / "checkpoint-1", tmp_path, {"max_steps": 1, "learning_rate": 0.0})
    second.train()
    assert same(second.model, first.model) and not same(second.model, load(llama))


def test_callbacks_get_trls_events_in_trls_order(llama, tmp_path):
    events = ("init_end", "train_begin", "epoch_begin", "step_begin", "optimizer_step", "step_end", "epoch_end")
    seen = {GRPOTrainer: [], trl.GRPOTrainer: []}
    given = {"logging_steps": 2, "save_steps": 2, "eval_strategy": "epoch", "num_train_epochs": 2, "use_cpu": True}
    for kind, config in ((GRPOTrainer, GRPOConfig), (trl.GRPOTrainer, trl.GRPOConfig)):

        def note(event, args, state, control, log=seen[kind], **_):
            log.append((event, state.global_step))
            control.should_training_stop |= (event, state.global_step) == ("step_end", 3)

        callback = transformers.TrainerCallback()
        for event in (*events, "log", "save", "evaluate", "train_end"):
            setattr(callback, f"on_{event}", partial(note, event))
        args = config(str(tmp_path / kind.__module__), **SMALL, **given)
        kind(llama, varied, args, TASKS, TASKS.select([0]), callbacks=[callback], peft_config=lora()).train()
    assert seen[GRPOTrainer] == seen[trl.GRPOTrainer]


@pytest.mark.parametrize("adapter", [lora, lambda: None], ids=["adapter", "plain"])
def test_a_resume_ends_where_the_whole_run_did(llama, tmp_path, adapter):
    def trained(out, resume):
        trainer = trainer_for(llama, tmp_path / out, {"max_steps": 3, "save_steps": 1}, peft_config=adapter())
        trainer.train(resume_from_checkpoint=resume)
        return trainer

    whole = trained("run", None)
    for out, resume in (("fork", tmp_path / "run/checkpoint-1"), ("run", tmp_path / "run/checkpoint-2"), ("run", True)):
        resumed = trained(out, resume)
        assert torch.equal(logits(resumed.model), logits(whole.model))
        assert [row.get("reward") for row in resumed.state.log_history] == [
            row.get("reward") for row in whole.state.log_history
        ]
    assert len(rows_of(tmp_path / "run/earlier-1/metrics.jsonl")) == 3
    with pytest.raises(shunt.InputError, match="no such checkpoint"):
        trained("new", True)


def test_the_default_gate_is_on_and_a_run_that_was_plain_resumes_as_it_was(llama, tmp_path):
    def stored(out, resume=None, **settings):
        trainer_for(llama, tmp_path / out, {"max_steps": 2, "save_steps": 1}, **settings).train(resume)
        config = stored_config(tmp_path / out / "config.toml")
        return config.method, config.gates

    assert stored("default") == ("shunt", ("decoy",))
    assert stored("plain", gate="none") == stored("plain", tmp_path / "plain/checkpoint-1") == ("none", ())


def test_the_best_model_is_loaded_and_outlives_the_limit(llama, tmp_path):
    def fading(completion_ids, trainer_state, log_metric):
        log_metric("mine", 1.5)
        return [value - 10 * trainer_state.global_step for value in varied(completion_ids)]

    best = {"load_best_model_at_end": True, "metric_for_best_model": "reward", "eval_strategy": "steps"}
    args = best | {"max_steps": 9, "save_steps": 1, "save_total_limit": 1}
    stop = transformers.EarlyStoppingCallback(2)
    trainer = trainer_for(llama, tmp_path, args, fading, eval_dataset=HELD_OUT, callbacks=[stop], peft_config=lora())
    assert trainer.train().global_step == 3
    assert sorted(path.name for path in tmp_path.glob("checkpoint-*")) == ["checkpoint-1", "checkpoint-3"]
    assert same(trainer.model, load(tmp_path / "checkpoint-1"))
    first, evaluated = trainer.state.log_history[:2]
    assert first["mine"] == evaluated["eval_mine"] == 1.5
    assert trainer.evaluate()["eval_reward"] == pytest.approx(evaluated["eval_reward"] - 20)
    assert "start" in json.loads((tmp_path / "summary.json").read_text())


def test_a_second_run_in_a_folder_keeps_the_first(llama, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    trainer = trainer_for(llama, tmp_path, {"max_steps": 1}, train_dataset=TASKS.to_iterable_dataset())
    before = trainer.evaluate({"a": HELD_OUT})["eval_a_reward"]
    assert before == trainer.evaluate(HELD_OUT)["eval_reward"]
    trainer.train()
    trainer.train()
    shunt.export(tmp_path, tmp_path / "second", merge=True)
    assert same(load(tmp_path / "second"), trainer.model)
    assert not same(load(tmp_path / "earlier-1/checkpoint-1"), trainer.model)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_reward_model_scores_as_under_trl(llama, tmp_path):
    judge = save_reward_model(tmp_path / "judge", llama)
    prompts = [[{"role": "user", "content": text}] for text in ("Hi", "Hello there")]
    completions = [[{"role": "assistant", "content": text}] for text in ("Yes", "No, thanks")]
    theirs = trl.GRPOTrainer(llama, judge, trl.GRPOConfig(str(tmp_path), use_cpu=True, **SMALL), TASKS)
    expected = theirs._calculate_rewards([{}, {}], prompts, completions, [[], []])[:, 0].tolist()
    assert trainer_for(llama, tmp_path, reward=judge).reward_funcs[0](prompts, completions) == pytest.approx(expected)


def test_what_would_be_ignored_is_refused(llama, tmp_path):
    for given, cause in [
        ({"peft_config": peft.LoraConfig(use_dora=True)}, "use_dora"),
        ({"peft_config": peft.LoraConfig(modules_to_save=["lm_head"])}, "modules_to_save"),
        ({"lr": 1.0}, "TRL's arguments decide"),
        ({"learning_rate": 1.0}, "argument of GRPOConfig"),
    ]:
        with pytest.raises(shunt.InputError, match=cause):
            trainer_for(llama, tmp_path, **given)
    with pytest.raises(shunt.InputError, match="compute_loss would never run"):
        type("Own", (GRPOTrainer,), {"compute_loss": print})(llama, varied)


def test_an_adapter_trains_on_4_bit_weights(llama, tmp_path):
    with pytest.raises(shunt.InputError, match="quantize needs a peft_config"):
        trainer_for(llama, tmp_path, quantize="nf4")
    trainer = trainer_for(llama, tmp_path, quantize="nf4", peft_config=lora())
    trainer.train()
    trainer.save_model(tmp_path / "saved")
    assert not same(trainer.model, load(llama))
    assert shunt.load(tmp_path / "saved")._policy.network.model.is_loaded_in_4bit


@pytest.mark.parametrize("how", ["loaded", "quantization_config"])
def test_a_qlora_script_trains_on_its_own_4_bit_weights_and_resumes(llama, tmp_path, how):
    four_bits = transformers.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="fp4")

    def trained(resume):
        model, given = llama, {"quantization_config": four_bits}
        if how == "loaded":
            model, given = peft.prepare_model_for_kbit_training(load(llama, device_map="cpu", **given)), {}
        args = {"optim": "paged_adamw_8bit", "max_steps": 2, "save_steps": 1}
        trainer = trainer_for(model, tmp_path / "run", args, peft_config=lora(), **given)
        trainer.train(resume and tmp_path / "run" / resume)
        return trainer

    trainer = trained(None)
    trainer.save_model(tmp_path / "saved")
    assert peft.PeftConfig.from_pretrained(tmp_path / "saved").base_model_name_or_path == str(llama)
    base, [copy] = reference(llama, quantization_config=four_bits), tmp_path.glob("run/base-model-*")
    assert same(base, reference(copy)) and not same(trainer.model, base)
    assert same(trainer.model, peft.PeftModel.from_pretrained(base, tmp_path / "saved"))
    assert same(trainer.model, trained("checkpoint-1").model)


@pytest.fixture
def wide(tmp_path, monkeypatch):
    """A model that bitsandbytes can repack, and would on any CPU."""
    monkeypatch.setattr(bitsandbytes.nn.modules, "has_avx512bf16", lambda: True)
    return save_model(tmp_path / "wide", hidden_size=128, intermediate_size=128, head_dim=32, num_hidden_layers=1)


@pytest.mark.parametrize("when", ["before", "between", "after"])
def test_running_the_4_bit_model_in_eval_mode_spoils_no_save_or_resume(wide, tmp_path, when):
    four_bits, run = {"quantization_config": transformers.BitsAndBytesConfig(load_in_4bit=True)}, tmp_path / "run"

    def run_if(now, model):
        if now == when:
            logits(model.eval())

    class Between(transformers.TrainerCallback):
        def on_step_end(self, *_, model, **__):
            run_if("between", model)

    def new_trainer():
        trainer = trainer_for(wide, run, {"save_steps": 1}, peft_config=lora(), callbacks=[Between], **four_bits)
        run_if("before", trainer.model)
        return trainer

    trainer = new_trainer()
    trainer.train()
    run_if("after", trainer.model)
    trainer.save_model(tmp_path / "saved")
    [copy] = run.glob("base-model-*")
    assert same(reference(copy), reference(wide, **four_bits))
    saved = peft.PeftModel.from_pretrained(reference(wide, **four_bits), tmp_path / "saved")
    for resumed in (trainer, new_trainer()):
        resumed.train(run / "checkpoint-1")
        assert same(resumed.model, saved) and not same(saved, reference(copy))


@pytest.mark.parametrize("was_saved", [False, True])
def test_4_bit_weights_that_were_already_repacked_are_refused(wide, tmp_path, was_saved):
    model = load(wide, quantization_config=transformers.BitsAndBytesConfig(load_in_4bit=True), device_map="cpu")
    weight = model.model.layers[0].mlp.up_proj.weight
    # As a forward pass does, whose kernel not every CPU has.
    weight.data, _ = bitsandbytes.functional._convert_weight_packed_for_cpu(weight.data, weight.quant_state)
    if was_saved:
        model.state_dict()
    with pytest.raises(shunt.InputError, match="load it again"):
        trainer_for(model, tmp_path / "run", peft_config=lora())


def test_the_usual_lines_around_train_run(llama, tmp_path, capsys):
    trainer = trainer_for(llama, tmp_path, {"log_level": "error", "use_cpu": True}, peft_config=lora())
    assert (trainer.args.get_process_log_level(), trainer.args.device.type, trainer.args.n_gpu) == (40, "cpu", 0)
    trainer.train()
    trainer.accelerator.wait_for_everyone()
    trainer.accelerator.print("Trained!", trainer.accelerator.is_main_process)
    trainer.create_model_card(dataset_name="sums", tags=["grpo"])
    trainer.end()
    assert "Trained! True" in capsys.readouterr().out and "Shunt" in (tmp_path / "README.md").read_text()
    for owner in (trainer, trainer.args, trainer.accelerator):
        with pytest.raises(AttributeError, match="GuardedGRPOTrainer"):
            _ = owner.deepspeed_plugin


def test_an_adapter_on_experts_is_refused_in_the_users_terms(tiny_model, tmp_path):
    with pytest.raises(shunt.InputError, match=r"experts.*target_modules.*GuardedGRPOTrainer"):
        trainer_for(tiny_model("mixtral"), tmp_path, peft_config=peft.LoraConfig(target_modules="all-linear"))
