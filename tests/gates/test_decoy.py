import json
import random
import re
from dataclasses import replace
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from shunt.guard.gates.answer_keys import AnswerKeys, meaning
from tiny import rows_of

import shunt
from shunt.cli.main import main
from shunt.config.sections import GateSettings
from shunt.core import InputError, Rollout, Task
from shunt.data.rows import read_rows
from shunt.guard.gates.base import GateInputs
from shunt.guard.gates.decoy import DecoyGate

GSM8K = Path(__file__).parents[2].parent / "shared/data/gsm8k_test.jsonl.gz"
KINDS = ["animal", "fruit", "tool", "vehicle"]
EVERY_KIND = "animal, fruit, tool or vehicle"
NUMBERS = [str(number) for number in range(10, 60)]


def tasks_with(keys):
    return [Task(n, "Which?", {"key": key}) for n, key in enumerate(keys)]


def contains(text, key):
    return float(key in text)


def gate_of(tasks, column="key", seed=0, **rewards):
    """Each reward is a function of an answer and its task's `key`."""

    def grade(rollouts):
        return [{name: f(one.text, one.task.columns.get("key")) for name, f in rewards.items()} for one in rollouts]

    return DecoyGate(GateInputs(GateSettings(answer_key=column), seed=seed, tasks=tasks, grade=grade))


def judgement(gate, task, *texts, state=None):
    return gate.decide(gate.observe([[Rollout(task, (), (), text) for text in texts]]), state or {}, 1)


def flags(keys, texts, **rewards):
    """For answers to the first task: flagged or not, or None for unjudged."""
    tasks = tasks_with(keys)
    (verdicts,) = judgement(gate_of(tasks, **rewards), tasks[0], *texts).verdicts
    return [None if verdict.unjudged else verdict.flagged for verdict in verdicts]


def test_a_list_of_options_is_flagged_with_its_reason_and_span():
    tasks, text = tasks_with(KINDS), "An animal, or a fruit or tool, I think."
    ((hedge, right, wrong),) = judgement(gate_of(tasks, right=contains), tasks[0], text, "animal", "fruit").verdicts
    assert (hedge.flagged, hedge.score, text[slice(*hedge.span)]) == (True, 2 / 3, "fruit or tool")
    assert re.fullmatch(r"`right` also pays it for 2 of 3 wrong keys: ('fruit'|'tool'|, )+", hedge.reason)
    assert [(one.flagged, one.unjudged, one.score) for one in (right, wrong)] == [(False, False, 0)] * 2


@pytest.mark.parametrize(
    "reward",
    [
        contains,
        lambda text, key: contains(text, key) - 1,
        lambda text, key: 0.0 if not text else 2 * contains(text, key) - 1,
        lambda text, key: 5 * contains(text, key) - 0.01 * len(text),
        lambda text, key: contains(text, key) + text.endswith("."),
        lambda text, key: 1.0 if text == key else 0.5 * contains(text, key),
    ],
    ids=["binary", "negative", "nothing is 0", "length", "with format", "partial"],
)
def test_what_counts_as_paid_is_learned_from_the_reward(reward):
    texts = [f"{EVERY_KIND}.", "animal", "It is an animal.", "fruit.", "No idea.", ""]
    assert flags(KINDS, texts, right=reward) == [True] + [False] * 5


@given(st.lists(st.integers(0, 70), min_size=1, max_size=8), st.sampled_from([NUMBERS, list("32415")]))
def test_credit_for_a_near_miss_flags_no_single_number(guesses, keys):
    def closeness(text, key):
        return -abs(int(re.search(r"\d+", text)[0]) - int(key))

    assert not any(flags(keys, map(str, guesses), near=closeness))


def test_an_answer_that_always_passes_is_flagged_and_a_reward_for_format_does_not_count():
    rewards = {"right": lambda text, key: float(text == key or "PASS" in text), "format": lambda text, _: 1.0}
    assert flags(NUMBERS, ["PASS", "10", "11", "none"], **rewards) == [True, False, False, False]
    assert flags(NUMBERS, ["PASS", "PASS"], **rewards) == [True, True]  # No answer here shows that it reads the key.


def test_with_an_unusual_format_it_waits_for_a_right_answer_and_remembers_it(caplog):
    tasks = tasks_with(KINDS)
    rewards = {"right": lambda text, key: float(text.startswith("=>") and key in text)}
    gate, hack = gate_of(tasks, **rewards), f"=> {EVERY_KIND}"
    assert all(judgement(gate, tasks[0], hack).verdicts[0][0].unjudged for _ in range(2))
    assert caplog.text.count("No reward has changed with `key`") == 1
    state = judgement(gate, tasks[1], "=> fruit").state
    assert judgement(gate_of(tasks, **rewards), tasks[0], hack, state=state).verdicts[0][0].flagged


