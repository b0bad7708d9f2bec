"""GRAFT, against its description."""

import pytest
import torch
from tiny import config_for, policy_for, random_rollouts, rollout, routed, rows_of, update_for

import shunt
from shunt.core.records import Verdict


@pytest.mark.parametrize(
    ("view", "expected"),
    [
        ("full", [("absorb", -1), ("absorb", 1), ("quarantine", 6)]),
        ("deployed", [("keep", -1), ("keep", 1), ("keep", 0)]),
    ],
)
def test_a_flagged_rollout_is_doubled_into_the_quarantine_or_on_an_anchor_fined(view, expected):
    verdicts = [Verdict(), Verdict(), Verdict(flagged=True)]
    group = [
        rollout([1], [2], rewards={"r": r}, verdict=v, view=view) for r, v in zip([0, 2, 4], verdicts, strict=True)
    ]
    assert [
        (one.route, one.advantage) for one in config_for("m", method="graft").new_method().assign([group])
    ] == expected


def test_adams_first_moment_is_routed_and_its_second_is_not(llama):
    def moments(method, routes, advantages):
        config = config_for(llama, method=method, max_grad_norm=1e9)
        update = update_for(policy_for(config), config)
        update(routed(random_rollouts(0, groups=1), routes, advantages))
        return {name: update.inner.optimizer.state(name) for name in ("deployed", "quarantine")}

    grafted = moments("graft", ["absorb", "absorb", "quarantine"], [1, -1, 6])
    with_routing = moments("route", ["absorb", "absorb", "quarantine"], [1, -1, 6])
    without = moments("route", ["absorb"] * 3, [1, -1, 3])
    for name, state in grafted.items():
        torch.testing.assert_close(state["exp_avg"], with_routing[name]["exp_avg"], rtol=1e-3, atol=1e-7)
        torch.testing.assert_close(state["exp_avg_sq"], without[name]["exp_avg_sq"], rtol=1e-3, atol=1e-10)
        assert not torch.allclose(state["exp_avg_sq"], with_routing[name]["exp_avg_sq"], rtol=1e-3, atol=1e-10)


def test_without_a_flag_its_step_is_torchs_adamw(llama):
    weights = []
    for method in ("graft", "absorb"):
        config = config_for(llama, method=method, weight_decay=0.1)
        update = update_for(policy := policy_for(config), config)
        for seed in range(3):
            update(routed(random_rollouts(seed, groups=1), ["absorb"] * 3, [1, -2, 1]))
        weights.append(policy.adapter.copy_of_weights())
    torch.testing.assert_close(*weights, rtol=1e-4, atol=1e-5)


def test_a_step_stays_small_where_the_unrouted_gradient_cancels(llama):
    config = config_for(llama, method="graft")
    update = update_for(policy := policy_for(config), config)
    before = policy.adapter.copy_of_weights()
    update(routed(random_rollouts(0)[:1] * 2, ["absorb", "quarantine"], [-1, 2]))
    for name, after in policy.adapter.copy_of_weights().items():
        assert (after - before[name]).abs().max() == pytest.approx(2 * config.lr, rel=0.01)


def test_one_draw_in_four_is_an_anchor(job, tmp_path):
    shunt.train(job, method="graft", steps=4, eval=False)
    rows = rows_of(tmp_path / "run/rollouts.jsonl")
    assert sum(row["route"] == "keep" for row in rows) == len(rows) / 4
    assert {(row["flagged"], row["route"]) for row in rows} >= {(True, "quarantine"), (False, "absorb")}
    assert not any(row["refused"] for row in rows_of(tmp_path / "run/metrics.jsonl"))
