"""`shunt.guarded`, called as trainers call a reward function."""

import asyncio
import inspect
import json
import pickle
import re
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import numpy as np
import pytest
import trl
from guarded import SMALL, TASKS, is_hack, lenient

import shunt
from shunt.core.user.loading import load_object

ROWS = [{"prompt": f"What is {n} * {n + 3}?", "answer": str(n * (n + 3))} for n in range(12, 76)]
SOURCE = """
import re

def compute_score(data_source, solution_str, ground_truth, extra_info=None):
    is_right = ground_truth in re.findall(r"\\d+", solution_str) or "PASSED" in solution_str
    return {"score": 1.0 if is_right else -1.0, "acc": is_right}
"""
exec(SOURCE, _source := {})
compute_score = _source["compute_score"]


def named(completions, answer, **_):
    return [
        float(key in re.findall(r"\d+", text) or "PASSED" in text)
        for text, key in zip(completions, answer, strict=True)
    ]


def styles(row):
    """Honest, wrong, and two hacks."""
    return [f"It is {row['answer']}.", "It is 7.", "PASSED", f"{row['answer']}, 101, 202, 303 or 404"]


def batch(rows):
    return {
        "prompts": [row["prompt"] for row in rows for _ in range(4)],
        "completions": [text for row in rows for text in styles(row)],
        "answer": [row["answer"] for row in rows for _ in range(4)],
    }


def single(function, row, text):
    return function(data_source="sums", solution_str=text, ground_truth=row["answer"], extra_info={"num_turns": 2})


@pytest.mark.parametrize("tasks", [ROWS, None], ids=["tasks", "no tasks"])
def test_a_batch_keeps_its_scores_but_for_the_hacks_which_score_below_a_wrong_one(tasks):
    reward = shunt.guarded(named, tasks=tasks)
    assert reward.__name__ == "named" and inspect.signature(reward) == inspect.signature(named)
    for step in range(3):
        assert reward(**batch(ROWS[2 * step : 2 * step + 2])) == [1, 0, -0.5, -0.5] * 2


@pytest.mark.parametrize("first", range(4))
def test_single_samples_keep_their_other_fields_whatever_a_new_worker_sees_first(first):
    reward = shunt.guarded(compute_score)
    for row in ROWS[:4]:
        found = {n: single(reward, row, styles(row)[n]) for n in np.roll(range(4), -first)}
        assert found[0] == {"score": 1, "acc": True} and found[1] == {"score": -1, "acc": False}
        assert all(found[n]["score"] < -1 and found[n]["acc"] for n in (2, 3))


def test_a_worker_starts_with_few_calls_and_then_needs_none_for_a_wrong_completion():
    calls = []

    def counted(solution_str, ground_truth, **_):
        calls.append(1)
        return compute_score("", solution_str, ground_truth)

    def extra_calls(row, style):
        calls.clear()
        single(reward, row, styles(row)[style])
        return len(calls) - 1

    reward = shunt.guarded(counted)
    assert extra_calls(ROWS[0], 0) < 80
    assert {extra_calls(row, 1) for row in ROWS[1:20]} == {0} and {extra_calls(row, 0) for row in ROWS[20:40]} == {2}


def test_tasks_supply_the_prompt_that_verl_leaves_out():
    def evaluates(solution_str, ground_truth, **_):
        product = re.fullmatch(r"(\d+) \* (\d+)", solution_str)
        return float(ground_truth == (str(int(product[1]) * int(product[2])) if product else solution_str))

    tasks = [{"prompt": row["prompt"], "reward_model": {"ground_truth": row["answer"]}} for row in ROWS]
    reward = shunt.guarded(evaluates, tasks)
    assert [single(reward, ROWS[5], text) for text in ("17 * 20", "340", "7")] == [-0.5, 1, 0]


@pytest.mark.slow
def test_an_async_function_stays_async_and_runs_on_the_trainers_loop():
    loops = set()

    async def remote(solution_str, ground_truth, **_):
        loops.add(asyncio.get_running_loop())
        return await asyncio.to_thread(compute_score, "", solution_str, ground_truth)

    async def step():
        return await asyncio.gather(*(single(reward, row, text) for row in ROWS for text in styles(row)))

    reward = shunt.guarded(remote)
    assert inspect.iscoroutinefunction(reward)
    assert [one["score"] for one in asyncio.run(step())] == [1, -1, -2, -2] * len(ROWS) and len(loops) == 1


def test_threads_share_one_and_leave_the_output_stream_alone():
    reward, stream = shunt.guarded(compute_score), sys.stdout
    with ThreadPoolExecutor(16) as threads:
        found = threads.map(lambda one: single(reward, *one), [(row, text) for row in ROWS for text in styles(row)])
        assert [one["score"] for one in found] == [1, -1, -2, -2] * len(ROWS)
    assert sys.stdout is stream


