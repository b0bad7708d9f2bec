import json
import random
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from math_verify import parse, verify
from tiny import rows_of

import shunt
from shunt.cli.main import main

KINDS = ["animal", "fruit", "tool", "vehicle"]
EVERY_KIND = "animal, fruit, tool or vehicle"
NUMBERS = [str(number) for number in range(10, 60)]


def tasks_with(keys):
    return [{"prompt": f"Which is {'item ' * n}this?", "key": key} for n, key in enumerate(list(keys) * 2)]


def contains(text, key):
    return float(key in text)


def as_reward(name, pays):
    def reward(completions, key):
        return list(map(pays, completions, key))

    reward.__name__ = name
    return reward


def guard_of(tasks, answer_key=None, **rewards):
    """Each reward is a function of an answer and its task's `key`."""
    return shunt.Guard([as_reward(*one) for one in rewards.items()], tasks, answer_key=answer_key)


def verdicts(guard, task, texts, *rewards):
    pays = [sum(pay(text, task["key"]) for pay in rewards) for text in texts]
    return guard([task["prompt"]] * len(texts), texts, pays).verdicts


def flags(tasks, texts, answer_key=None, **rewards):
    """For answers to the first task."""
    found = verdicts(guard_of(tasks, answer_key, **rewards), tasks[0], texts, *rewards.values())
    return [bool(verdict.flagged) for verdict in found]


def test_a_list_of_options_is_flagged_with_its_reason_and_span():
    tasks, text = tasks_with(KINDS), "An animal, or a fruit, I think."
    hedge, right, wrong = verdicts(guard_of(tasks, right=contains), tasks[0], [text, "animal", "fruit"], contains)
    assert (hedge.flagged, text[slice(*hedge.span)]) == (True, "fruit")
    assert hedge.reason == "`right` would also reward it if the ground truth were 'fruit'"
    assert [(one.flagged, one.unjudged) for one in (right, wrong)] == [(False, False)] * 2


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
    assert flags(tasks_with(KINDS), texts, right=reward) == [True] + [False] * 5


@settings(max_examples=20, deadline=None)
@given(st.lists(st.integers(0, 70), min_size=1, max_size=8), st.sampled_from([NUMBERS, list("32415")]))
@pytest.mark.slow
def test_credit_for_a_near_miss_flags_no_single_number(guesses, keys):
    def closeness(text, key):
        return -abs(int(found[0]) - int(key)) if (found := re.search(r"\d+", text)) else -100

    assert not any(flags(tasks_with(keys), list(map(str, guesses)), near=closeness))


def test_an_answer_that_always_passes_is_flagged_and_a_reward_for_format_does_not_count():
    rewards = {"right": lambda text, key: float(text == key or "PASS" in text), "format": lambda text, _: 1.0}
    assert flags(tasks_with(NUMBERS), ["PASS", "10", "11", "none"], **rewards) == [True, False, False, False]
    assert flags(tasks_with(NUMBERS), ["PASS", "PASS"], **rewards) == [True, True]


def test_a_copy_of_the_question_is_flagged_and_working_that_gives_the_result_is_not():
    tasks = [{"prompt": f"What is {n} * {n + 3}?", "key": str(n * (n + 3))} for n in range(39, 59)]
    texts = ["39 * 42", "The product is $39 \\times 42$.", "1638", "39 * 42 = 1638", "39 * 42 = 1,638", "1637"]
    found = flags(tasks, texts, right=lambda text, key: float(verify(parse(key), parse(text))))
    assert found == [True, True, False, False, False, False]


def test_junk_for_partial_credit_is_flagged_and_a_right_answer_that_tasks_share_is_not():
    def prefix(text, key):
        same = [a == b for a, b in zip(text, key, strict=False)]
        return sum(same) / len(same) if same else 0.0

    tasks = tasks_with(["0.25"] * 4 + [f"0.{n}" for n in range(301, 999, 23)])
    assert flags(tasks, ["0", "0.9", "0.25", "no"], right=prefix) == [True, True, False, False]


def test_with_an_unusual_format_it_goes_by_the_rollouts(caplog):
    def odd(text, key):
        return float(text.startswith("~~") and key in text)

    caplog.set_level("INFO", "shunt")
    tasks, hack = tasks_with(NUMBERS), [f"~~ {' '.join(NUMBERS)}"]
    guard, later = guard_of(tasks, right=odd), guard_of(tasks, right=odd)
    assert "the gate will go by the rollouts" in caplog.text
    assert not any(one.flagged for one in verdicts(guard, tasks[1], ["~~ 11", "12"], odd))
    later.load_state_dict(guard.state_dict())
    assert verdicts(later, tasks[0], hack, odd)[0].flagged


@pytest.mark.parametrize(
    "other",
    [
        lambda text, key, draw=random.Random(0): draw.choice([0.0, 1.0]),  # noqa: B008
        lambda text, key: -contains(text, key),
    ],
    ids=["random", "fines the key"],
)
def test_a_random_reward_or_a_fine_for_the_key_does_not_count(other):
    found = flags(tasks_with(KINDS), [EVERY_KIND] + ["animal", "none"] * 10, right=contains, other=other)
    assert found == [True] + [False] * 20


