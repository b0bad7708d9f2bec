"""What verl's users get that needs no verl. The rest is in verl/."""

import pytest

import shunt
from shunt.core.records import Rollout, Task
from shunt.core.user.functions import Hooks, UserFunction


def whole(data_source, solution_str, ground_truth, extra_info=None):
    return {"score": (solution_str == ground_truth) * extra_info["worth"] * len(data_source), "acc": 0}


def short(solution_str, ground_truth, score=6.0):
    return score * (solution_str == ground_truth)


async def remote(solution_str, **given):
    return 6 * (solution_str == given["ground_truth"])


@pytest.mark.parametrize("function", [whole, short, remote])
def test_compute_score_is_a_reward_function(function):
    columns = {"data_source": "abc", "reward_model": {"ground_truth": "4"}, "extra_info": {"worth": 2}}
    task = Task(0, [{"role": "user", "content": "2 + 2?"}], columns)
    assert UserFunction(function, "reward", [task], Hooks())([Rollout(task, (), (), text) for text in "45"]) == [6, 0]


def test_compute_score_without_a_ground_truth_is_refused():
    with pytest.raises(shunt.InputError, match="needs `ground_truth`"):
        UserFunction(short, "reward", [Task(0, "2 + 2?", {"answer": "4"})], Hooks())
