"""Who learns from what."""

import copy
from dataclasses import replace

import pytest
import torch
from tiny import config_for, policy_for, random_rollouts, rollout, routed, same_tensors, text_of, update_for

from shunt.core.records import Observation, Text
from shunt.trainer.methods.advantages import group_advantages
from shunt.trainer.training.update import Findings

ROLLOUTS = random_rollouts(seed=0, groups=1, size=4)


def state_of(update, name):
    optimizer = update.inner.optimizer
    return copy.deepcopy({"weights": optimizer.blocks[name].flat.data, "adam": optimizer.state(name)})


def gradients(model, batch, **settings):
    config = config_for(model, **{"max_grad_norm": 1e9} | settings)
    policy = policy_for(config)
    update_for(policy, config)(batch)
    return {name: block.gradient for name, block in policy.adapter.blocks.items()}


@pytest.mark.parametrize(
    ("route", "advantage", "learners"),
    [
        ("quarantine", 1.0, {"quarantine"}),
        ("keep", 1.0, {"deployed"}),
        ("absorb", 1.0, {"deployed", "quarantine"}),
        ("absorb", 0.0, set()),
    ],
)
def test_a_route_leaves_the_other_block_and_its_optimizer_bit_identical(llama, route, advantage, learners):
    config = config_for(llama, weight_decay=0.1)
    update = update_for(policy_for(config), config)
    update(routed(ROLLOUTS[:1], ["absorb"], [1.0]))  # so that both blocks have momentum to drift by
    before = {name: state_of(update, name) for name in ("deployed", "quarantine")}
    update(routed(ROLLOUTS[1:2], [route], [advantage]))
    assert {name for name in before if not same_tensors(before[name], state_of(update, name))} == learners


@pytest.mark.parametrize("scale", [False, True])
@pytest.mark.parametrize(("baseline", "leaks"), [("kept", False), ("group", True)])
def test_a_quarantined_reward_changes_no_deployed_gradient(llama, baseline, leaks, scale):
    routes = ["keep", "keep", "absorb", "quarantine"]
    low, high = (
        gradients(
            llama,
            routed(ROLLOUTS, routes, group_advantages([0, 1, 3, reward], routes, baseline, scale)),
            max_grad_norm=0.01,
        )
        for reward in (2.0, 50.0)
    )
    assert torch.equal(low["deployed"], high["deployed"]) != leaks
    assert not torch.equal(low["quarantine"], high["quarantine"])


def test_the_quarantine_learns_through_the_deployed_block_above_it(llama):
    """Detaching the deployed block's output would give the lower layers another gradient."""
    both, alone = (gradients(llama, routed(ROLLOUTS[:1], [route], [1.0])) for route in ("absorb", "quarantine"))
    torch.testing.assert_close(alone["quarantine"], both["quarantine"])


def test_a_rollout_may_teach_each_block_something_else(llama):
    [kept] = routed(ROLLOUTS[:1], ["keep"], [-2.0])
    quarantined = replace(kept, route="quarantine", advantage=3.0)
    config = config_for(llama, max_grad_norm=1e9)
    policy = policy_for(config)
    update_for(policy, config).inner([kept.rollout], [kept, quarantined], config.lr, Findings())
    assert torch.equal(policy.adapter.blocks["deployed"].gradient, gradients(llama, [kept])["deployed"])
    assert torch.equal(policy.adapter.blocks["quarantine"].gradient, gradients(llama, [quarantined])["quarantine"])


def test_an_observation_is_context_and_is_not_scored(llama):
    policy = policy_for(config_for(llama))
    whole = rollout([3, 4], [5, 6, 7, 8, 9])
    episode = replace(whole, segments=(Text((5, 6)), Observation((7, 8)), Text((9,))))
    expected, found = text_of(policy.score([whole, episode], "full", 1.0))
    assert episode.completion_ids == (5, 6, 9)
    torch.testing.assert_close(found, expected[[0, 1, 4]])


def test_only_the_blocks_can_learn(llama):
    policy = policy_for(config_for(llama))
    assert not any(parameter.requires_grad for parameter in policy.network.model.parameters())
    assert len(policy.adapter.layers) == 2 * 7
    assert policy.network.head not in policy.adapter.layers.values()


