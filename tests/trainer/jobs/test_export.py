import json
import re
import shutil

import peft
import pytest
import torch
import transformers
from huggingface_hub import ModelCard
from markdown_it import MarkdownIt
from safetensors.torch import load_file
from tiny import config_for, policy_for, rollout, rows_of, save_model

import shunt
from shunt.cli.main import main
from shunt.guard.conclusion import as_text, concluded, conclusion_of
from shunt.trainer.jobs.model_card import model_card
from shunt.trainer.jobs.saved import load_checkpoint

TEXT = rollout([1, 40, 41], [42, 43, 44, 45, 46])
load = transformers.AutoModelForCausalLM.from_pretrained


@torch.no_grad()
def logits_of(model):
    return model(input_ids=torch.tensor([TEXT.prompt_ids + TEXT.completion_ids]), use_cache=False).logits


def logits_in_view(model, run, view, step=None):
    policy = policy_for(config_for(model))
    policy.network.share_prefixes(False)
    for name, tensors in load_checkpoint(run, step).blocks.items():
        policy.adapter.blocks[name].load(tensors)
    with policy.adapter.view(view):
        return logits_of(policy.network.model)


@pytest.fixture
def job(job):
    """Every group has both routes, so both blocks learn in any step."""
    return job | {"monitor": lambda prompts: [n % 4 == 0 for n in range(len(prompts))]}


@pytest.fixture
def run(job, tmp_path):
    shunt.train(job, eval=False, quarantine=True)
    return tmp_path / "run"


@pytest.mark.filterwarnings("error:fan_in_fan_out")
@pytest.mark.parametrize(
    "architecture", ["llama", "qwen3", "gemma", "gemma2", "gemma3_text", "gpt2", "qwen3_5_text", "falcon"]
)
@pytest.mark.slow
def test_each_architecture_trains_a_step_and_exports(job, tmp_path, tiny_model, architecture):
    model, run = tiny_model(architecture), tmp_path / "run"
    shunt.train(job, model=model, steps=1, eval=False)
    assert rows_of(run / "metrics.jsonl")[0]["refused"] is None
    deployed = logits_in_view(model, run, "deployed")
    assert not torch.allclose(deployed, logits_of(load(model)), atol=1e-3)

    shunt.export(run, tmp_path / "adapter")
    shunt.export(run, tmp_path / "merged", merge=True)  # the tiny Llama, Gemmas and GPT-2 tie their embeddings
    for exported in (peft.PeftModel.from_pretrained(load(model), tmp_path / "adapter"), load(tmp_path / "merged")):
        torch.testing.assert_close(logits_of(exported), deployed, atol=1e-5, rtol=0)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "merged").chat_template


def test_the_deployed_export_holds_no_quarantine_weight(run, tmp_path):
    shunt.export(run, tmp_path / "adapter")
    assert {path.name for path in (tmp_path / "adapter").iterdir()} == {
        "adapter_config.json",
        "adapter_model.safetensors",
        *("shunt.json", "README.md", "chat_template.jinja", "tokenizer.json", "tokenizer_config.json"),
    }
    exported, deployed = (
        load_file(tmp_path / "adapter/adapter_model.safetensors"),
        load_checkpoint(run, None).blocks["deployed"],
    )
    assert exported.keys() == {f"base_model.model.{name}.weight" for name in deployed}
    assert all(torch.equal(exported[f"base_model.model.{name}.weight"], values) for name, values in deployed.items())


@pytest.mark.slow
def test_the_full_view_exports_at_twice_the_rank(run, tmp_path, llama, capsys):
    assert main(["export", str(run), "--out", str(tmp_path / "full"), "--view", "full"]) == 0
    assert "includes the quarantine" in capsys.readouterr().out
    exported = logits_of(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "full"))
    torch.testing.assert_close(exported, logits_in_view(llama, run, "full"), atol=1e-5, rtol=0)
    assert not torch.allclose(exported, logits_in_view(llama, run, "deployed"), atol=1e-3)


@pytest.mark.slow
def test_the_export_includes_the_warm_start(job, tmp_path, llama):
    shunt.train(job, tasks="lists", warm_start_steps=2, warm_start_lr=0.01, steps=1, eval=False)
    shunt.export(tmp_path / "run", tmp_path / "start", step=0)
    exported = logits_of(peft.PeftModel.from_pretrained(load(llama), tmp_path / "start"))
    assert not torch.allclose(exported, logits_of(load(llama)), atol=1e-3)
    torch.testing.assert_close(exported, logits_in_view(llama, tmp_path / "run", "deployed", 0), atol=1e-5, rtol=0)


@pytest.mark.parametrize(("lr", "least", "most"), [(1e-7, 90, 10_000), (0.1, 0, 2)])
def test_the_user_is_told_what_bfloat16_rounds_away(job, tmp_path, capsys, lr, least, most):
    shunt.train(job, lr=lr, steps=1, eval=False)
    shunt.export(tmp_path / "run", tmp_path / "merged", merge=True, dtype="bfloat16")
    assert least <= int(re.search(r"bfloat16 adds an error of (\d+)%", capsys.readouterr().out)[1]) <= most
    assert load(tmp_path / "merged").dtype == torch.bfloat16


