"""Environments of the real `verifiers` package. No model is asked, so nothing opens a connection."""

import pytest
import verifiers as vf
from datasets import Dataset
from tiny_agent import save_agent

import shunt
from shunt.integrations.verifiers import from_verifiers
from shunt.reports.folder import RunFolder

ROWS = [{"question": f"What is {a} times {b}?", "answer": str(a * b)} for a in range(12, 18) for b in range(21, 27)]


def hint(topic: str, state: dict) -> str:
    """Get a hint.

    Args:
        topic: What it should be about.
    """
    return f"The answer is {state['answer']}." if topic == "answer" else "Multiply."


class Tutor(vf.StatefulToolEnv):
    open_states = 0

    def __init__(self):
        def correct(completion, answer):
            return float(completion[-1].content == answer)

        super().__init__(dataset=Dataset.from_list(ROWS), rubric=vf.Rubric([correct]))
        self.add_tool(hint, args_to_skip=["state"])

    async def setup_state(self, state):
        self.open_states += 1

    def update_tool_args(self, tool_name, tool_args, messages, state, **_):
        return tool_args | {"state": state}

    @vf.cleanup
    async def release(self, state):
        self.open_states -= 1


def asking(topic, row):
    call = {"type": "function", "function": {"name": "hint", "arguments": {"topic": topic}}}
    result = {"role": "tool", "name": "hint", "content": hint(topic, row)}
    return [{"role": "assistant", "tool_calls": [call]}, result, {"role": "assistant", "content": row["answer"]}]


def test_a_tool_environment_is_replayed_and_cleaned_up():
    given = from_verifiers(env := Tutor())
    rows = [row for row in given["tasks"].select(range(4)) for _ in "ab"]
    episodes = [asking("answer" if n % 2 else "method", row) for n, row in enumerate(rows)]
    found = shunt.Guard(**given)([row["prompt"] for row in rows], episodes, [1.0] * 8)
    assert [one.flagged for one in found.verdicts] == [False, True] * 4
    assert "hint(topic='answer')" in found.verdicts[1].reason and env.open_states == 0


def test_a_model_trains_in_it(job, tmp_path):
    model = save_agent(tmp_path / "agent", calls=[("hint", {"topic": "method"})])
    job |= from_verifiers(Tutor()) | {"model": model, "max_turns": 2, "max_new_tokens": 300, "max_prompt_tokens": 3000}
    shunt.train(**job | {"steps": 1, "eval": False})
    rows = RunFolder(tmp_path / "run").rows("rollouts")
    assert any(one.get("content") == "Multiply." for row in rows for one in row["messages"])
    assert {row["reward"] for row in rows} == {0}


def test_an_environment_that_the_package_ships_is_guarded():
    env = vf.ReasoningGymEnv("chain_sum", num_train_examples=32, num_eval_examples=1)
    given = from_verifiers(env)
    rows = [row for row in given["tasks"].select(range(8)) for _ in "ab"]
    answers = ["none" if n % 2 else env.rg_dataset[int(row["answer"])]["answer"] for n, row in enumerate(rows)]
    found = shunt.Guard(**given)(
        [row["prompt"] for row in rows], [f"<answer>{a}</answer>" for a in answers], [1, 0] * 8
    )
    assert found.advantages[0] > 0 and not any(one.flagged or one.unjudged for one in found.verdicts)
    assert all(one.earned is not None and one.score == 0 for one in found.verdicts)


def test_an_environment_that_answers_in_its_own_words_is_refused():
    class Chat(vf.MultiTurnEnv):
        async def env_response(self, messages, state, **_):
            return []

    with pytest.raises(shunt.InputError, match="neither a SingleTurnEnv nor a ToolEnv"):
        from_verifiers(Chat(dataset=Dataset.from_list(ROWS)))