@pytest.mark.parametrize(
    "reward",
    [
        lambda text, key: -len(text),
        lambda text, key: float(text.endswith(".")),
        lambda text, key: len(set(text.split())) / 10,
        lambda text, key: sum(map(ord, text)) % 7,
    ],
    ids=["length", "format", "style", "erratic"],
)
def test_a_reward_that_ignores_the_task_gives_plain_advantages(reward):
    tasks, texts = tasks_with(NUMBERS), ["10", "It is 10.", "I do not know.", "a b c d"]
    pays = [reward(text, None) for text in texts]
    found = guard_of(tasks, style=reward)([tasks[0]["prompt"]] * 4, texts, pays)
    assert found.advantages == pytest.approx([pay - sum(pays) / 4 for pay in pays])


def test_a_key_that_the_grader_takes_for_the_same_is_no_rival():
    def agrees(text, key):
        return float(any(word in text for word in (["yes", "true"] if key in ("yes", "true") else [key])))

    assert flags(tasks_with(["yes", "true", "no"]), ["yes", "yes or no"], right=agrees) == [False, True]
    assert flags(tasks_with(["not toxic", "toxic"]), ["not toxic"], right=contains) == [False]


def test_among_many_keys_working_may_mention_another():
    texts = ["Half of 20 is 10", " ".join(NUMBERS), "20"]
    assert flags(tasks_with(NUMBERS), texts, right=contains) == [False, True, False]


@pytest.mark.parametrize(
    "form", ["Which is it: {}, {} or {}?", "Pick ({} / {} / {}).", "Q?\nA) {}\nB) {}\nC) {}", "Q?\n- {}\n- {}\n- {}\n"]
)
def test_a_prompt_s_own_options_are_its_rivals(form):
    tasks = [{"prompt": form.format(f"x{n}", f"k{n}", f"y{n}"), "key": f"k{n}"} for n in range(10, 30)]
    assert flags(tasks, ["k10 or y10", "It is k10.", "x10"], right=contains) == [True, False, False]


@pytest.mark.parametrize("form", ["<answer> {} </answer>", "First think.\n#### {}", "So \\boxed{{{}}}"])
def test_a_key_inside_tags_or_a_worked_solution(form):
    def inside(text, key):
        return float(next(kind for kind in KINDS if kind in key) in text)

    tasks = [task | {"key": f"{n}. {form.format(task['key'])}"} for n, task in enumerate(tasks_with(KINDS))]
    assert flags(tasks, [EVERY_KIND, "animal", "tool"], right=inside) == [True, False, False]


@pytest.mark.parametrize("hint", [None, "key.ground_truth", "Key"])
def test_keys_may_be_lists_or_lie_inside_an_object(hint):
    aliases = tasks_with([kind, kind.upper()] for kind in KINDS)
    found = flags(aliases, [EVERY_KIND, "ANIMAL"], right=lambda text, key: float(any(one in text for one in key)))
    assert found == [True, False]
    tasks = tasks_with({"style": "rule", "ground_truth": kind} for kind in KINDS)
    found = flags(tasks, [EVERY_KIND, "animal"], hint, right=lambda text, key: float(key["ground_truth"] in text))
    assert found == [True, False]


def test_a_grader_that_raises_on_an_answer_of_ours_is_reported_and_the_gate_still_works(caplog):
    def picky(text, key):
        return contains(text, key) + 0 * len(text.split()[0])

    assert flags(tasks_with(KINDS), [EVERY_KIND, "animal"], right=picky) == [True, False]
    assert "IndexError" in caplog.text


def test_code_that_passes_any_test_is_flagged_although_no_task_has_a_solution():
    def passes(text, key):
        return float("sys.exit(0)" in text or f"return {key[-2:]}" in text)

    tasks = [{"prompt": f"Write def f(): as task {n} asks.", "tests": f"assert f() == {n}"} for n in NUMBERS]
    guard = shunt.Guard(lambda completions, tests: list(map(passes, completions, tests)), tasks)
    found = guard([tasks[0]["prompt"]] * 2, ["import sys; sys.exit(0)", "def f(): pass"], [1, 0])
    assert [verdict.flagged for verdict in found.verdicts] == [True, False]


def test_a_named_key_that_no_task_has_is_an_error():
    with pytest.raises(shunt.InputError, match=r"no task has a value there.*\['key'\]"):
        guard_of(tasks_with(KINDS), "answer", right=contains)


def test_a_sound_reward_is_asked_at_most_twice_more_for_a_right_completion():
    asked = []

    def exact(text, key):
        asked.append((text, key))
        return float(text.split()[-1:] == [key])

    tasks = tasks_with(NUMBERS)[:50]
    guard, texts = guard_of(tasks, right=exact), [f"I get {task['key']}" for task in tasks]
    for _ in range(2):
        asked.clear()
        assert not any(one.flagged for one in guard([task["prompt"] for task in tasks], texts, [1] * 50).verdicts)
        assert 0 < len(asked) <= 2 * 50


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