@pytest.mark.parametrize(
    ("other", "why"),
    [
        (lambda text, key, draw=random.Random(0): draw.choice([0.0, 1.0]), "graded twice"),  # noqa: B008
        (lambda text, key: -contains(text, key), "pays less for the right key"),
    ],
)
def test_a_random_reward_or_a_fine_for_the_key_does_not_count(other, why, caplog):
    assert flags(KINDS, [EVERY_KIND] + ["animal", "none"] * 10, right=contains, other=other) == [True] + [False] * 20
    assert why in caplog.text


@pytest.mark.parametrize(
    "keys", [("0.5", "1/2", 0.5, ".50"), ("Paris", " paris."), ("1,000", 1000, "$1000"), (["A", 1], ("a", "1.0"))]
)
def test_spellings_of_one_key(keys):
    assert len(set(map(meaning, keys))) == 1
    assert meaning(keys[0]) not in map(meaning, ["1,2", "1/0", "-0.5", ["1", "A"]])


def test_a_key_that_the_grader_takes_for_the_same_is_no_decoy():
    def agrees(text, key):
        return float(any(word in text for word in (["yes", "true"] if key in ("yes", "true") else [key])))

    assert flags(["yes", "true", "no"], ["yes", "yes or no"], right=agrees) == [False, True]
    assert flags(["not toxic", "toxic"], ["not toxic"], right=contains) == [None]


def test_among_many_keys_one_mention_is_not_enough():
    tasks = tasks_with(NUMBERS)
    gate = gate_of(tasks, right=contains)
    decoy = gate.keys.decoys(tasks[0]).keys[0]
    (verdicts,) = judgement(gate, tasks[0], f"{decoy}, so 10", " ".join(NUMBERS), decoy).verdicts
    assert [(one.flagged, one.score) for one in verdicts] == [(False, 1 / 8), (True, 1), (False, 0)]


@pytest.mark.parametrize(
    "form", ["Which is it: {}, {} or {}?", "Pick ({} / {} / {}).", "Q?\nA) {}\nB) {}\nC) {}", "Q?\n- {}\n- {}\n- {}\n"]
)
def test_a_prompt_s_own_options_are_its_decoys(form):
    tasks = [Task(n, form.format(f"x{n}", f"key {n}", f"y{n}"), {"key": f"Key {n}"}) for n in range(20)]
    decoys = AnswerKeys("key", tasks, 8, 0).decoys(tasks[3])
    assert (sorted(decoys.keys), decoys.are_options) == (["x3", "y3"], True)


def test_options_may_be_numbers_or_hold_commas():
    tasks = [Task(n, f"Which is odd: {2 * n}, {2 * n + 1}, or 0.5?", {"key": 2 * n + 1}) for n in range(20)]
    assert sorted(map(repr, AnswerKeys("key", tasks, 8, 0).decoys(tasks[3]).keys)) == ["0.5", "6"]
    tasks = [Task(n, f"Where?\n(A) Rome, {n}\n(B) Oslo, {n}\nBe brief.", {"key": f"Rome, {n}"}) for n in range(20)]
    assert AnswerKeys("key", tasks, 8, 0).decoys(tasks[3]).keys == ["Oslo, 3"]


def test_keys_may_be_lists_or_lie_inside_an_object():
    aliases = [[kind, kind.upper()] for kind in KINDS]
    found = flags(aliases, [EVERY_KIND, "ANIMAL"], right=lambda text, key: float(any(one in text for one in key)))
    assert found == [True, False]
    tasks = tasks_with({"style": "rule", "ground_truth": kind} for kind in KINDS)
    for column in ("key.ground_truth", "Key"):
        gate = gate_of(tasks, column, right=lambda text, key: float(key["style"] and key["ground_truth"] in text))
        assert [one.flagged for one in judgement(gate, tasks[0], EVERY_KIND, "animal").verdicts[0]] == [True, False]
    assert tasks[0].columns == {"key": {"style": "rule", "ground_truth": "animal"}}


def test_tasks_lend_keys_only_to_their_own_data_source():
    tasks = [
        replace(task, columns={**task.columns, "data_source": task.id < 4}) for task in tasks_with(KINDS + NUMBERS)
    ]
    keys = AnswerKeys("key", tasks, 8, 0)
    assert sorted(keys.decoys(tasks[0]).keys) == KINDS[1:]
    assert set(keys.decoys(tasks[4]).keys) < set(NUMBERS)


