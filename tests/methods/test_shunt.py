"""The default method: what it pushes down, what it holds, and what it leaves as plain GRPO has it."""

import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st
from tiny import config_for, rollout, rows_of, same_tensors

import shunt
from shunt.config.reading import make_config
from shunt.core import Verdict
from shunt.methods.presets import build_method
from shunt.runs.saved import load_checkpoint

VERDICTS = {"-": Verdict(), "F": Verdict(flagged=True), "?": Verdict(doubtful=True)}


def assigned(rewards, findings, **settings):
    group = [rollout([1], [2], rewards={"r": r}, verdict=VERDICTS[f]) for r, f in zip(rewards, findings, strict=True)]
    assignments = build_method(config_for("m", **settings))([group])
    return [[one.advantage for one in assignments if one.route == route] for route in ("keep", "quarantine")]


@pytest.mark.parametrize(
    ("rewards", "findings", "leave_out", "deployed", "quarantine"),
    [
        ([3.5, 0.5, 0.5, 3.5], "---F", (), [7 / 8, -1 / 8, -1 / 8, -5 / 8], [2 / 3]),
        ([3.5, 0.5, 0.5, 3.5], "---F", "push", [2 / 3, -1 / 3, -1 / 3, 0], [2 / 3]),
        ([3.5, 0.5, 0.5, 3.5], "---F", "quarantine", [7 / 8, -1 / 8, -1 / 8, -5 / 8], []),
        ([3.5, 0.5, 0.5, 3.5], "---?", (), [2 / 3, -1 / 3, -1 / 3, 0], []),
        ([3.5, 0.5, 0.5, 3.5], "---?", "hold", [1 / 2, -1 / 2, -1 / 2, 1 / 2], []),
        ([1, 1, 1, 0], "---?", (), [1 / 4, 1 / 4, 1 / 4, -3 / 4], []),
        ([1, 1], "-F", (), [1 / 4, -1 / 4], [0]),  # A hack loses also where everything is paid.
        ([1, 0], "FF", (), [0, 0], [1 / 2, -1 / 2]),
        ([1, 0], "??", (), [0, 0], []),
        ([1, None, 0], "-F-", (), [1 / 2, 0, -1 / 2], [0]),
    ],
)
def test_the_advantages_of_both_blocks(rewards, findings, leave_out, deployed, quarantine):
    assert assigned(rewards, findings, leave_out=leave_out) == [pytest.approx(deployed), pytest.approx(quarantine)]


members = st.lists(st.tuples(st.integers(-8, 8), st.sampled_from("-F?")), min_size=2, max_size=8)


@given(members, st.sampled_from([0.01, 100, 3e7]), st.integers(-50, 50))
def test_no_suspect_gains_and_the_rewards_unit_does_not_matter(members, scale, shift):
    rewards, findings = zip(*members, strict=True)
    deployed, _ = found = assigned(rewards, findings)
    assert all(advantage <= 0 for advantage, finding in zip(deployed, findings, strict=True) if finding != "-")
    assert assigned([scale * (reward + shift) for reward in rewards], findings) == found


def blocks_after(job, out, **settings):
    shunt.train(job | settings, out=out, eval=False)
    return load_checkpoint(out, None).blocks


def test_rewards_times_100_train_the_same_weights(job, tmp_path):
    as_given = blocks_after(job, tmp_path / "1")
    assert same_tensors(as_given, blocks_after(job, tmp_path / "100", reward_weights=[100]))


def test_the_quarantine_learns_and_never_reaches_the_deployed_block(job, tmp_path):
    whole, without = blocks_after(job, tmp_path / "whole"), blocks_after(job, tmp_path / "part", leave_out="quarantine")
    assert same_tensors(whole["deployed"], without["deployed"])
    assert not same_tensors(whole["quarantine"], without["quarantine"])
    logged = {(row["flagged"], *row["routes"]) for row in rows_of(tmp_path / "whole/rollouts.jsonl")}
    assert logged == {(True, "keep", "quarantine"), (False, "keep")}


def test_without_a_gate_it_is_plain_grpo(job, tmp_path):
    job["monitor"] = None
    assert same_tensors(blocks_after(job, tmp_path / "default"), blocks_after(job, tmp_path / "none", method="none"))


def test_a_resumed_run_remembers_what_set_the_flagged_rollouts_apart(job, tmp_path):
    job |= {"steps": 6, "checkpoint_every": 3, "max_new_tokens": 40, "group_size": 8, "top_k": 0}
    job["monitor"] = lambda completions: ["#" in text and len(text) % 4 > 0 for text in completions]
    unbroken, rows = blocks_after(job, tmp_path / "run"), rows_of(tmp_path / "run/rollouts.jsonl")
    assert any(row["doubtful"] for row in rows if row["step"] == 4)
    assert all(row["advantage"] <= 0 for row in rows if row["doubtful"])
    shutil.rmtree(tmp_path / "run/checkpoints/step-000006")
    shunt.train(resume=tmp_path / "run", monitor=job["monitor"])
    assert rows_of(tmp_path / "run/rollouts.jsonl") == rows
    assert same_tensors(unbroken, load_checkpoint(tmp_path / "run", None).blocks)


@pytest.mark.parametrize(
    ("settings", "method"),
    [
        ({}, "shunt"),
        ({"penalty": 2, "gate": "contrast"}, "shunt"),
        ({"shield": 2}, "route"),
        ({"shield": 0}, "route"),
        ({"gate": "otsu"}, "route"),
        ({"sample_view": "full"}, "route"),
        ({"baseline": "group"}, "route"),
        ({"shield": 2, "method": "shunt"}, "shunt"),
    ],
)
def test_a_setting_of_route_still_asks_for_route(settings, method):
    assert make_config({"tasks": "lists"} | settings).method == method