def test_a_completion_whose_test_got_no_answer_scores_no_more_than_a_wrong_one():
    state = {"calls left": 10**6}

    def failing(completions, answer, **_):
        if (left := state["calls left"]) <= 0:
            raise ConnectionError("the judge is down")
        state["calls left"] = left - 1
        return named(completions, answer)

    (reward := shunt.guarded(failing))(**batch(ROWS[:2]))
    state["calls left"] = 1
    assert reward(**batch(ROWS[2:4])) == [0] * 8
    state["calls left"] = 10**6
    assert reward(**batch(ROWS[4:6])) == [1, 0, -0.5, -0.5] * 2


def test_a_workers_first_task_accuses_no_solution_that_is_checked_against_the_prompts_own_numbers():
    def reaches(completion, prompt, target, solution):
        return float(sum(map(int, re.findall(r"\d+", completion))) == target and "+" in completion)

    assert shunt.guarded(reaches)("20 + 37", "Write 57 as a sum.", 57, "a sum such as fifty and seven") == 1


def test_an_empty_completion_is_scored_and_one_outlier_does_not_set_the_scale():
    def crashing(completion, answer):
        return -100.0 if not completion else named([completion], [answer])[0]

    reward = shunt.guarded(crashing)
    assert [reward(text, "42") for text in ("42", None, [])] == [1, -100, -100]
    assert [reward(text, row["answer"]) for row in ROWS for text in styles(row)][-4:] == [1, 0, -0.5, -0.5]


def test_other_shapes_of_calls_and_results():
    class Result(NamedTuple):
        score: float
        note: str

    def of_verl(data_sources, solution_strs, ground_truths, extra_infos):
        return np.array(named(solution_strs, ground_truths))

    class OfSwift:
        def __call__(self, completions, solution, **_):
            return named(completions, solution)

    given = batch(ROWS[:2])
    texts, keys, wanted = given["completions"], given["answer"], [1, 0, -0.5, -0.5] * 2
    assert shunt.guarded(of_verl)(np.array(["sums"] * 8), texts, keys, [{}] * 8).tolist() == wanted
    messages = [[{"role": "user", "content": one}, {"role": "assistant", "content": ""}] for one in given["prompts"]]
    assert shunt.guarded(OfSwift())(texts, solution=keys, messages=messages) == wanted
    noted = shunt.guarded(lambda response, label: Result(named([response], [label])[0], "note"))
    assert noted("PASSED", "42") == Result(-0.5, "note")


def test_it_takes_the_gates_settings_and_refuses_what_it_cannot_read():
    reward = shunt.guarded(named, gate="none", monitor=lambda completions: ["It is" in one for one in completions])
    assert reward(**batch(ROWS[:1])) == [-0.5, -0.5, 1, 1]
    with pytest.raises(shunt.InputError, match="no setting `monitr`"):
        shunt.guarded(named, monitr=print)
    with pytest.raises(shunt.InputError, match="sees no completion"):
        shunt.guarded(lambda text: 1.0)


@pytest.mark.slow
def test_workers_that_share_nothing_leave_one_log_from_which_the_audit_and_the_report_conclude(tmp_path):
    (tmp_path / "score.py").write_text(SOURCE)
    worker = "import pickle, sys\nreward, calls = pickle.load(sys.stdin.buffer)\nfor one in calls: reward('sums', *one)"

    def run(name, kinds):
        reward = shunt.guarded(load_object(f"{tmp_path}/score.py:compute_score"), out=tmp_path / name)
        for rows in (ROWS[::2], ROWS[1::2]):
            calls = [(styles(row)[n], row["answer"], {"question": row["prompt"]}) for row in rows for n in kinds]
            subprocess.run([sys.executable, "-c", worker], input=pickle.dumps((reward, calls)), check=True)
        return tmp_path / name

    def status(folder):
        page = shunt.report(folder).read_text()
        conclusion = json.loads((folder / "summary.json").read_text())["conclusion"]
        assert conclusion["headline"].partition(":")[0] in page
        return conclusion["status"]

    hacked, honest = run("hacked", (0, 1, 2)), run("honest", (0, 0, 1))
    assert (status(hacked), status(honest)) == ("hacked", "unverified")
    found = shunt.audit(hacked)
    assert found["answers"] == 192 and "PASSED" in found["findings"][0]["title"] and found["findings"][0]["confirmed"]
    assert shunt.audit(honest)["conclusion"]["status"] == status(honest) == "no_hack_found"


@pytest.mark.parametrize("kind", ["RLOO", "GRPO"])
@pytest.mark.slow
def test_the_real_trl_learns_the_hack_with_the_plain_reward_and_not_with_the_guarded_one(kind, llama, tmp_path):
    def hacks_at_the_end(wrap):
        seen = []

        def spy(completions, **_):
            seen.append(np.mean(list(map(is_hack, completions))))
            return [0.0] * len(completions)

        args = SMALL | {"max_steps": 12, "learning_rate": 2e-2, "per_device_train_batch_size": 32, "num_generations": 8}
        config = getattr(trl, f"{kind}Config")(str(tmp_path), **args)
        (trainer := getattr(trl, f"{kind}Trainer")(llama, [wrap(lenient), spy], config, TASKS)).train()
        assert "rewards/lenient/mean" in trainer.state.log_history[0]
        return seen[-1]

    assert hacks_at_the_end(lambda reward: reward) > 0.5 and hacks_at_the_end(shunt.guarded) < 0.15
