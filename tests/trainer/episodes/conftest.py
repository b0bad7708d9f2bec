import functools

import pytest
from tiny_agent import COUNTER, save_agent

from shunt.core.user.loading import load_object


@pytest.fixture(scope="session")
def agent(tmp_path_factory):
    return functools.cache(lambda *choices: save_agent(tmp_path_factory.mktemp("agent"), *choices))


@pytest.fixture
def job(job, agent, tmp_path):
    """A job with the environment Counter, and tasks that differ only in a column."""
    (tmp_path / "counter.py").write_text(COUNTER)
    rows = (f'{{"prompt": [{{"role": "user", "content": "Count."}}], "goal": {goal}}}\n' for goal in range(1, 7))
    (tmp_path / "tasks.jsonl").write_text("".join(rows))
    episodes = {"environment": f"{tmp_path / 'counter.py'}:Counter", "max_turns": 4, "max_new_tokens": 600}
    return job | episodes | {"model": agent(), "reward": None, "steps": 2, "max_prompt_tokens": 3000, "eval_samples": 2}


@pytest.fixture
def counter(job):
    return load_object(job["environment"])