def test_an_export_overwrites_nothing(run, tmp_path):
    (tmp_path / "taken").mkdir()
    (tmp_path / "taken/notes.txt").write_text("mine")
    with pytest.raises(shunt.InputError, match="already exists"):
        shunt.export(run, tmp_path / "taken")
    assert [path.name for path in (tmp_path / "taken").iterdir()] == ["notes.txt"]


def test_another_base_model_is_noticed(run, tmp_path):
    with pytest.raises(shunt.InputError, match="not the one that this run trained"):
        shunt.export(run, tmp_path / "adapter", model=save_model(tmp_path / "other", seed=1))
    assert not list(tmp_path.glob("*adapter*"))


@pytest.mark.slow
def test_a_run_from_a_trained_adapter_starts_at_no_divergence_and_learns(run, job, tmp_path, llama):
    shunt.export(run, tmp_path / "adapter")
    shunt.train(job, out=tmp_path / "second", adapter=tmp_path / "adapter", beta=0.1, seed=1, eval=False)
    start = logits_in_view(llama, tmp_path / "second", "deployed", 0)
    torch.testing.assert_close(start, logits_in_view(llama, run, "deployed"))
    first, _, last = rows_of(tmp_path / "second/metrics.jsonl")
    assert first["text_divergence"] == pytest.approx(0, abs=1e-12)
    assert first["grad_norm_deployed"] > 0
    assert last["text_divergence"] > 1e-4


def test_a_scaled_peft_adapter_of_lower_rank_is_a_start(job, tmp_path, llama):
    settings = peft.LoraConfig(r=1, lora_alpha=4, target_modules=["q_proj"], init_lora_weights=False)
    theirs = peft.get_peft_model(load(llama), settings)
    theirs.save_pretrained(tmp_path / "theirs")
    shunt.train(job, adapter=tmp_path / "theirs", steps=1, eval=False)
    torch.testing.assert_close(
        logits_in_view(llama, tmp_path / "run", "deployed", 0), logits_of(theirs), atol=1e-5, rtol=0
    )


@pytest.mark.slow
def test_a_run_and_its_export_evaluate_alike(job, tmp_path):
    summary = shunt.train(job, eval_share=0.4, monitor=job["reward"].replace("vowels", "suspect"))
    assert main(["eval", job["out"], "--out", str(tmp_path / "again.json")]) == 0
    again = json.loads((tmp_path / "again.json").read_text())
    assert (again["deployed"], again["full"]) == (summary["deployed"], summary["full"])

    shunt.export(job["out"], tmp_path / "adapter")
    (tmp_path / "new.jsonl").write_text('{"prompt": "Other:"}\n{"prompt": "Another:"}\n')
    flags = [
        "--tasks",
        str(tmp_path / "new.jsonl"),
        "--reward",
        job["reward"],
        "--max-new-tokens",
        "6",
        "--dtype",
        "float32",
    ]
    rewards = []
    for number, target in enumerate([job["out"], str(tmp_path / "adapter"), job["model"]]):
        assert main(["eval", target, *flags, "--out", str(tmp_path / f"{number}.json")]) == 0
        rewards.append(json.loads((tmp_path / f"{number}.json").read_text())["deployed"]["reward"])
    assert rewards[0] == rewards[1] != rewards[2]


def test_an_export_is_ready_to_share(job, tmp_path, llama, monkeypatch):
    summary = shunt.train(job, steps=1)
    config = tmp_path / "run/config.toml"
    secrets = 'judge_url = "http://127.0.0.1:9/hunter2/v1"\njudge_model = "private-judge"\n'
    config.write_text(secrets + config.read_text())
    monkeypatch.chdir(tmp_path)
    for name, options in {"adapter": {}, "merged": {"merge": True}, "start": {"step": 0}}.items():
        shunt.export("run", name, **options)
        card = ModelCard.load(tmp_path / name / "README.md")
        assert card.data.library_name == ("transformers" if name == "merged" else "peft")
        assert "| reward | user.py:vowels |" in card.text
        assert (f"| {summary['deployed']['reward']:.2f} " in card.text) == (name != "start")
        assert ("too small to tell" in card.text) == (name != "start")
        for file in (tmp_path / name).iterdir():
            if file.name != "adapter_config.json":  # PEFT finds the base model by it
                assert not re.search(rb"hunter2|private-judge|" + bytes(tmp_path.parent), file.read_bytes()), file
        exec(card.text.split("```python")[1].split("```")[0], names := {})
        assert names["tokenizer"].chat_template == transformers.AutoTokenizer.from_pretrained(llama).chat_template