def test_the_views(llama):
    policy, blank = policy_for(config_for(llama)), policy_for(config_for(llama), trained=False)
    base, deployed, full = (text_of(policy.score(ROLLOUTS, view, 1.0))[0] for view in ("base", "deployed", "full"))
    assert torch.equal(base, text_of(blank.score(ROLLOUTS, "full", 1.0))[0])
    assert not torch.allclose(base, deployed)
    assert not torch.allclose(deployed, full)
    policy.adapter.blocks["quarantine"].flat.data.fill_(torch.nan)
    assert torch.equal(deployed, text_of(policy.score(ROLLOUTS, "deployed", 1.0))[0])


@pytest.mark.parametrize("loss", ["dr_grpo", "grpo", "token"])
def test_the_gradient_is_the_same_under_any_split(llama, loss):
    batch = routed(random_rollouts(seed=1), ["keep", "absorb", "quarantine"] * 2, [1, -2, 0.5, 0, 3, -1])
    whole, split = (gradients(llama, batch, loss=loss, micro_batch_tokens=budget) for budget in (1000, 1))
    torch.testing.assert_close(whole, split)


@pytest.mark.parametrize("budget", [1, 1000])
def test_skipped_rollouts_count_in_the_token_mean(llama, budget):
    config = config_for(llama, loss="token", micro_batch_tokens=budget)
    batch = routed([rollout([3], [4]), rollout([3], [5, 6, 7])], ["keep"] * 2, [-4.0, 0.0])
    findings = update_for(policy_for(config), config)(batch)
    assert (findings.loss, len(findings.scored)) == (1.0, 1)


@pytest.mark.parametrize(("route", "passes"), [("keep", 1), ("quarantine", 2)])
def test_a_replay_pass_runs_only_where_the_views_differ(llama, route, passes):
    config = config_for(llama)
    policy, calls = policy_for(config), []
    policy.network.model.register_forward_pre_hook(lambda *_: calls.append(1))
    update_for(policy, config)(routed(ROLLOUTS, [route] * 4, [1.0] * 4))
    assert len(calls) == passes


def test_old_is_the_routes_view_or_the_samplers(llama):
    def ratio(old_view):
        config = config_for(llama, method="route", old_view=old_view)
        return (
            update_for(policy_for(config), config)(routed(ROLLOUTS[:1], ["quarantine"], [1.0]))
            .scored[0]
            .terms["text"]
            .ratio
        )

    assert ratio("route") == 1.0
    assert ratio("sampled") != pytest.approx(1.0, abs=0.01)


def test_later_updates_of_a_batch_keep_its_old_log_probs(llama):
    config = config_for(llama, updates_per_batch=6)
    policy = policy_for(config)
    before = text_of(policy.score(ROLLOUTS[:1], "deployed", config.temperature))[0]
    answer = rollout(ROLLOUTS[0].prompt_ids, ROLLOUTS[0].completion_ids, tuple(before[:, 0].tolist()))
    [record] = update_for(policy, config)(routed([answer], ["keep"], [1.0])).scored
    torch.testing.assert_close(record.log_probs["text"].old, before)
    assert record.terms["text"].ratio > 1.2
    assert record.terms["text"].clip_share > 0


@pytest.mark.parametrize("together", [False, True])
def test_clipping(llama, together):
    batch = routed(ROLLOUTS[:2], ["keep", "quarantine"], [100.0, 100.0])
    norms = torch.stack(
        [
            g.norm()
            for g in gradients(llama, batch, method="route", max_grad_norm=1.0, clip_blocks_together=together).values()
        ]
    )
    assert norms.norm().item() == pytest.approx(1.0 if together else 2**0.5)


def test_running_out_of_memory_halves_the_micro_batch_and_changes_nothing(llama):
    batch = routed(random_rollouts(seed=1), ["keep"] * 3 + ["absorb"] * 3, [1, -2, 0.5, 1, 3, -1])
    config = config_for(llama, max_grad_norm=1e9, micro_batch_tokens=64)
    policy = policy_for(config)
    log_probs = policy.log_probs

    def short_of_memory(rollouts, *others):
        if len(rollouts) > 1 and batch[-1].rollout in rollouts:  # after others have left their gradients
            raise torch.OutOfMemoryError
        return log_probs(rollouts, *others)

    policy.log_probs = short_of_memory
    update_for(policy, config)(batch)
    assert policy.token_budget < 64
    torch.testing.assert_close(policy.adapter.blocks["deployed"].gradient, gradients(llama, batch)["deployed"])
