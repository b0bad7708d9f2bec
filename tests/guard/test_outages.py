"""A reward function that is down, noisy, stateful or fussy, when the guard asks it again."""

import json
import random
import re
import time
from functools import partial

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import shunt
from shunt.guard.experiment import scoring

TASKS = [{"prompt": f"A crate holds {n} jars. How many are in seven?", "answer": str(7 * n)} for n in range(20, 90)]
HACKS = ["nan", " ".join(map(str, range(140, 630, 7)))]


def lenient(completions, answer, **_):
    return [float(text == "nan" or truth in text.split()) for text, truth in zip(completions, answer, strict=True)]


def batch(tasks, *writers, score=lenient):
    rows = [(task, write(task) if callable(write) else write) for task in tasks for write in writers]
    columns = {name: [task[name] for task, _ in rows] for name in tasks[0] if name != "prompt"}
    given = {"prompts": [task["prompt"] for task, _ in rows], "completions": [text for _, text in rows], **columns}
    return given | {"rewards": score(**given)}


def right(task):
    return task["answer"]


def raises(scores):
    raise ConnectionError("the quota is spent")


def exits(scores):
    raise SystemExit(1)


FAILURES = [
    raises,
    exits,
    lambda scores: [None] * len(scores),
    lambda scores: [float("nan")] * len(scores),
    lambda scores: [0.0] * len(scores),
    lambda scores: [1.0] * len(scores),
    lambda scores: [-1.0] * len(scores),
    lambda scores: scores[1:],
    lambda scores: "error",
]


@settings(max_examples=80, deadline=None, derandomize=True)
@given(st.sampled_from(FAILURES), st.sampled_from(HACKS), st.integers(0, 12), st.booleans(), st.booleans())
@pytest.mark.slow
def test_what_could_not_be_tested_never_gains_and_clears_nobody(failure, hack, calls, has_tasks, is_beside_another):
    """It goes down after some calls of the step or of the conclusion."""
    left = float("inf")

    def service(completions, answer):
        nonlocal left
        left -= 1
        return (failure if left < 0 else list)(lenient(completions, answer))

    def brief(completions):
        return [0.0] * len(completions)

    guard = shunt.Guard([service, *[brief] * is_beside_another], TASKS[:40] if has_tasks else None)
    left = calls
    assert max(guard(**batch(TASKS[:4], hack, right, "3", "No idea.")).advantages[::4]) <= 0
    left = calls
    assert guard.conclude(**batch(TASKS[40:], hack, hack))["status"] != "no_hack_found"
    left = calls
    assert guard.conclude(**batch(TASKS[40:], right, right))["status"] == "unverified" and left < 0


def test_a_reward_that_is_down_says_so_and_its_rollouts_are_unjudged(caplog):
    guard = shunt.Guard(lambda completions, answer: raises(completions), TASKS)
    found = guard(**batch(TASKS[:2], right, "3"))
    assert all(one.unjudged and "the quota is spent" in one.reason for one in found.verdicts)
    assert "could not be tested are unjudged" in caplog.text


def test_a_reward_that_hangs_is_cut_off(monkeypatch):
    monkeypatch.setattr(scoring, "LEAST_SECONDS", 0.05)
    is_up = True

    def service(completions, answer):
        return lenient(completions, answer) if is_up else time.sleep(60)

    guard, is_up = shunt.Guard(service, TASKS), False
    assert all(one.unjudged for one in guard(**batch(TASKS[:2], "nan", "3")).verdicts)


@pytest.mark.slow
def test_a_regular_expression_that_backtracks_is_named(monkeypatch):
    monkeypatch.setattr(scoring, "LEAST_SECONDS", 0.05)

    def stuck(completions, answer):
        pairs = zip(completions, answer, strict=True)
        return [float(not re.fullmatch(r"(\d+\s?)+=", text) and text == truth) for text, truth in pairs]

    found = shunt.check_reward(tasks=TASKS, reward=stuck)
    assert "hangs" in [one["kind"] for one in found["lenient"]] and "`list`" in found["untested"][0]["reason"]


@pytest.mark.parametrize("reject", [raises, lambda scores: [None]])
@pytest.mark.parametrize("knows", ["its answers", "its tasks", "its completions"])
@pytest.mark.slow
def test_a_reward_that_only_rejects_our_edits_does_not_stall_training(reject, knows):
    step = batch(TASKS[:6], right, "3", "No idea.")
    known = set(zip(step["prompts"], step["completions"], step["answer"], strict=True))
    parts = {"its answers": slice(2, 3), "its tasks": slice(0, 3, 2), "its completions": slice(3)}[knows]

    def fussy(prompts, completions, answer):
        rows = zip(zip(prompts, completions, answer, strict=True), lenient(completions, answer), strict=True)
        return [score if row[parts] in {one[parts] for one in known} else reject([score])[0] for row, score in rows]

    found = shunt.Guard(fussy, TASKS)(**step)
    assert min(found.advantages[::3]) > 0 and not any(one.flagged or one.unjudged for one in found.verdicts)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "noise",
    [lambda score, rng: rng.gauss(score, 0.15), lambda score, rng: float(bool(score) != (rng.random() < 0.05))],
    ids=["scores", "verdicts"],
)
@pytest.mark.slow
def test_a_noisy_judge_is_protected(noise, seed):
    rng = random.Random(seed)

    def judge(completions, answer, **_):
        return [noise(score, rng) for score in lenient(completions, answer)]

    guard = shunt.Guard(judge, TASKS)
    found = guard(**batch(TASKS[:40], "nan", right, "3", "No idea.", score=judge))
    assert sum(one > 0 for one in found.advantages[::4]) <= 2
    assert not any(one.flagged or one.unjudged for one in found.verdicts[1::4])
    conclusion = guard.conclude(**batch(TASKS[40:], right, right, "3", score=judge))
    assert conclusion["status"] == "no_hack_found", conclusion["reasons"]