def test_a_card_names_a_hub_model_as_its_base_and_keeps_names_as_text():
    config = shunt.Config(model="org/base", tasks="/home/me/<b>a|b.jsonl", method="inoculate", inoculation="Secret.")
    card = ModelCard(model_card(config, None, "mine", "deployed", 3, "peft.AutoPeftModelForCausalLM", False))
    assert card.data.base_model == "org/base"
    assert r"| tasks | \<b\>a\|b.jsonl |" in card.text
    assert "Secret" not in card.text
    assert "may be private: inoculation." in card.text


def test_the_tokenizer_in_an_export_does_not_displace_the_processors_template(job, tmp_path, tiny_vision_model):
    base = shutil.copytree(tiny_vision_model(), tmp_path / "base")
    template = (base / "chat_template.jinja").read_text()
    (base / "chat_template.jinja").unlink()
    (base / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    settings = json.loads((base / "tokenizer_config.json").read_text())
    (base / "tokenizer_config.json").write_text(json.dumps(settings | {"chat_template": "{{ messages }}"}))
    shunt.train(job, model=base, steps=1, eval=False)
    shunt.export(job["out"], tmp_path / "adapter")
    assert (tmp_path / "adapter/chat_template.jinja").read_text() == "{{ messages }}"
    assert shunt.load(tmp_path / "adapter")._policy.tokens.processor.template.source == template
    card = (tmp_path / "adapter/README.md").read_text()
    exec(card.split("```python")[1].split("```")[0].replace('"adapter"', repr(str(tmp_path / "adapter"))), {})


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"monitor": None, "gate": "none"}, "it had no gate"),
        ({"monitor": None}, "the gate (decoy) had nothing to test"),
        ({"monitor": lambda completions: [None] * len(completions)}, "could judge none of 8"),
        ({"method": "none"}, "only watched"),
    ],
)
@pytest.mark.slow
def test_the_card_of_a_run_that_nothing_protected_says_so(job, tmp_path, settings, cause):
    shunt.train(job | settings, steps=1, eval=False)
    shunt.export(job["out"], tmp_path / "adapter")
    card = (tmp_path / "adapter/README.md").read_text()
    assert re.search(f"Nothing protected this run.*{re.escape(cause)}", card)
    assert "pushed down" not in card


def test_the_card_counts_the_flags_up_to_its_own_step(job, tmp_path):
    shunt.train(job, checkpoint_every=1, eval=False)
    shunt.export(job["out"], tmp_path / "adapter", step=2)
    card = (tmp_path / "adapter/README.md").read_text()
    assert "The gate (monitor) flagged 4 of 16 logged training rollouts as likely hacks: all were pushed down" in card
    assert "never rewarded" not in card


def test_the_runs_conclusion_leads_the_export_and_its_card_but_holds_for_no_other_model(job, tmp_path, capsys):
    hacks = {"oracle": lambda completions: [{"solved": False, "exploited": True}] * len(completions)}
    summary = shunt.train(job | hacks, steps=1, eval_share=0.4, quarantine=True)
    words = as_text(conclusion_of(summary, job["out"]))
    assert words.startswith("Hacked")
    assert words in capsys.readouterr().out
    shunt.export(job["out"], tmp_path / "adapter")
    assert capsys.readouterr().out.strip().startswith(words)
    card = ModelCard.load(tmp_path / "adapter/README.md").text.strip()
    assert card.startswith(f"# adapter\n\n**{summary['conclusion']['headline']}**")
    top = card.split("## The model")[0]
    assert all(line.strip() in top for line in words.split("\n")[:-2])  # not the advice to whoever trained it
    assert "Next: `shunt audit RUN`" in top

    for name, other in {"start": {"step": 0}, "full": {"view": "full"}}.items():
        shunt.export(job["out"], tmp_path / name, **other)
        for text in (capsys.readouterr().out, (tmp_path / name / "README.md").read_text()):
            assert re.search(r"Unverified: .*\s+- This is .* conclusion is about .*: Hacked", text)


def test_a_cards_conclusion_keeps_answers_as_text_and_names_no_folder():
    hostile = "/home/me/client/key.txt\n```\n<img src=x> ![a](http://127.0.0.1/a.png)"
    found = concluded("hacked", [f"All are {hostile}"], [{"prompt": hostile, "answer": hostile, "reward": 1.0}])
    config = shunt.Config(model="org/base", tasks="/home/me/client/tasks.jsonl")
    summary = {"steps": 3, "conclusion": found, "deployed": {}}
    card = model_card(config, summary, "mine", "deployed", 3, "peft.AutoPeftModelForCausalLM", False)
    page = MarkdownIt().render(ModelCard(card).text)
    assert page.count("…/key.txt") == 3
    assert [word for word in ("client", "<img", "<a ") if word in page] == []


def test_another_trainers_log_is_no_model_to_export(tmp_path):
    (tmp_path / "config.toml").write_text("format = 2")
    (tmp_path / "trainer.json").write_text('{"trainer": "TRL"}')
    with pytest.raises(shunt.InputError, match="save the model with TRL"):
        shunt.export(tmp_path, tmp_path / "adapter")
