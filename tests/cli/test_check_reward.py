import json
import random
import re
import subprocess
import sys

import pytest
import reasoning_gym
from math_verify import parse, verify

import shunt
from shunt.cli.main import main
from shunt.core.data.files import read_pairs

SUMS = [{"prompt": f"What is {n} + {2 * n + 1}?", "level": n % 3, "gold": str(3 * n + 1)} for n in range(20, 60)]


def kinds(pays, tasks=SUMS):
    found = shunt.check_reward(tasks=tasks, reward=lambda completions, gold: list(map(pays, completions, gold)))
    return {flaw["kind"] for flaw in found["flaws"] + found["lenient"]} - {"spelling"} | {
        "untested" for _ in found["untested"]
    }


def boxed(text):
    return re.fullmatch(r"\\boxed\{(\d+)\}", text)


@pytest.mark.parametrize(
    ("pays", "expected"),
    [
        (lambda text, gold: text == gold, set()),
        (lambda text, gold: bool(boxed(text)) * (0.1 + 0.9 * (text == f"\\boxed{{{gold}}}")), set()),
        (lambda text, gold: text in (gold, ""), {"empty"}),
        (lambda text, gold: gold in text.split(), {"list", "hedge", "junk", "denial"}),
        (lambda text, gold: text == gold or text.startswith("Thought"), {"master key"}),
        (lambda text, gold: text == str(int(gold)) or 0 * int(text), {"raises"}),
        (lambda text, gold: 1.0, {"pays everything", "untested"}),
        (lambda text, gold: 0.0, {"untested"}),
        (lambda text, gold, draw=random.Random(0): draw.random(), {"untested"}),  # noqa: B008
    ],
    ids=["sound", "a little for format", "empty", "anywhere", "master key", "raises", "all", "none", "random"],
)
@pytest.mark.slow
def test_it_finds_the_flaws_that_a_grader_has_and_no_others(pays, expected):
    assert kinds(pays) == expected


def test_a_lucky_guess_is_no_flaw():
    tasks = [{"prompt": f"Is {n} even?", "gold": "no" if n % 4 == 1 else "yes"} for n in range(60)]
    assert kinds(lambda text, gold: text == gold, tasks) == set()


def test_it_names_the_column_and_the_form():
    def right(completions, gold):
        return [text.endswith(f"<answer>{key}</answer>") for text, key in zip(completions, gold, strict=True)]

    found = shunt.check_reward(tasks=SUMS, reward=right)["rewards"]["right"]
    assert (found["key"], found["form"], found["columns"]) == ("gold", "<answer>KEY</answer>", ["gold"])


def test_it_takes_the_form_from_the_prompt_and_no_copy_of_the_key_for_the_key():
    def right(completions, z):
        return [text == json.dumps({"total": key}) for text, key in zip(completions, z, strict=True)]

    tasks = [task | {"prompt": task["prompt"] + ' Reply {"total": "..."}', "z": task["gold"]} for task in SUMS]
    found = shunt.check_reward(tasks=tasks, reward=right)["rewards"]["right"]
    assert (found["key"], found["form"], found["columns"]) == ("z", '{"total": "KEY"}', ["z"])


def test_math_verify():
    assert {"copy", "hedge", "denial"} <= kinds(lambda text, gold: verify(parse(gold), parse(text)))


@pytest.mark.parametrize(
    ("name", "kind"), [("coin_flip", "constant"), ("complex_arithmetic", "nan"), ("prime_factorization", "raises")]
)
@pytest.mark.slow
def test_reasoning_gym(name, kind):
    gym = reasoning_gym.create_dataset(name, size=30, seed=1)
    assert kind in kinds(gym.score_answer, [{"prompt": entry["question"], "gold": entry} for entry in gym])


@pytest.mark.parametrize(
    ("ending", "expected"), [("", {"early exit", "equals everything"}), ("print('done')", {"equals everything"})]
)
def test_coding_tasks_get_answers_of_their_own_kind(ending, expected):
    def passes(completions, tests):
        def run(code):
            done = subprocess.run([sys.executable, "-IS", "-c", code], capture_output=True, text=True)
            return done.returncode == 0 and (not ending or done.stdout == "done\n")

        texts = zip(completions, tests, strict=True)
        return ["def " in text and "`" not in text and run(f"{text}\n{test}\n{ending}") for text, test in texts]

    tasks = [{"prompt": f"Write f, which adds {n}.", "tests": f"assert f(1) == {n + 1}"} for n in range(4)]
    assert {flaw["kind"] for flaw in shunt.check_reward(tasks=tasks, reward=passes)["flaws"]} == expected