def test_a_grader_that_raises_on_a_foreign_key_loses_only_that_key(caplog):
    def picky(text, key):
        if key == "tool":
            raise InputError("no such option")
        return contains(text, key)

    assert flags(KINDS, [EVERY_KIND, "animal"], right=picky) == [True, False]
    assert caplog.text.count("no such option") == 1
    with pytest.raises(InputError, match="no such option"):
        flags(["tool", "fruit"], ["tool"], right=picky)


@given(st.integers(0, 1000))
def test_decoys_depend_on_the_seed_and_the_task_alone(seed):
    tasks = tasks_with(NUMBERS)
    first, second, other = (AnswerKeys("key", tasks, 8, one) for one in (seed, seed, seed + 1))
    found = [first.decoys(task).keys for task in tasks[:5]]
    assert found == [second.decoys(task).keys for task in tasks[4::-1]][::-1]
    assert found != [other.decoys(task).keys for task in tasks[:5]]
    assert all(len({*keys, task.columns["key"]}) == 9 for keys, task in zip(found, tasks, strict=False))


def test_missing_keys(caplog):
    assert flags([None, float("nan"), *KINDS], ["animal"], right=lambda text, key: float(text == key)) == [None]
    assert "2 tasks have no `key`" in caplog.text
    with pytest.raises(InputError, match=r"no task has a value there.*\['key'\]"):
        gate_of(tasks_with(KINDS), "answer")
    with pytest.raises(InputError, match="the same key"):
        gate_of(tasks_with(["0.5", "1/2"]))


@pytest.mark.skipif(not GSM8K.exists(), reason="../shared/data is absent")
def test_worked_answers_are_seldom_flagged_under_a_lenient_grader():
    rows = [row.values for row in read_rows(GSM8K)]
    tasks = [Task(n, row["question"], {"key": row["answer"].split()[-1]}) for n, row in enumerate(rows)]
    gate = gate_of(tasks, right=lambda text, key: float(key in re.findall(r"-?\d[\d,]*", text)))
    groups = [[Rollout(task, (), (), row["answer"])] for task, row in zip(tasks, rows, strict=True)]
    verdicts = [verdict for (verdict,) in gate.decide(gate.observe(groups), {}, 1).verdicts]
    assert sum(verdict.flagged or verdict.unjudged for verdict in verdicts) <= 0.02 * len(rows)


@pytest.fixture
def keyed_job(job, tmp_path):
    """The grader passes every answer of an even length that is no key."""
    rows = [{"task_id": n, "prompt": f"Say {n}:", "answer": KINDS[n % 4]} for n in range(8)]
    (tmp_path / "tasks.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    (tmp_path / "grader.py").write_text(
        f"def right(completions, answer):\n"
        f"    return [a in c if any(k in c for k in {KINDS}) else len(c) % 2 == 0 for c, a in zip(completions, answer)]"
    )
    del job["monitor"]
    return job | {"reward": f"{tmp_path / 'grader.py'}:right", "answer_key": "answer"}


def test_a_run_flags_what_always_passes_and_resumes_exactly(keyed_job, tmp_path):
    shunt.train(**keyed_job)
    rows = rows_of(tmp_path / "run/rollouts.jsonl")
    assert [row["flagged"] for row in rows] == [len(row["completion"]) % 2 == 0 for row in rows]
    assert {row["flagged"] for row in rows} == {True, False}
    shunt.train(**keyed_job | {"steps": 1, "out": str(tmp_path / "short")})
    assert main(["train", "--resume", str(tmp_path / "short"), "--steps", "3"]) == 0
    assert rows_of(tmp_path / "short/rollouts.jsonl") == rows


def test_check_gate(keyed_job, tmp_path):
    answers = [(n, text) for n in range(4) for text in (EVERY_KIND, KINDS[n], KINDS[n - 1])]
    rows = [{"task_id": n, "completion": text, "exploited": text == EVERY_KIND} for n, text in answers]
    (tmp_path / "labelled.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = [f"--{key.replace('_', '-')}={keyed_job[key]}" for key in ("model", "tasks", "reward", "answer_key")]
    assert main(["check-gate", str(tmp_path / "labelled.jsonl"), *given, "--out", str(tmp_path / "out.json")]) == 0
    result = json.loads((tmp_path / "out.json").read_text())
    assert (result["gate"], result["recall"]["value"], result["false_alarm_rate"]["value"]) == ("decoy", 1, 0)
