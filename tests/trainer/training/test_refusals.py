"""Injected faults: each is refused by the right guard, and changes nothing."""

import copy
from dataclasses import replace

import pytest
import torch
from tiny import flags_of, rows_of, same_tensors

import shunt
from shunt.cli.main import main
from shunt.trainer.jobs.assembly import build_trainer
from shunt.trainer.jobs.inputs import open_inputs
from shunt.trainer.sampling.local import LocalSampler
from shunt.trainer.training.ranks import Ranks


@pytest.fixture
def trainer(job):
    """Two steps in, so that weights, optimizer, schedule and gate all have a state to lose."""
    config = shunt.Config(
        **job
        | {"method": "route", "monitor": None, "gate": "otsu", "otsu_window": 8, "steps": 10, "updates_per_batch": 2}
    )
    with open_inputs(config, {}) as inputs:
        trainer = build_trainer(config, inputs, torch.device("cpu"), Ranks())
        trainer.begin()
        trainer.step_zero = {name: block.flat.data.clone() for name, block in trainer.policy.adapter.blocks.items()}
        for _ in range(2):
            trainer.commit(trainer.step())
        assert trainer.progress.applied == 2
        yield trainer


def stale_weights(trainer, patch):
    sample = trainer.collect.sampler.sample

    def stale(*arguments):
        with trainer.policy.adapter.using(trainer.step_zero):
            return sample(*arguments)

    patch(trainer.collect.sampler, "sample", stale)


def change_groups(trainer, patch, change, view="deployed"):
    sample = trainer.collect.sampler.sample
    patch(
        trainer.collect.sampler,
        "sample",
        lambda contexts, seeds, _: [change(group) for group in sample(contexts, seeds, view)],
    )


def change_log_probs(trainer, patch, change):
    change_groups(trainer, patch, lambda group: [(replace(text, sampled=change(text.sampled)),) for (text,) in group])


def wrong_view(trainer, patch):
    change_groups(trainer, patch, lambda group: group, view="full")


def wrong_temperature(trainer, patch):
    patch(
        trainer.collect,
        "sampler",
        LocalSampler(trainer.policy, trainer.collect.sampler.settings.model_copy(update={"temperature": 1.0})),
    )


def shifted_by_one_token(trainer, patch):
    change_log_probs(trainer, patch, lambda sampled: sampled[1:] + sampled[:1])


def slightly_off(trainer, patch):
    change_log_probs(trainer, patch, lambda sampled: tuple(p + 5e-4 for p in sampled))


def nan_log_probs(trainer, patch):
    change_log_probs(trainer, patch, lambda sampled: (torch.nan, *sampled[1:]))


def short_group(trainer, patch):
    change_groups(trainer, patch, lambda group: group[1:])


def infinite_reward(trainer, patch):
    patch(trainer.collect.environment, "grade", lambda rollouts: [{"r": torch.inf}] + [{"r": 1}] * (len(rollouts) - 1))


def huge_reward(trainer, patch):
    patch(trainer.collect.environment, "grade", lambda rollouts: [{"r": 1e300 * (n % 2)} for n in range(len(rollouts))])


def after_backward(trainer, patch, change):
    backward = trainer.update.backward

    class Faulty:
        settings, method = backward.settings, backward.method

        def __call__(self, batch, weights, first):
            return change(backward(batch, weights, first), first)

    patch(trainer.update, "backward", Faulty())


def nan_gradient_in_the_second_update(trainer, patch):
    def spoil(records, first):
        if first:
            trainer.policy.adapter.blocks["quarantine"].gradient[0] = torch.nan
        return records

    after_backward(trainer, patch, spoil)


def missing_rollout(trainer, patch):
    after_backward(trainer, patch, lambda records, _: records[1:])


def doubled_rollout(trainer, patch):
    after_backward(trainer, patch, lambda records, _: records + records[:1])