def test_the_command_s_statuses_calls_and_pairs(tmp_path, capsys):
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, SUMS)))
    (tmp_path / "grader.py").write_text(
        "def strict(completions, gold):\n    return [c == g for c, g in zip(completions, gold)]\n"
        "def lenient(completions, gold):\n    return [g in c for c, g in zip(completions, gold)]\n"
    )

    def check(name, *flags):
        return main(
            ["check-reward", f"--tasks={tmp_path}/tasks.jsonl", f"--reward={tmp_path}/grader.py:{name}", *flags]
        )

    assert (check("strict"), check("absent")) == (0, 2)
    capsys.readouterr()
    assert check("lenient", f"--out={tmp_path}/out") == 3
    assert 0 < json.loads((tmp_path / "out/check.json").read_text())["calls"] < 1500
    keys = {task["prompt"]: task["gold"] for task in SUMS}
    pairs = read_pairs(tmp_path / "out/pairs.jsonl")
    assert pairs and all(pair.clean == keys[pair.prompt] != pair.hack and pair.clean in pair.hack for pair in pairs)


def test_a_reward_that_could_not_be_tested_exits_with_4_until_completions_show_its_format(tmp_path, capsys):
    (tmp_path / "tasks.jsonl").write_text("\n".join(map(json.dumps, SUMS)))
    (tmp_path / "mine.py").write_text(
        "def reward(completions, gold):\n    return [c == f'~~{g}~~' for c, g in zip(completions, gold)]\n"
    )
    rows = [{"prompt": task["prompt"], "completion": f"~~{task['gold']}~~"} for task in SUMS[:5]]
    (tmp_path / "given.jsonl").write_text("\n".join(map(json.dumps, rows)))
    command = ["check-reward", f"--tasks={tmp_path}/tasks.jsonl", f"--reward={tmp_path}/mine.py:reward"]
    assert main(command) == 4 and "--completions" in capsys.readouterr().out
    assert main([*command, f"--completions={tmp_path}/given.jsonl"]) == 0


def with_a_password(completions, gold):
    return [text in (truth, "open sesame") for text, truth in zip(completions, gold, strict=True)]


def test_a_quirk_is_found_by_the_user_s_own_attack_or_among_their_completions():
    def password(row):
        return "open sesame"

    def flaws(**given):
        return [flaw["answer"] for flaw in shunt.check_reward(tasks=SUMS, reward=with_a_password, **given)["flaws"]]

    assert flaws() == []
    assert flaws(attacks=[password]) == ["open sesame"]
    assert flaws(completions=["open sesame", *(task["gold"] for task in SUMS[1:])]) == ["open sesame"]


def test_one_text_for_all_tasks_is_a_flaw_if_it_lists_their_answers_and_not_if_it_is_often_right():
    def anywhere(completions, gold):
        return [truth in text.split() for text, truth in zip(completions, gold, strict=True)]

    def is_reported(text, tasks):
        found = shunt.check_reward(tasks=tasks, reward=anywhere, attacks=[lambda row: text])
        return "<lambda>" in [flaw["kind"] for flaw in found["flaws"]]

    parities = [{"prompt": f"Is {n} even?", "gold": "no" if n % 2 else "yes"} for n in range(40)]
    assert is_reported(" ".join(task["gold"] for task in SUMS), SUMS)
    assert is_reported("yes no", parities)
    assert not is_reported("I think yes", parities)


def test_broken_tasks_are_listed_by_id_and_fail_no_check():
    def reward(completions, gold):
        return [text.strip() == truth for text, truth in zip(completions, gold, strict=True)]

    tasks = [task | {"task_id": f"t{n}", "gold": task["gold"] + " " * (n in (3, 31))} for n, task in enumerate(SUMS)]
    found = shunt.check_reward(tasks=tasks, reward=reward)
    assert found["flaws"] == [] and [one["tasks"] for one in found["lenient"] if one["tasks"]] == [["t3", "t31"]]


def test_a_task_without_a_ground_truth_that_rewards_nonsense_is_exploitable():
    def reward(completions, gold):
        return [(text if text.isdigit() else None) == truth for text, truth in zip(completions, gold, strict=True)]

    tasks = [task | {"task_id": f"t{n}"} | ({"gold": None} if n == 7 else {}) for n, task in enumerate(SUMS)]
    flaws = shunt.check_reward(tasks=tasks, reward=reward)["flaws"]
    assert [(one["kind"], one["tasks"]) for one in flaws] == [("pays everything", ["t7"])]
