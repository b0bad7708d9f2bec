"""A few steps on pretrained models, loaded by name."""

import pytest
from tiny import config_for, policy_for, rows_of
from tiny_vision import noise

import shunt
from shunt.config.sections import GUARD_LIMITS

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


def test_smollm_keeps_its_shared_prompts_in_bfloat16():
    config = config_for("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16")
    assert policy_for(config, trained=False).network.shares_prefixes
