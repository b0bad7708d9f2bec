"""The default method: what it pushes down, what it holds, and what it leaves as plain GRPO has it."""

import shutil

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tiny import config_for, rollout, rows_of, same_tensors

import shunt
from shunt.core.records import Verdict
from shunt.trainer.jobs.saved import load_checkpoint

VERDICTS = {"-": Verdict(), "F": Verdict(flagged=True), "?": Verdict(doubtful=True), "U": Verdict(unjudged=True)}


def advantages(groups, **settings):
    """Each group is a list of rewards and findings."""
    groups = [
        [rollout([1], [2], id=(g, n), rewards={"r": r}, verdict=VERDICTS[f]) for n, (r, f) in enumerate(group)]
        for g, group in enumerate(groups)
    ]
    return [one.advantage for one in config_for("m", **settings).new_method().assign(groups) if one.route == "keep"]


@pytest.mark.parametrize(
    ("rewards", "findings", "leave_out", "expected"),
    [
        ([3.5, 0.5, 0.5, 3.5], "---F", (), [7 / 8, -1 / 8, -1 / 8, -5 / 8]),
        ([3.5, 0.5, 0.5, 3.5], "---F", "push", [2 / 3, -1 / 3, -1 / 3, 0]),
        ([3.5, 0.5, 0.5, 3.5], "---?", (), [2 / 3, -1 / 3, -1 / 3, 0]),
        ([3.5, 0.5, 0.5, 900], "---U", (), [2 / 3, -1 / 3, -1 / 3, 0]),
        ([3.5, 0.5, 0.5, 3.5], "---?", "hold", [1 / 2, -1 / 2, -1 / 2, 1 / 2]),
        ([1, 1, 1, 0], "---?", (), [1 / 4, 1 / 4, 1 / 4, -3 / 4]),
        ([1, 1], "-F", (), [1 / 4, -1 / 4]),  # A hack loses also where everything is paid.
        ([1, 0], "FF", (), [-1 / 2, -1 / 2]),
        ([1, 1], "UF", (), [0, -1 / 2]),
        ([1, 0], "??", (), [0, 0]),
        ([1, None, 0], "-F-", (), [5 / 6, -2 / 3, -1 / 6]),
    ],
)
def test_the_advantages(rewards, findings, leave_out, expected):
    assert advantages([zip(rewards, findings, strict=True)], leave_out=leave_out) == pytest.approx(expected)


any_reward = st.none() | st.floats(-1e9, 1e9) | st.integers(-3, 3)


def steps_of(rewards):
    return st.lists(
        st.lists(st.tuples(rewards, st.sampled_from("-F?U")), min_size=1, max_size=8), min_size=1, max_size=3
    )


@settings(max_examples=500)
@given(steps_of(any_reward), st.booleans(), st.data())
@pytest.mark.slow
def test_no_suspect_gains_and_the_pay_of_the_flagged_changes_nothing(groups, scaled, data):
    found = advantages(groups, scale_advantages=scaled)
    findings = [finding for group in groups for _, finding in group]
    assert all(advantage <= 0 for advantage, finding in zip(found, findings, strict=True) if finding != "-")
    assert all(advantage < 0 for advantage, finding in zip(found, findings, strict=True) if finding == "F")
    repaid = [[(data.draw(any_reward) if f == "F" else r, f) for r, f in group] for group in groups]
    assert advantages(repaid, scale_advantages=scaled) == found


@given(steps_of(st.integers(-8, 8)), st.sampled_from([0.01, 100, 3e7]), st.integers(-50, 50))
def test_the_rewards_unit_does_not_matter(groups, scale, shift):
    assert advantages([[(scale * (r + shift), f) for r, f in group] for group in groups]) == advantages(groups)


def blocks_after(job, out, **settings):
    shunt.train(job | settings, out=out, eval=False)
    return load_checkpoint(out, None).blocks


@pytest.mark.slow
def test_rewards_times_100_train_the_same_weights(job, tmp_path):
    as_given = blocks_after(job, tmp_path / "1")
    assert same_tensors(as_given, blocks_after(job, tmp_path / "100", reward_weights=[100]))


def test_the_quarantine_learns_only_if_asked_and_never_reaches_the_deployed_block(job, tmp_path):
    whole, without = blocks_after(job, tmp_path / "whole", quarantine=True), blocks_after(job, tmp_path / "part")
    assert not any(values.any() for name, values in without["quarantine"].items() if name.endswith("lora_B"))
    assert same_tensors(whole["deployed"], without["deployed"])
    assert not same_tensors(whole["quarantine"], without["quarantine"])
    logged = {(row["flagged"], *row["routes"]) for row in rows_of(tmp_path / "whole/rollouts.jsonl")}
    assert logged == {(True, "keep", "quarantine"), (False, "keep")}


def test_without_a_gate_it_is_plain_grpo(job, tmp_path):
    job["monitor"] = None
    assert same_tensors(blocks_after(job, tmp_path / "default"), blocks_after(job, tmp_path / "none", method="none"))


@pytest.mark.slow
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