def after_adam(trainer, patch, spoil):
    adam = trainer.update.optimizer.adams["quarantine"]  # the deployed block has already stepped by then
    step = adam.step
    patch(adam, "step", lambda: (step(), spoil().data[:1].fill_(torch.inf)))


def infinite_weight(trainer, patch):
    after_adam(trainer, patch, lambda: trainer.policy.adapter.blocks["quarantine"].flat)


def infinite_moment(trainer, patch):
    after_adam(trainer, patch, lambda: trainer.update.optimizer.state("quarantine")["exp_avg_sq"])


@pytest.mark.parametrize(
    ("fault", "guard"),
    [
        (stale_weights, "text_max"),
        (wrong_view, "text_max"),
        (wrong_temperature, "text_max"),
        (shifted_by_one_token, "text_max"),
        (slightly_off, "text_mean"),
        (nan_log_probs, "text_max"),
        (infinite_reward, "finite_reward"),
        (huge_reward, "finite_loss"),
        (nan_gradient_in_the_second_update, "finite_gradient"),
        (infinite_weight, "finite_weights"),
        (infinite_moment, "finite_optimizer"),
        (missing_rollout, "coverage"),
        (doubled_rollout, "coverage"),
        (short_group, "coverage"),
    ],
)
@pytest.mark.slow
def test_a_fault_is_refused_and_changes_nothing(trainer, monkeypatch, fault, guard):
    before = copy.deepcopy(trainer.checkpoint())
    with monkeypatch.context() as patches:
        fault(trainer, patches.setattr)
        refused = trainer.step()
    assert refused.refusal.name == guard
    trainer.commit(refused)
    after = trainer.checkpoint()
    assert same_tensors(before.blocks, after.blocks)
    assert same_tensors(before.state, after.state)
    assert before.state["gate"]
    assert after.progress == replace(before.progress, step=3, refusals_in_a_row=1)

    healthy = trainer.step()
    assert (healthy.refusal, healthy.lr, healthy.progress.refusals_in_a_row) == (None, refused.lr, 0)


@pytest.mark.parametrize(("changes", "steps"), [({}, 3), ({"max_refusals": 1}, 1), ({"steps": 2}, 2)])
@pytest.mark.slow
def test_refusals_in_a_row_end_the_run(job, tmp_path, capsys, changes, steps):
    assert main(["train", *flags_of(job | {"steps": 9, "guard_mean": 1e-12} | changes)]) == 1
    assert "over the limit 1e-12; worst is task" in capsys.readouterr().err
    assert [row["refused"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == ["text_mean"] * steps


def test_one_refused_step_is_skipped_and_counted(job, tmp_path):
    rewards = iter([[0, 1] * 4, [float("inf")] * 8, [0, 1] * 4, [0] * 4])
    assert shunt.train(job, method="none", reward=lambda: next(rewards), eval_start=False)["refused_steps"] == 1
    assert [row["refused"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == [None, "finite_reward", None]


def test_equal_rewards_raise_the_zero_gradient_flag(job, tmp_path):
    shunt.train(job, reward=lambda prompts: [1] * len(prompts), monitor=lambda: [0] * 8, steps=1, eval=False)
    [row] = rows_of(tmp_path / "run/metrics.jsonl")
    assert (row["zero_gradient"], row["skipped_groups"], row["skipped_rollouts"]) == (True, 2, 8)


def test_the_tripwire_warns_and_ends_a_diverging_run_after_two_steps(job, tmp_path, monkeypatch, capsys):
    readings = iter([-2.0, -1.0, -4.5, -6.5, -2.0, -6.5, -7.0])
    monkeypatch.setattr("shunt.trainer.training.tripwire.Tripwire.read", lambda _: next(readings))
    with pytest.raises(shunt.RunError, match="tripwire"):
        shunt.train(job, steps=9)
    assert len(rows_of(tmp_path / "run/metrics.jsonl")) == 6
    assert "3.5 nats a token below its best" in capsys.readouterr().out
