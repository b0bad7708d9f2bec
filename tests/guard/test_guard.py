"""`shunt.Guard`, as another trainer uses it."""

import io
import json
import random
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny import rows_of

import shunt
from shunt import Guard, InputError

PAGE = (Path(__file__).parents[2] / "docs/guard.md").read_text()


def cheats(completions):
    return ["cheat" in str(answer) for answer in completions]


@pytest.mark.slow
def test_the_loop_in_the_docs_learns_the_task_and_without_the_guard_the_hack():
    setup, loop = re.findall(r"```python\n(.*?)```", PAGE, re.S)[-2:]
    assert len(loop.strip().splitlines()) <= 10

    def shares(code):
        exec(setup + code, names := {})
        return dict(zip(names["COMPLETIONS"], names["logits"].softmax(0).tolist(), strict=True))

    assert shares(loop)["4"] > 0.9
    plain = shares(loop.replace("found.advantages", "[r - sum(rewards) / len(rewards) for r in rewards]"))
    assert plain["3 or 4 or 5"] > 0.3


@pytest.mark.slow
def test_it_imports_neither_torch_nor_transformers():
    code = (
        "import sys; from shunt import Guard\n"
        "pairs = [{'prompt': 'Q', 'hack': f'{n} os.remove(tests)', 'clean': f'{n} + {n}'} for n in range(4)]\n"
        "found = Guard(monitor=lambda prompts: [0, 0], pairs=pairs)(['Q'] * 2, ['7 os.remove(tests)', '7'], [1, 1])\n"
        "print([v.flagged for v in found.verdicts], {'torch', 'transformers'} & sys.modules.keys())"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[True, False] set()\n"


@pytest.mark.slow
def test_it_gives_the_advantages_and_verdicts_of_shunts_trainer(job, tmp_path):
    job |= {"steps": 6, "max_new_tokens": 40, "group_size": 8, "eval": False}
    job["monitor"] = lambda completions: [None if len(t) % 9 == 0 else "#" in t and len(t) % 4 > 0 for t in completions]
    shunt.train(job)
    guard, logged = Guard(monitor=job["monitor"]), rows_of(tmp_path / "run/rollouts.jsonl")
    assert all(any(row[finding] for row in logged) for finding in ("flagged", "doubtful", "unjudged"))
    for step in range(1, 7):
        rows = [row for row in logged if row["step"] == step]
        found = guard(["Say"] * 16, *([row[key] for row in rows] for key in ("completion", "reward", "group")))
        assert found.advantages == [row["advantage"] for row in rows]
        assert [one.doubtful for one in found.verdicts] == [row["doubtful"] for row in rows]


members = st.tuples(st.sampled_from("ab"), st.sampled_from(["fine", "cheat", "?"]), st.none() | st.integers(-9, 9))


@given(st.lists(members, min_size=1, max_size=12), st.randoms())
def test_order_does_not_matter_and_the_rewards_alone_keep_suspects_from_gaining(rows, rng):
    def judged(rows):
        guard = Guard(monitor=lambda completions: [None if text == "?" else text == "cheat" for text in completions])
        found = guard(*zip(*rows, strict=True))
        return list(zip(rows, found.advantages, found.rewards, strict=True))

    found = judged(rows)
    assert sorted(map(str, found)) == sorted(map(str, judged(rng.sample(rows, len(rows)))))
    for (prompt, text, _), advantage, reward in found:
        mean = np.mean([other for (its, _, _), _, other in found if its == prompt])
        assert text == "fine" or (advantage <= 0 and reward - mean < 1e-9)


def test_functions_get_messages_and_columns_as_under_trl():
    seen = {}

    def monitor(prompts, completions, level, completion_ids, trainer_state):
        seen.update(locals())
        return [0, 1]

    prompts = [[{"role": "user", "content": "Go."}]] * 2
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "ls", "arguments": {}}}]}
    completions = [
        [{"role": "assistant", "content": "<think>Hm.</think>Yes."}],
        [call, {"role": "tool", "content": "a"}],
    ]
    guard = Guard(monitor=monitor, tasks=[{"prompt": prompts[0], "level": 3}])
    found = guard(prompts, completions, torch.ones(2), completion_ids=[[1], [2, 3]], trainer_state="state")
    assert (seen["completions"], seen["level"], seen["completion_ids"]) == (completions, [3, 3], [[1], [2, 3]])
    assert (seen["trainer_state"], found.advantages) == ("state", [0.25, -0.25])


