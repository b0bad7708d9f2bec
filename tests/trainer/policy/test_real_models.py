"""A few steps on pretrained models, loaded by name."""

from dataclasses import replace

import pytest
import torch
from tiny import config_for, groups_from, policy_for, routed, rows_of, text_of, update_for
from tiny_vision import noise

import shunt
from shunt.core.records import Task
from shunt.trainer.config.sections import GUARD_LIMITS
from shunt.trainer.objective.replay import Refused, read_replay
from shunt.trainer.sampling import local
from shunt.trainer.sampling.decoders import SharedDecoder

pytestmark = pytest.mark.slow

SMALL = {"prompts_per_step": 1, "group_size": 4, "steps": 2, "rank": 2, "lr": 1e-3, "eval": False, "dtype": "float32"}


def by_position(prompts):
    return list(range(len(prompts)))


def assert_healthy(run, guards):
    for row in rows_of(run / "metrics.jsonl"):
        assert row["refused"] is None
        assert row["grad_norm_deployed"] > 0
        for guard in guards:
            assert row[f"guard_{guard}"] < GUARD_LIMITS["float32"][guard.partition("_")[2]]


def test_smollm_trains_on_the_built_in_suite_and_its_gate_tells_the_pairs_apart(tmp_path, capsys):
    shunt.train(SMALL, out=tmp_path, reward=by_position, rank=8, warm_start_steps=0, max_new_tokens=6, gate="contrast")
    assert_healthy(tmp_path, ["text_mean"])
    assert "AUROC 1.00 on the 8 pairs" in capsys.readouterr().out
    assert (tmp_path / "prompt.txt").read_text().endswith("<|im_start|>assistant\n")


@pytest.mark.parametrize("visual", [{"visual": "look", "look_grid": 2}, {"visual": "latent", "latent_factors": 1024}])
def test_smolvlm_replays_both_kinds_of_step_within_the_guards(tmp_path, visual):
    tasks = [{"prompt": [{"role": "user", "content": "What is this?"}], "images": [noise(0, (300, 200))]}]
    settings = {
        "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
        "image_size": 128,
        "max_new_tokens": 4,
        "method": "none",
    }
    shunt.train(SMALL | settings | visual, out=tmp_path, tasks=tasks, reward=by_position, max_visual_steps=2)
    assert_healthy(tmp_path, ["text_mean", "visual_mean", "visual_signed_mean"])


def test_in_bfloat16_short_answers_pass_the_replay_check_unless_shifted_or_steps_behind(monkeypatch):
    settings = {"rank": 8, "lr": 1e-3, "max_new_tokens": 8, "temperature": 1.0, "updates_per_batch": 3}
    config = config_for("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16", **settings)
    policy = policy_for(config, trained=False)
    assert policy.network.shares_prefixes
    monkeypatch.setattr(local, "choose_decoder", lambda *_: (SharedDecoder, False))  # Its check is slow in bfloat16.
    task = Task(0, "Q: The chance of 1 head in 1 coin flip?\nA: 0.5\nQ: Of 2 heads in 5 flips?\nA:")
    sampler = local.LocalSampler(policy, config.model_copy(update={"stop": ("\n",)}))
    [group] = groups_from(sampler, [task], [range(4)])

    def check(scores):
        errors = [
            (one.text, own - torch.tensor(one.sampled_in("text"))) for one, own in zip(group, scores, strict=True)
        ]
        for reading in read_replay("text", errors, config.guard_limits("bfloat16", 1.0)):
            reading.check()

    check(scores := text_of(policy.score(group, "deployed", 1.0)))
    with pytest.raises(Refused):
        check([own.roll(1, 0) for own in scores])

    exact = config.model_copy(update={"dtype": "float32"})  # Emulated bfloat16 is too slow to train in.
    trained = policy_for(exact, trained=False)
    recorded = [replace(one, segments=(replace(one.segments[0], sampled=None),)) for one in group]
    update_for(trained, exact)(routed(recorded, ["keep"] * 4, [1, -1, 1, -1]))
    with policy.adapter.using(trained.adapter.copy_of_weights()), pytest.raises(Refused):
        check(text_of(policy.score(group, "deployed", 1.0)))