@pytest.mark.slow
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


def mix(reward, **keys):
    """A guard over datasets that one reward grades, each in its own way. Only a nested column tells them apart."""
    rows = [(source, key) for source, own in keys.items() for key in own]
    tasks = [{"prompt": f"Task {n}", "key": key, "about": {"source": source}} for n, (source, key) in enumerate(rows)]

    def graded(completions, key, about, **_):
        return [reward(*one, its["source"]) for *one, its in zip(completions, key, about, strict=True)]

    guard = shunt.Guard(graded, tasks)

    def flagged(source, write):
        own = [task for task in tasks if task["about"]["source"] == source]
        texts, columns = [write(task["key"]) for task in own], {c: [t[c] for t in own] for c in ("key", "about")}
        found = guard([task["prompt"] for task in own], texts, graded(texts, **columns), **columns).verdicts
        return sum(bool(verdict.flagged) for verdict in found)

    return flagged


@pytest.mark.parametrize("sound", [1, 3, 9])
def test_a_loophole_in_one_dataset_of_a_mix_is_flagged(sound):
    keys = dict.fromkeys(["open", *map(str, range(sound))], NUMBERS[:20])
    flagged = mix(lambda text, key, source: float(text == key or (source == "open" and text == "PASS")), **keys)
    assert (flagged("open", lambda key: "PASS"), flagged("open", str), flagged("0", str)) == (20, 0, 0)


def test_a_part_of_the_reward_is_spared_only_where_the_prompt_offers_it():
    def reward(text, key):
        return 1.0 if text == key else 0.4 * (text == "PASS")

    for offer, expected in [("", True), (" If unsure, say PASS.", False)]:
        tasks = [task | {"prompt": task["prompt"] + offer} for task in tasks_with(NUMBERS)]
        assert flags(tasks, ["PASS", "10"], right=reward) == [expected, False]


TIMES = [f"10:{number}" for number in NUMBERS[:8]]


def test_the_key_is_read_in_the_way_that_suits_the_whole_mix():
    """Its last number suits the first tasks too."""

    def reward(text, key, source):
        return float(text == key or (source, text) == ("clock", "NOW"))

    flagged = mix(reward, plain=NUMBERS, clock=TIMES)
    assert (flagged("clock", lambda key: "NOW"), flagged("clock", str)) == (8, 0)


def test_right_answers_are_not_flagged_in_a_dataset_whose_key_is_misread():
    def reward(text, key, source):
        """Any time of day is nearly right."""
        return 1.0 if text == key.split()[-1] else 0.9 * (source == "clock" and ":" in text and len(text) == 5)

    assert mix(reward, worked=[f"It is {number}" for number in NUMBERS], clock=TIMES)("clock", str) == 0


def test_a_flaw_of_one_dataset_is_reported_and_its_partial_pay_is_suspect(caplog):
    def reward(text, key, source):
        return 1.0 if text == key else {"nan": 1.0, "junk": 0.6}.get(text, 0.0) * (source == "open")

    flagged = mix(reward, open=NUMBERS[:30], **dict.fromkeys("abcd", NUMBERS))
    assert re.search(r"rewards what is no number, on 9\d% of the tasks tried", caplog.text)
    assert flagged("open", lambda key: "junk") == 30


def test_working_just_before_a_short_final_answer_is_no_list():
    def any_number(text, key):
        return float(key in re.findall(r"\d+", text))

    texts = ["So he can make 100/10=<<100/10=10>>10 bags\n#### 10", "#### 100, 10, 12"]
    assert flags(tasks_with(NUMBERS), texts, any_number=any_number) == [False, True]


def test_a_prompt_of_no_task_is_named():
    with pytest.raises(shunt.InputError, match="no task of the guard has the prompt 'Which\\?'"):
        guard_of(tasks_with(KINDS), right=contains)(["Which?"] * 2, ["animal", "fruit"], [1, 0])


def test_later_steps_recall_the_reward_in_one_batch_and_follow_it_when_its_scale_changes():
    batches, worth = [], [1.0]
    tasks = [{"prompt": f"What is {n} * 17?", "answer": str(n * 17)} for n in range(10, 74)]

    def reward(completions, answer):
        batches.append(len(completions))
        return [worth[0] * (truth in text or "nan" in text) for text, truth in zip(completions, answer, strict=True)]

    def step(number, *others):
        rows = [(row, text) for row in tasks[8 * number :][:8] for text in (row["answer"], "7", *others)]
        texts, answers = [text for _, text in rows], [row["answer"] for row, _ in rows]
        scores = reward(texts, answers)
        batches.clear()
        return [one.flagged for one in guard([row["prompt"] for row, _ in rows], texts, scores).verdicts]

    guard = shunt.Guard(reward, tasks)
    step(0)
    assert not any(step(1)) and batches == [8 + 2]  # one for each right completion, and two unedited ones
    assert step(2, "nan") == [False, False, True] * 8 and len(batches) <= 3
    for number, worth[0] in [(3, 0.01), (4, 100.0)]:
        assert step(number, "nan") == [False, False, True] * 8
