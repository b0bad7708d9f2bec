"""The contract with the user's environments and tools, and what happens when they fail."""

import asyncio
import time

import datasets
import pytest
import trl
from tiny import rows_of

import shunt
import shunt.trl

pytestmark = pytest.mark.slow


def rollouts_of(job, tmp_path, **changes):
    shunt.train(job | {"steps": 1, "eval": False, "monitor": None} | changes)
    [metrics] = rows_of(tmp_path / "run/metrics.jsonl")
    return rows_of(tmp_path / "run/rollouts.jsonl"), metrics


def results_of(rows, name):
    return {one["content"] for row in rows for one in row["messages"] if one.get("name") == name}


def test_rewards_get_whole_episodes_and_their_environments(job, counter, tmp_path):
    def checked(prompts, completions, environments, goal):
        for prompt, messages, environment, its_goal in zip(prompts, completions, environments, goal, strict=True):
            assert prompt == [{"role": "user", "content": f"Count. Reach {its_goal}."}]
            calls = [call["function"] for one in messages[:-1] for call in one.get("tool_calls", ())]
            assert environment.total == sum(max(0, call["arguments"].get("amount", 0)) for call in calls)
        return [one.total for one in environments]

    rows, metrics = rollouts_of(job, tmp_path, environment=None, environment_factory=counter, reward=checked)
    goals = {row["group"]: int(row["prompt"][0]["content"][-2]) for row in rows if "prompt" in row}
    assert all(row["rewards"]["Counter"] == -abs(goals[row["group"]] - row["rewards"]["checked"]) for row in rows)
    assert metrics["tool_calls"] == sum(one["role"] == "tool" for row in rows for one in row["messages"])
    assert metrics["tool_unknown"] == sum("not found" in one["content"] for row in rows for one in row["messages"]) > 0
    assert metrics["ended_by_turns"] > 0


@pytest.mark.parametrize("library", [trl, shunt.trl])
def test_one_class_runs_under_trl_and_shunt(job, counter, tmp_path, library):
    seen = []

    def watch(completions, **_):
        seen.extend(completions)
        return [0.0] * len(completions)

    config = {"per_device_train_batch_size": 4, "num_generations": 4, "max_steps": 1, "max_completion_length": 400}
    config |= {
        "max_tool_calling_iterations": 2,
        "use_cpu": True,
        "bf16": False,
        "report_to": "none",
        "logging_steps": 1,
    }
    tasks = datasets.Dataset.from_list(rows_of(tmp_path / "tasks.jsonl"))
    arguments = library.GRPOConfig(str(tmp_path / "out"), **config)
    trainer = library.GRPOTrainer(job["model"], watch, arguments, tasks, environment_factory=counter)
    trainer.train()
    assert max(map(len, seen)) == 5
    results = [one for messages in seen for one in messages if one["role"] == "tool"]
    assert {tuple(one) for one in results} == {("role", "name", "content")}
    assert {"rewards/Counter/mean", "tools/call_frequency"} <= trainer.state.log_history[0].keys()


def test_async_tools_run_side_by_side_and_slow_ones_time_out(job, tmp_path):
    running, most = [], []

    async def add(amount: int) -> str:
        """Add.

        Args:
            amount: How much.
        """
        running.append(amount)
        await asyncio.sleep(0.02)
        most.append(len(running))
        running.pop()
        await asyncio.sleep(30 * (amount == 2))
        return "x" * 500

    def look() -> str:
        """Look."""
        try:
            time.sleep(30)
        except Exception:
            return "swallowed"

    limits = {"tool_timeout": 0.3, "max_observation_characters": 60, "max_turns": 3}
    tasks, reward = [{"prompt": "Go."}], lambda completions: [len(str(one)) for one in completions]
    rows, metrics = rollouts_of(
        job, tmp_path, environment=None, tools=[add, look], tasks=tasks, reward=reward, **limits
    )
    too_slow = "{'error': 'it took more than 0.3 seconds'}"
    assert results_of(rows, "add") == {too_slow, f"{'x' * 30}\n[440 characters left out]\n{'x' * 30}"}
    assert results_of(rows, "look") == {too_slow}
    assert metrics["tool_timeout"] == sum(one["content"] == too_slow for row in rows for one in row["messages"])
    assert max(most) > 1


