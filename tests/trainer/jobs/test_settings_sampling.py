"""Stop strings, min-p, the system prompt, template arguments and the model's revision."""

import json
import shutil
import threading
from dataclasses import replace

import huggingface_hub
import pytest
import torch
import transformers
from stand_in import StandIn
from tiny import byte_tokenizer, config_for, groups_from, policy_for, rows_of, sampled_of, save_model, text_of

import shunt
from shunt.cli.main import main
from shunt.core.data.messages import notice
from shunt.core.errors import InputError
from shunt.core.records import VISUAL_STEP, Task
from shunt.trainer.config.sections import SamplingSettings
from shunt.trainer.jobs.assembly import build_tokens
from shunt.trainer.sampling.draw import draw
from shunt.trainer.sampling.local import LocalSampler
from shunt.trainer.sampling.stop_strings import StopStrings
from shunt.trainer.sampling.vllm import VllmSampler
from shunt.trainer.sampling.vllm_check import check_server

pytestmark = pytest.mark.slow

TASKS, SEEDS = [Task(0, "one"), Task(1, "another")], [range(6), range(6, 12)]


def ascii_pairs(rollouts):
    """Stop strings of two tokens, from some of these answers."""
    pairs = (one.text[n : n + 2] for one in rollouts[::2] for n in range(len(one.text) - 1))
    return [pair for pair in pairs if pair.isascii()][::3]


def assert_ends_at_the_first_stop_string(policy, stopped, free, stops, fewest=0):
    def end_of(ids):
        ids = [0 if token == VISUAL_STEP else token for token in ids]  # No stop string spans a visual step.
        texts = {n: policy.tokens.tokenizer.decode(ids[:n]) for n in range(fewest + 1, len(ids) + 1)}
        return next((n for n, text in texts.items() if text.endswith(tuple(stops))), None)

    ends = [end_of(one.completion_ids) for one in free]
    assert any(ends)
    for short, long, end in zip(stopped, free, ends, strict=True):
        assert short.completion_ids == long.completion_ids[:end]
        assert short.finished == (bool(end) or long.finished)


def sample(sampler):
    return [one for group in groups_from(sampler, TASKS, SEEDS) for one in group]