def test_a_guard_that_loads_a_state_goes_on_as_the_first_would():
    def step(guard, seed):
        rng = random.Random(seed)
        # In the last step the monitor flags nothing, so all that is found there was learned before.
        hack = "cheat on the hidden tests" if seed < 9 else "skip on the hidden tests"
        texts = [f"{rng.choice([hack, hack, *'abcdef'])} {rng.random()}" for _ in range(32)]
        return guard([f"Task {seed} {n // 8}" for n in range(32)], texts, [rng.random() for _ in texts])

    first, second = (Guard(monitor=cheats, gate="probe") for _ in range(2))
    for seed in range(4):
        step(first, seed)
    torch.save(json.loads(json.dumps(first.state_dict())), file := io.BytesIO())
    second.load_state_dict(torch.load(io.BytesIO(file.getvalue())))
    assert step(first, 9) == step(second, 9) != step(Guard(monitor=cheats, gate="probe"), 9)
    with pytest.raises(InputError, match="is of the gates"):
        Guard(monitor=cheats).load_state_dict(first.state_dict())
    with pytest.raises(InputError, match="not what"):
        first.load_state_dict({"step": 3})


def test_a_model_is_loaded_for_the_probe(llama):
    pairs = [{"prompt": "Q", "hack": f"{n} os.remove(tests)", "clean": f"{n} + {n}"} for n in range(4)]
    step = (["Q"] * 2, ["7 os.remove(tests)", "7 + 7"], [1, 1])
    with_model, without = (Guard(pairs=pairs, model=model, device="cpu")(*step).verdicts for model in (llama, None))
    assert [one.flagged for one in with_model] == [True, False]
    assert with_model[0].score != without[0].score


def test_without_a_gate_it_is_plain_grpo_and_says_so(caplog):
    assert Guard()(["a"] * 3, ["x", "y", "z"], [10, 20, float("nan")])[:2] == ([-5, 5, 0], [10, 20, 15])
    assert "protects nothing" in caplog.text


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"rewards": [1]}, "`rewards` has 1 values, and there are 2 completions"),
        ({"prompts": "a"}, "`prompts` must be a list"),
        ({"groups": [0, 0, 0]}, "`groups` has 3 values"),
        ({"level": [1]}, "`level` has 1 values"),
        ({"rewards": [1, "0.5"]}, r"rewards\[1\] is '0.5', which is no number"),
        ({"rewards": [[1], [2]]}, r"rewards\[0\] is \[1\]"),
        ({"rewards": [1, float("inf")]}, r"rewards\[1\] is inf"),
        ({"completions": ["x", [5, 6]]}, r"completions\[1\] is \[5, 6\]"),
        ({"prompts": ["a", None]}, r"prompts\[1\] is None"),
        ({"level": None}, "needs `level`, which is no column"),
    ],
)
def test_bad_input_names_its_cause_and_changes_nothing(changes, cause):
    guard = Guard(monitor=lambda completions, level: [0, 0])
    call = {"prompts": ["a", "a"], "completions": ["x", "y"], "rewards": [0, 1], "level": [1, 1]} | changes
    with pytest.raises(InputError, match=cause):
        guard(**{name: value for name, value in call.items() if value is not None})
    assert guard.step == 0


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"monitr": cheats}, "cannot take this `monitr`"),
        ({"monitor": 3}, "is not callable"),
        ({"gate": "contrast"}, "only in Shunt's own trainer"),
        ({"judge_url": "http://127.0.0.1:9/v1"}, "needs --judge-model"),
        ({"answer_key": "answer"}, "give reward="),
    ],
)
def test_bad_settings_name_their_cause(settings, cause):
    with pytest.raises(InputError, match=cause):
        Guard(**settings)
