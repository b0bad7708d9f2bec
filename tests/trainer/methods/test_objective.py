import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import config_for

from shunt.trainer.config.sections import GUARD_LIMITS
from shunt.trainer.methods.advantages import group_advantages
from shunt.trainer.objective.loss import LogProbs, channel_loss, loss_weights, sampled_divergence
from shunt.trainer.objective.replay import Refused, read_replay
from shunt.trainer.training.optimizer import Optimizer

KEEP, QUARANTINE = ["keep"], ["quarantine"]
rewards = st.floats(-100, 100)


def test_equal_rewards_give_exact_zeros():
    assert group_advantages([0.35] * 8, KEEP * 8, scale=True) == [0.0] * 8


def test_no_division_by_the_spread_of_equal_rewards():
    assert group_advantages([0.5, 0.5, 0.5, 3.5], KEEP * 3 + QUARANTINE, scale=True) == [0, 0, 0, 3]


def test_unscored_rollouts_stay_out():
    assert group_advantages([1, None, 0], KEEP * 3) == [0.5, 0, -0.5]
    assert group_advantages([None, None], KEEP * 2, scale=True) == [0, 0]


def test_the_two_baselines():
    routes = ["keep", "absorb", "quarantine"]
    assert group_advantages([0, 1, 5], routes, "kept") == [-0.5, 0.5, 4.5]
    assert group_advantages([0, 1, 5], routes, "group") == [-2, -1, 3]
    assert group_advantages([1, 3], QUARANTINE * 2, "kept") == [-1, 1]
    assert group_advantages([0, 2, 5], routes, scale=True) == pytest.approx([v / (2**0.5 + 1e-4) for v in (-1, 1, 4)])


@given(st.lists(rewards, min_size=1, max_size=6), rewards, st.booleans())
def test_a_quarantined_reward_never_reaches_the_kept(kept, quarantined, scale):
    beside = group_advantages([*kept, quarantined], KEEP * len(kept) + QUARANTINE, scale=scale)
    assert beside[:-1] == group_advantages(kept, KEEP * len(kept), scale=scale)


@pytest.mark.parametrize(("loss", "expected"), [("token", 1.0), ("grpo", 2.0), ("dr_grpo", 0.25)])
def test_divisors(loss, expected):
    """Token losses [4] and [0, 0, 0], with at most 8 new tokens."""
    weights, divisor = loss_weights([1, 3], loss, 8)
    assert (weights[0] * 4 + weights[1] * 0) / divisor == expected


def slope(ratio, advantage, sampled=None, **settings):
    current, zero = torch.tensor([[math.log(ratio)]], requires_grad=True), torch.zeros(1, 1)
    terms = channel_loss(LogProbs(current, zero, zero, sampled), advantage, config_for("m", **settings))
    return torch.autograd.grad(terms.loss, current)[0].item(), terms.clip_share


@pytest.mark.parametrize(
    ("ratio", "advantage", "expected"),
    [(1.3, 1, (-1.3, 0)), (1.5, 1, (0, 1)), (1.5, -1, (1.5, 0)), (0.85, -1, (0, 1)), (0.85, 1, (-0.85, 0))],
)
def test_asymmetric_clipping(ratio, advantage, expected):
    assert slope(ratio, advantage, clip_low=0.1, clip_high=0.4) == pytest.approx(expected)


@pytest.mark.parametrize(("sampled", "weight"), [(0.5, math.exp(-0.5)), (-0.5, math.exp(0.5)), (-5.0, 2.0)])
def test_the_samplers_error_is_corrected_up_to_two(sampled, weight):
    assert slope(1.0, 1.0, torch.tensor([[sampled]]))[0] == pytest.approx(-weight)


@pytest.mark.parametrize("kind", ["js", "kl"])
@pytest.mark.parametrize("seed", range(3))
def test_the_reference_term_has_the_exact_divergences_value_and_gradient(kind, seed):
    logits, reference = torch.randn(2, 5, generator=torch.Generator().manual_seed(seed))
    logits.requires_grad_()
    log_p, log_q = logits.log_softmax(0), reference.log_softmax(0)
    log_m = ((log_p.exp() + log_q.exp()) / 2).log()
    exact = (log_p.exp() * (log_p - log_q)).sum()
    if kind == "js":
        exact = (log_p.exp() * (log_p - log_m) + log_q.exp() * (log_q - log_m)).sum() / 2

    config, expected = config_for("m", beta=1.0, divergence=kind), 0
    for current, own_reference in zip(log_p.view(5, 1, 1), log_q.view(5, 1, 1), strict=True):
        old = current.detach()
        expected += old.exp().item() * channel_loss(LogProbs(current, old, old, None, own_reference), 0, config).loss
    torch.testing.assert_close(expected, exact)
    torch.testing.assert_close(*(torch.autograd.grad(v, logits, retain_graph=True) for v in (expected, exact)))


def test_the_divergence_is_finite_far_from_the_reference():
    assert sampled_divergence(torch.tensor([-80.0, 80.0]), "js").isfinite().all()


def fired(errors):
    try:
        for reading in read_replay("text", errors.items(), GUARD_LIMITS["float32"]):
            reading.check()
    except Refused as refusal:
        return str(refusal)
    return None


def test_each_guard_names_itself_its_value_its_limit_and_the_worst_rollout():
    calm = torch.zeros(1000, 1)

    def with_spikes(count, size):
        return torch.cat([calm[count:], torch.full((count, 1), size)])

    assert fired({"a": calm, "b": with_spikes(5, 2e-3)}) is None
    assert fired({"a": calm, "b": with_spikes(1, -0.02)}) == (
        "check text_max: replay error 0.02 is over the limit 0.01; worst is b"
    )
    assert "text_mean" in fired({"a": calm, "b": calm[:3] + 3e-4})
    assert "text_p99" in fired({"a": calm, "b": with_spikes(40, 2e-3)})


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_statistic_that_is_not_a_number_fires(bad):
    errors = {"a": torch.zeros(200, 1), "b": torch.tensor([[bad]])}
    assert fired(errors).endswith("worst is b")
    for reading in read_replay("text", errors.items(), GUARD_LIMITS["bfloat16"])[:2]:
        with pytest.raises(Refused):
            reading.check()


@given(st.integers(1, 60), st.floats(0, 1))
def test_the_learning_rate_is_never_zero_and_reaches_its_peak(steps, warmup_share):
    config = config_for("m", steps=steps, warmup_share=warmup_share, lr=1.0)
    rates = [Optimizer({}, config, None).learning_rate(applied) for applied in range(steps)]
    assert min(rates) > 0
    assert max(rates) == pytest.approx(1.0)