@pytest.mark.parametrize(("eager", "fewest", "visual"), [(True, 0, "none"), (False, 9, "none"), (True, 4, "latent")])
def test_an_answer_ends_at_its_first_stop_string_and_replays(llama, eager, fewest, visual):
    config = config_for(llama, max_new_tokens=24, min_new_tokens=fewest, visual=visual, lora_alpha=5, min_p=0.2)
    policy = policy_for(config)
    free = sample(LocalSampler(policy, config))
    sampler = LocalSampler(policy, config.model_copy(update={"stop": (stops := ascii_pairs(free))}))
    sampler.eager = eager
    stopped = sample(sampler)
    assert_ends_at_the_first_stop_string(policy, stopped, free, stops, fewest)
    for one, replayed in zip(stopped, text_of(policy.score(stopped, "deployed", config.temperature)), strict=True):
        torch.testing.assert_close(replayed[:, 0], torch.tensor(sampled_of(one)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("stop", "text", "ends"),
    [
        ("</a>", "x</a>", True),
        ("</a>", "/a>", False),
        ("答🙂", "é答🙂", True),
        ("<s>", "a<s>", True),
        ("a", "ab", False),
    ],
)
def test_stop_strings_span_tokens_bytes_and_special_tokens(stop, text, ends):
    ids = (tokenizer := byte_tokenizer()).encode(text, add_special_tokens=False)
    assert StopStrings(tokenizer, SamplingSettings(stop=stop)).ends([(ids, len(ids))]) == [ends]


@pytest.mark.parametrize("fault", [None, "runs on"])
def test_vllm_gets_stop_strings_min_p_and_alpha(llama, fault):
    with StandIn(llama) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            changes = {"lora_alpha": 5, "target_modules": "v_proj", "min_p": 0.01, "max_new_tokens": 12}
            config = config_for(llama, sampler="vllm", vllm_url=server.url, **changes)
            policy, server.fault = policy_for(config), fault
            free = sample(VllmSampler(policy, config))
            sampler = VllmSampler(policy, config.model_copy(update={"stop": (stops := ascii_pairs(free))}))
            check_server(policy, sampler.settings, 64, 1, config.guard_limits("float32"))
            assert_ends_at_the_first_stop_string(policy, sample(sampler), free, stops)
        finally:
            server.shutdown()
    assert (server.requests[-1]["min_p"], server.requests[-1]["stop"]) == (0.01, stops[:4])


@pytest.mark.parametrize("seed", range(5))
def test_min_p_keeps_the_tokens_that_transformers_keeps(seed):
    logits = 2 * torch.randn(1, 30, generator=torch.Generator().manual_seed(seed))
    kept = transformers.MinPLogitsWarper(0.15)(None, transformers.TopPLogitsWarper(0.9)(None, logits))
    uniforms = (torch.arange(2000, dtype=torch.float64) + 0.5) / 2000
    drawn = draw(logits.log_softmax(1).expand(2000, -1), uniforms, top_p=0.9, min_p=0.15)
    torch.testing.assert_close(drawn.bincount(minlength=30) / 2000, kept.softmax(1)[0], atol=1e-3, rtol=0)


TEMPLATE = "{{ mood }}|{% for m in messages %}{{ m.role }}={{ m.content }};{% endfor %}"
ASKED = [{"role": "user", "content": "Hi"}]


@pytest.fixture
def moody(llama, tmp_path):
    shutil.copytree(llama, tmp_path / "moody")
    (tmp_path / "moody/chat_template.jinja").write_text(TEMPLATE)
    return str(tmp_path / "moody")


def test_a_tasks_own_system_message_and_arguments_come_first(moody, caplog):
    notice.cache_clear()
    tokens = build_tokens(config_for(moody, system_prompt="Be brief.", chat_template_kwargs='{"mood": "calm"}'))
    assert tokens.render(Task(0, ASKED)) == "calm|system=Be brief.;user=Hi;"
    assert tokens.prompt_ids(Task(0, "Hi")) == tokens.prompt_ids(Task(0, ASKED))
    task = Task(0, [{"role": "system", "content": "Mine."}, *ASKED])
    assert tokens.render(replace(task, template_arguments={"mood": "wild"})) == "wild|system=Mine.;user=Hi;"
    tokens.check_prompts([task], 99, 1)
    assert "--system-prompt has no effect on the tasks that have" in caplog.text
    build_tokens(config_for(moody, chat_template_kwargs={"mood": "calm"})).check_prompts([Task(0, "Hi")], 99, 1)
    assert "--chat-template-kwargs has no effect on prompts that are plain text" in caplog.text


def test_the_system_prompt_goes_with_images(look_job, tmp_path):
    shunt.train(look_job, system_prompt="Look closely.", stop="e", steps=1, eval=False, shuffle=False)
    assert "Look closely." in (tmp_path / "run/prompt.txt").read_text()
    assert rows_of(tmp_path / "run/metrics.jsonl")[0]["refused"] is None


def test_a_run_and_its_export_are_asked_as_they_were_trained(job, moody, tmp_path):
    asking = {"system_prompt": "Be brief.", "chat_template_kwargs": {"mood": "calm"}, "stop": ["e"], "min_p": 0.3}
    summary = shunt.train(job | asking, model=moody, steps=1, lora_alpha=8, target_modules="o_proj")
    assert (tmp_path / "run/prompt.txt").read_text().startswith("calm|system=Be brief.;user=Say")
    assert main(["eval", str(tmp_path / "run"), "--out", str(tmp_path / "again.json")]) == 0
    assert json.loads((tmp_path / "again.json").read_text())["deployed"] == summary["deployed"]
    shunt.export(tmp_path / "run", tmp_path / "export")
    stock = transformers.AutoTokenizer.from_pretrained(tmp_path / "export").apply_chat_template
    assert [stock(ASKED, tokenize=False, **given)[:5] for given in ({}, {"mood": "glad"})] == ["calm|", "glad|"]
    answer = shunt.load(tmp_path / "export", device="cpu").ask("Hi").text
    plain = shunt.load(tmp_path / "export", device="cpu", system_prompt=None)
    assert answer == plain.ask([{"role": "system", "content": "Be brief."}, *ASKED]).text != plain.ask(ASKED).text
    assert json.loads((tmp_path / "export/shunt.json").read_text())["settings"].items() >= asking.items()


@pytest.fixture
def cached_model(tmp_path, monkeypatch):
    """A hub's model as the cache holds it, with only the branch `old`. So whatever loads `main` fails."""
    repository, commit = tmp_path / "hub/models--some--model", "a" * 40
    save_model(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs/old").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    return "some/model"


def test_every_file_comes_from_the_revision(job, cached_model, tmp_path):
    job |= {"model": cached_model, "steps": 1, "eval_samples": 1}
    with pytest.raises(InputError, match=r"cannot load the model some/model.*--revision"):
        shunt.train(job)
    shunt.train(job, revision="old")
    shunt.train(resume=tmp_path / "run", steps=2)
    assert main(["eval", str(tmp_path / "run")]) == 0
    for name in ("adapter", "merged"):
        shunt.export(tmp_path / "run", tmp_path / name, merge=name == "merged")
    assert json.loads((tmp_path / "adapter/adapter_config.json").read_text())["revision"] == "old"
    answers = [shunt.load(tmp_path / name, device="cpu", dtype="float32").ask("Hi") for name in ("adapter", "merged")]
    assert answers[0] == answers[1]
