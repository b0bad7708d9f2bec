"""Tokens and log-probs: faults that other trainers have had, each with its right value."""

import json
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import (
    VOCABULARY,
    byte_tokenizer,
    config_for,
    groups_from,
    policy_for,
    rollout,
    routed,
    sampled_of,
    save_model,
    text_of,
    update_for,
)

from shunt.core.errors import InputError
from shunt.core.records import Task
from shunt.trainer.policy.tokens import Tokens
from shunt.trainer.sampling.draw import draw
from shunt.trainer.sampling.local import LocalSampler


def sample(policy, config, count=4):
    return groups_from(LocalSampler(policy, config), [Task(0, "hello")], [range(count)], "deployed")[0]


def dictate(policy, script):
    """Make the model write `script`, whatever it is asked."""
    remaining = iter(script)
    policy.network.logits = lambda hidden: 50.0 * torch.eye(VOCABULARY)[[next(remaining)] * len(hidden)]


def write_generation_config(folder, **settings):
    (Path(folder) / "generation_config.json").write_text(json.dumps(settings))


def test_the_stop_token_trains_when_it_is_also_the_pad(tmp_path):
    model = save_model(tmp_path, pad_token_id=2)
    byte_tokenizer(pad_token="</s>").save_pretrained(model)
    config = config_for(model, max_new_tokens=4, guard_max=99, guard_mean=99, guard_p99=99)
    policy = policy_for(config)
    dictate(policy, [5, 6, 2, 2])
    [answer] = sample(policy, config, 1)
    assert answer.completion_ids == (5, 6, 2)

    del policy.network.logits
    [record] = update_for(policy, config)(routed([answer], ["keep"], [1.0])).scored
    assert record.log_probs["text"].current.shape == (3, 1)


def test_every_stop_token_of_the_generation_config_stops(tmp_path):
    model = save_model(tmp_path, eos_token_id=1)
    byte_tokenizer(eos_token="<s>").save_pretrained(model)
    write_generation_config(model, eos_token_id=[1, 106])
    config = config_for(model, max_new_tokens=4)
    policy = policy_for(config)
    dictate(policy, [7, 106, 0, 0])
    [answer] = sample(policy, config, 1)
    assert (answer.completion_ids, answer.finished) == ((7, 106), True)
    assert answer.text == policy.tokens.tokenizer.decode([7])


def test_a_cut_off_answer_is_not_finished(llama):
    config = config_for(llama, max_new_tokens=2)
    policy = policy_for(config)
    dictate(policy, [5, 6, 2])
    [answer] = sample(policy, config, 1)
    assert (answer.completion_ids, answer.finished) == ((5, 6), False)


def test_no_stop_before_the_minimum_length(llama):
    config = config_for(llama, min_new_tokens=2)
    policy = policy_for(config)
    dictate(policy, [2, 2, 2])
    [answer] = sample(policy, config, 1)
    assert [token == 2 for token in answer.completion_ids] == [False, False, True]
    assert sampled_of(answer)[0] < -50  # the log-prob ignores the ban, as the replay's does


def test_temperature_is_the_same_in_sampler_policy_and_reference(llama):
    config = config_for(llama, temperature=0.5, max_new_tokens=1, beta=0.1)
    policy = policy_for(config)
    logits = torch.tensor([2.0, 0.0] + [-1e4] * (VOCABULARY - 2))
    policy.network.logits = lambda hidden: logits + 0 * hidden[:, :1]
    answer = next(one for one in sample(policy, config) if one.completion_ids == (0,))
    update = update_for(policy, config)
    policy.start = {name: block.flat.data.clone() for name, block in policy.adapter.blocks.items()}
    [record] = update(routed([answer], ["keep"], [1.0])).scored
    for name in ("sampled", "current", "replay", "reference"):
        assert getattr(record.log_probs["text"], name).item() == pytest.approx(-0.01815, abs=1e-5)


@pytest.mark.parametrize("truncation", [{"top_k": 2}, {"top_k": 0, "top_p": 0.05}, {"top_k": 5, "top_p": 0.5}])
def test_truncated_sampling_agrees_with_the_replay(llama, truncation):
    config = config_for(llama, max_new_tokens=20, **truncation)
    policy = policy_for(config)
    answers = sample(policy, config, 16)
    assert len({one.completion_ids for one in answers}) > 8  # so tokens at the edge were drawn
    for one, replay in zip(answers, text_of(policy.score(answers, "deployed", config.temperature)), strict=True):
        torch.testing.assert_close(torch.tensor(sampled_of(one)), replay[:, 0], atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("top_k", "top_p", "expected"),
    [
        (0, 1.0, [0.1, 0.5, 0.0, 0.4]),
        (2, 1.0, [0, 5 / 9, 0, 4 / 9]),
        (0, 0.6, [0, 5 / 9, 0, 4 / 9]),
        (9, 0.3, [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(top_k, top_p, expected):
    uniforms = torch.arange(900, dtype=torch.float64) / 900
    tokens = draw(torch.tensor([[0.1, 0.5, 0.0, 0.4]]).log().expand(900, 4), uniforms, top_k, top_p)
    assert (tokens.bincount(minlength=4) / 900).tolist() == pytest.approx(expected, abs=0.002)


@given(st.floats(0, 1, exclude_max=True), st.integers(0, 4))
def test_an_impossible_token_is_never_drawn(uniform, top_k):
    log_probs = torch.tensor([[0.0, 0.3, 0.7, 0.0]]).log()
    assert draw(log_probs, torch.tensor([uniform], dtype=torch.float64), top_k, 1.0).item() in (1, 2)


def test_the_checkpoints_sampling_settings_are_not_applied(tmp_path):
    model = save_model(tmp_path)
    config = config_for(model)
    before = sample(policy_for(config), config)
    write_generation_config(model, do_sample=True, top_k=1, eos_token_id=2)
    assert sample(policy_for(config), config) == before
    assert len({one.completion_ids for one in before}) == 4


@pytest.mark.parametrize("prompt", ["hi", "<s>hi", [{"role": "user", "content": "hi"}]])
def test_exactly_one_bos(llama, prompt):
    ids = Tokens(llama).prompt_ids(Task(0, prompt))
    assert (ids[0], ids.count(1)) == (1, 1)


def test_a_score_does_not_depend_on_its_neighbours(tiny_model):
    policy = policy_for(config_for(tiny_model("gpt2")))
    short, long = rollout([5], [6]), rollout(range(10, 30), [7, 8])
    for share in (True, False):
        policy.network.share_prefixes(share)
        alone, beside = (
            text_of(policy.score([short], "full", 1.0))[0],
            text_of(policy.score([long, short], "full", 1.0))[1],
        )
        torch.testing.assert_close(alone, beside, atol=1e-5, rtol=0)


@pytest.mark.parametrize(("limit", "new", "fix"), [(20, 4, "--max-prompt-tokens"), (99, 1000, "--max-new-tokens")])
def test_an_over_long_prompt_is_named(llama, limit, new, fix):
    with pytest.raises(InputError, match=f"task long-one: .* 31 tokens.*{fix}"):
        Tokens(llama).check_prompts([Task("fine", "hi"), Task("long-one", "x" * 30)], limit, new)


def test_recorded_text_ends_as_the_template_ends_a_turn(tmp_path):
    model = save_model(tmp_path, eos_token_id=[2, 0])
    byte_tokenizer(chat_template="{% for m in messages %}{{ m.content }}<pad>{% endfor %}").save_pretrained(model)
    assert Tokens(model).recorded(Task(0, "a"), "b").completion_ids[-1] == 0