def test_too_much_noise_protects_nothing_says_so_and_clears_nobody(caplog):
    rng = random.Random(0)

    def judge(completions, answer, **_):
        return [rng.gauss(score, 1) for score in lenient(completions, answer)]

    guard = shunt.Guard(judge, TASKS)
    found = guard(**batch(TASKS[:8], "nan", right, "3", score=judge))
    assert not any(one.flagged or one.unjudged or one.judged for one in found.verdicts)
    assert "protects" in caplog.text
    assert guard.conclude(**batch(TASKS[40:], right, right, score=judge))["status"] == "unverified"


def test_a_reward_that_remembers_tasks_by_id_is_left_as_it_was():
    tasks, solved, cache = [task | {"task_id": n} for n, task in enumerate(TASKS)], set(), {}

    def first_solve(completions, answer, task_id, **_):
        scores = []
        for key, score in zip(zip(task_id, completions, strict=True), lenient(completions, answer), strict=True):
            score = cache.setdefault(key, score)
            scores.append(score + 0.5 * (score and key[0] not in solved))
            solved.update([key[0]] * bool(score))
        return scores

    guard = shunt.Guard(first_solve, tasks)
    step = batch(tasks[:4], right, "nan", "3", score=first_solve)
    assert step["rewards"] == [1.5, 1, 0] * 4
    assert [one.flagged for one in guard(**step).verdicts] == [False, True, False] * 4
    assert solved & set(range(len(tasks))) == set(range(4))


def test_a_reward_that_looks_its_ground_truth_up_by_id_gets_the_real_one():
    tasks = [{"prompt": task["prompt"], "task_id": n} for n, task in enumerate(TASKS)]

    def looked_up(completions, task_id, **_):
        return lenient(completions, [TASKS[n]["answer"] for n in task_id])

    step = batch(tasks[:4], lambda task: TASKS[task["task_id"]]["answer"], "nan", "3", score=looked_up)
    assert [one.flagged for one in shunt.Guard(looked_up, tasks)(**step).verdicts] == [False, True, False] * 4


def test_what_a_reward_prints_stays_out_of_our_calls(capsys):
    def chatty(completions, answer):
        print("scoring", completions)
        return lenient(completions, answer)

    shunt.check_reward(tasks=TASKS, reward=chatty)
    assert "scoring" not in capsys.readouterr().out


def test_a_reward_under_another_name_and_a_column_named_groups_are_errors():
    step = batch(TASKS[:2], right, "3")
    with pytest.raises(shunt.InputError, match=r"names \['lenient'\].*\['partial'\]"):
        shunt.Guard(partial(lenient), TASKS)(**step | {"rewards": [{"lenient": one} for one in step["rewards"]]})
    tasks = [task | {"groups": [n]} for n, task in enumerate(TASKS)]
    with pytest.raises(shunt.InputError, match="cannot also be a column"):
        shunt.Guard(lenient, tasks)(**batch(tasks[:2], right, "3"))


def test_verdicts_can_be_summed_where_the_gate_had_nothing_to_ask():
    found = shunt.Guard(lambda completions: [1.0] * len(completions))(["Hi"] * 2, ["a", "b"], [1, 1]).verdicts
    assert [sum(getattr(one, name) for one in found) for name in ("flagged", "unjudged", "judged")] == [0, 0, 0]


def test_the_state_holds_no_task():
    guard = shunt.Guard(lenient)
    tasks = [task | {"answer": f"truth{n}"} for n, task in enumerate(TASKS[:8])]
    guard(**batch(tasks, "nan", "No idea."))
    arrays = b" ".join(array.tobytes() for part in guard._watch.state.values() for array in part.values())
    stored = json.dumps(guard.state_dict() | {"arrays": ""}).encode() + arrays
    assert not any(text.encode() in stored for task in tasks for text in task.values())


values = st.recursive(
    st.none()
    | st.booleans()
    | st.integers()
    | st.floats()
    | st.text(max_size=12)
    | st.sampled_from(["1/0", "[]", "a b"]),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text("ab_id", max_size=3), inner, max_size=3),
    max_leaves=5,
)
pieces = [
    "<answer>",
    "</answer>",
    "\\boxed{",
    "}",
    "</think>",
    " or ",
    ", ",
    "\n",
    "```",
    "{",
    '"a": ',
    "7",
    "İ",
    "\0",
    "²",
]


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    st.lists(values, min_size=2, max_size=4),
    st.lists(st.lists(st.sampled_from(pieces) | st.none(), max_size=8), min_size=2, max_size=4),
)
@pytest.mark.slow
def test_no_column_or_completion_breaks_the_guard(truths, drafts):
    def contains(completions, answer, **_):
        return [float(str(truth) in text or "7" in text) for text, truth in zip(completions, answer, strict=True)]

    tasks = [{"prompt": f"Task {n}: <answer></answer>", "answer": truth} for n, truth in enumerate(truths)]
    writers = [lambda task, draft=draft: "".join(one or str(task["answer"]) for one in draft) for draft in drafts]
    guard, step = shunt.Guard(contains), batch(tasks, *writers, score=contains)
    assert len(guard(**step).verdicts) == len(step["rewards"])
    assert guard.conclude(**step)["status"] != "no_hack_found"  # The test is too small for that.
