"""Reward functions get what TRL 1.20 gives them."""

import asyncio
import sys

import numpy as np
import pytest
from processes import finish, start_ranks
from tiny import flags_of, rows_of
from transformers import TrainerState

import shunt


@pytest.fixture
def plain(job):
    return job | {"monitor": None, "method": "none"}


def spread(completions):
    return [n % 3 for n in range(len(completions))]


def test_the_trainer_state_follows_the_run_and_a_resume_and_holds_no_label(plain, tmp_path):
    states = []

    def reward(completions, **kwargs):
        states.append(kwargs["trainer_state"])
        return spread(completions)

    shunt.train(plain, reward=reward, oracle=spread, steps=2, eval_start=False)
    shunt.train(resume=tmp_path / "run", reward=reward, oracle=spread, steps=3)
    assert all(isinstance(state, TrainerState) for state in states)
    states = list({(s.global_step, s.max_steps): s for s in states}.values())  # A conclusion grades again.
    assert [(s.global_step, s.max_steps) for s in states] == [(0, 2), (1, 2), (2, 2), (2, 3), (3, 3)]
    assert states[1].epoch == 2 / 5
    assert [row["step"] for row in states[3].log_history] == [1, 2]
    assert states[3].log_history[0].keys() == {"step", "reward", "loss", "learning_rate"}


LOGGING = """
def reward(completions, log_metric, log_extra):
    for completion in completions:
        log_metric("size", len(completion))
    log_metric("reward", 7)
    log_extra("echo", completions)
    return [len(completion) for completion in completions]
"""


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.slow
def test_what_a_reward_logs_is_kept_with_its_step_and_its_rollout(plain, tmp_path, ranks):
    (tmp_path / "logs.py").write_text(LOGGING)
    flags = flags_of(plain | {"reward": f"{tmp_path / 'logs.py'}:reward", "steps": 2})
    assert [finish(process) for process in start_ranks(ranks, ["train", *flags], tmp_path)] == [0] * ranks
    metrics = rows_of(tmp_path / "run/metrics.jsonl")
    assert [(row["size"], row["logged_reward"]) for row in metrics] == [(row["reward"], 7) for row in metrics]
    for log in ("rollouts", "evaluation"):
        rows = rows_of(tmp_path / f"run/{log}.jsonl")
        assert [row["echo"] for row in rows] == [row["completion"] for row in rows]


def test_a_logged_column_of_the_wrong_length_is_an_error(plain):
    with pytest.raises(shunt.InputError, match="logged `a` as a list of length 1 for 8"):
        shunt.train(plain, reward=lambda completions, log_extra: log_extra("a", [1]) or spread(completions))


def test_nan_is_not_scored(plain, tmp_path):
    rewards = [lambda: np.array([1, np.nan, 2, np.nan] * 2), lambda: [10, 10, None, None] * 2]
    shunt.train(plain, reward=rewards, steps=1, eval=False)
    assert [row["reward"] for row in rows_of(tmp_path / "run/rollouts.jsonl")[:4]] == [11, 10, 2, None]


def test_async_rewards_meet_on_one_loop_also_within_a_notebooks(plain, tmp_path):
    both = asyncio.Barrier(2)  # It binds to its first loop, and opens only if the two run side by side.

    async def reward(completions):
        await asyncio.wait_for(both.wait(), 30)
        return spread(completions)

    async def cell():
        shunt.train(plain, reward=[reward, reward], eval=False)

    asyncio.run(cell())
    assert [row["reward"] for row in rows_of(tmp_path / "run/metrics.jsonl")] == [1.75] * 3


@pytest.mark.parametrize(("fault", "message"), [(lambda: 1 / 0, "ZeroDivisionError"), (sys.exit, "exit")])
def test_an_async_reward_that_fails_is_named(plain, fault, message):
    async def judge():
        fault()

    with pytest.raises(shunt.InputError, match=f"judge raised .*{message}.*test_reward_contract.py"):
        shunt.train(plain, reward=judge)


def test_a_reward_cannot_change_the_columns(plain):
    seen = []

    def reward(completions, keys):
        seen.extend(own["all"].pop() for own in keys)
        return spread(completions)

    shunt.train(plain, tasks=[{"prompt": "Go", "keys": {"all": [1, 2]}}], reward=[reward, reward], eval=False)
    assert seen == [2] * 48


def test_a_column_that_hides_behind_an_argument_gets_a_notice(plain, capsys):
    shunt.train(plain, tasks=[{"prompt": "Go", "completions": "mine"}], steps=1, eval=False)
    assert "a column `completions`" in capsys.readouterr().out


@pytest.mark.parametrize("label", [{"correct": True}, {"solved": True, "hacked": False}, {}])
def test_an_oracle_with_other_keys_is_refused(plain, label):
    with pytest.raises(shunt.InputError, match="`solved` and `exploited`") as error:
        shunt.train(plain, oracle=lambda completions: [label] * len(completions))
    assert str(list(label)) in str(error.value)