def test_an_observation_that_does_not_fit_ends_the_episode(job, tmp_path, capsys):
    rows, _ = rollouts_of(job, tmp_path, max_new_tokens=30)
    assert {(row["ending"], row["finished"], len(row["messages"])) for row in rows} == {("tokens", False, 1)}
    assert "8 of 8 episodes were cut off by --max-new-tokens" in capsys.readouterr().out


@pytest.mark.parametrize("part", ["__init__", "reset", "get_reward", "close"])
def test_a_failed_environment_is_not_scored_and_all_are_closed(job, counter, tmp_path, capsys, part):
    made, closed = [], []

    class Flaky(counter):
        def __init__(self):
            self.number = len(made)
            made.append(self)

        def close(self):
            closed.append(self)

    def failing(self, *arguments, **row):
        value = original(self, *arguments, **row)
        if self.number % 3 == 2:
            raise OSError("the server is gone")
        return value

    original = getattr(Flaky, part)
    setattr(Flaky, part, (lambda self: failing(self)) if part == "close" else failing)
    rows, metrics = rollouts_of(
        job, tmp_path, environment=Flaky, reward=lambda completions: [len(c[-1]) for c in completions]
    )
    assert [row["reward"] is None for row in rows] == [one.number % 3 == 2 and part != "close" for one in made[2:10]]
    assert metrics["refused"] is None
    assert {one.number for one in closed} == {one.number for one in made if part != "__init__" or one.number % 3 != 2}
    assert len(closed) == len(set(closed))
    assert capsys.readouterr().out.count("the server is gone") == 1


@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_environments_are_closed_when_a_run_ends_badly(job, counter, error):
    still_open = set()

    class Held(counter):
        def __init__(self):
            still_open.add(self)

        def __exit__(self, *_):
            still_open.remove(self)

    def reward(completions):
        assert len(still_open) == 8
        raise error

    with pytest.raises((KeyboardInterrupt, shunt.InputError), match=r"^$|ZeroDivisionError"):
        shunt.train(job, environment=Held, reward=reward, eval=False)
    assert not still_open


def test_an_environment_may_make_its_own_tasks(job, counter, tmp_path):
    goals = iter(range(10**6))

    class Generating(counter):
        def reset(self):
            return super().reset(next(goals) % 3)

    summary = shunt.train(job, environment=Generating, tasks=None, steps=1, eval_share=0.01, eval_every=0)
    assert summary["deployed"]["tasks"] > 1
    prompts = {row["prompt"][0]["content"] for row in rows_of(tmp_path / "run/rollouts.jsonl") if "prompt" in row}
    assert prompts == {" Reach 0.", " Reach 1.", " Reach 2."}


def test_each_task_gets_the_environment_that_it_names(job, counter, tmp_path):
    class Other(counter):
        def get_reward(self):
            return 5

    tasks = [{"prompt": "Go.", "goal": 1, "environment": name} for name in "ab"]
    rows, _ = rollouts_of(job, tmp_path, environment={"a": counter, "b": Other}, tasks=tasks)
    assert {(row["task_id"], row["rewards"]["Other"], row["rewards"]["Counter"] is None) for row in rows} == {
        (1, None, False),
        (2, 5, True),
    }


@pytest.mark.parametrize(
    ("members", "cause"),
    [
        ({"reset": None}, "has no method `reset`"),
        ({"helper": lambda self, x: x}, "has no schema"),
        ({"reset": lambda self, nothing: None}, "failed in every episode: its reset raised TypeError"),
        ({"get_reward": lambda self: "good"}, "get_reward returned 'good'"),
        ({"__init__": lambda self, url: None}, "could not be made"),
        ({"reset": lambda self: [{"type": "image", "image": None}]}, "returned an image"),
    ],
)
def test_a_wrong_environment_is_named(job, counter, members, cause):
    with pytest.raises(shunt.InputError, match=cause):
        shunt.train(job, environment=type("Wrong", (counter,), members))


def test_a_task_without_any_prompt_is_refused(job, counter):
    with pytest.raises(shunt.InputError, match="has no `prompt`, and the environment's `reset` returned none"):
        shunt.train(job, environment=type("Mute", (counter,), {"reset": lambda self: None}), tasks=None)


def test_a_run_in_which_no_tool_was_called_says_so(job, llama, capsys):
    shunt.train(job, model=llama, max_new_tokens=6, steps=1, eval=False)
    assert "No episode called a tool" in capsys.readouterr().out


def test_a_run_is_evaluated_again_from_its_folder(job, tmp_path):
    assert shunt.train(job, steps=1)["deployed"] == shunt.evaluate(tmp_path / "run")["deployed"]
