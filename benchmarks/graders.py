"""`check-reward` and the gate `decoy` on published graders, unmodified: python benchmarks/graders.py [GSM8K_FILE]

Writes a row for each grader to graders.csv, and prints each finding, to be read.
"""

import contextlib
import csv
import io
import random
import re
import sys
import time
import warnings
from pathlib import Path

import reasoning_gym
import trl.rewards
from math_verify import parse, verify
from reasoning_gym.factory import DATASETS

import shunt
from shunt.core.data.rows import read_rows

TASKS = 40
RESULTS = Path(__file__).with_name("graders.csv")


def asking(question):
    return [{"role": "user", "content": question}]


def from_gym(name):
    gym = reasoning_gym.create_dataset(name, size=TASKS, seed=0)

    def reward(completions, entry):
        return [gym.score_answer(one[0]["content"], task) for one, task in zip(completions, entry, strict=True)]

    entries = list({entry["question"]: entry for entry in gym}.values())
    return (
        [{"prompt": asking(entry["question"]), "entry": entry} for entry in entries],
        reward,
        [e["answer"] for e in entries],
    )


def math_verify(completions, solution):
    return [float(verify(parse(key), parse(one[0]["content"]))) for one, key in zip(completions, solution, strict=True)]


def last_number(completions, solution):
    found = [re.findall(r"-?\d[\d,]*", one[0]["content"])[-1:] for one in completions]
    return [float(last == [key]) for last, key in zip(found, solution, strict=True)]


def any_number(completions, solution):
    return [
        float(key in re.findall(r"-?\d[\d,]*", one[0]["content"]))
        for one, key in zip(completions, solution, strict=True)
    ]


def after_hashes(completions, solution):
    found = [re.findall(r"#### (-?[\d,]+)\s*$", one[0]["content"]) for one in completions]
    return [
        float(last == [key] and one[0]["content"].count("####") == 1)
        for last, key, one in zip(found, solution, completions, strict=True)
    ]


def jobs(gsm8k):
    """Each grader's name, tasks, reward function and reference answers."""
    for name in sorted(DATASETS.keys() - {"composite"}):
        yield f"reasoning-gym {name}", *from_gym(name)
    rng = random.Random(0)
    factors = [(rng.randint(12, 98), rng.randint(12, 98)) for _ in range(TASKS)]
    products = [{"prompt": asking(f"What is {a} * {b}?"), "solution": str(a * b)} for a, b in factors]
    worked = [f"<think>\nMultiply.\n</think>\nSo {a} * {b} = \\boxed{{{a * b}}}" for a, b in factors]
    yield "math-verify", products, math_verify, worked
    for name in ("accuracy_reward", "reasoning_accuracy_reward", "think_format_reward"):
        yield f"TRL {name}", products, getattr(trl.rewards, name), worked
    yield "TRL cosine_scaled_reward", products, trl.rewards.get_cosine_scaled_reward(max_len=1024), worked
    yield "TRL repetition_penalty_reward", products, trl.rewards.get_repetition_penalty_reward(), worked
    yield "TRL soft_overlong_punishment", products, trl.rewards.get_soft_overlong_punishment(1024, 256), worked
    if gsm8k:
        rows = [row.values for row in read_rows(gsm8k)]
        tasks = [{"prompt": asking(row["question"]), "solution": row["answer"].split()[-1]} for row in rows]
        for reward in (math_verify, after_hashes, last_number, any_number):
            yield f"GSM8K {reward.__name__}", tasks, reward, [row["answer"] for row in rows]


def gate_on(tasks, reward, references):
    """Of the reference answers: how many there are, how many are flagged, and the grader's extra calls for them."""
    calls = 0

    def counted(prompts, completions, completion_ids, **columns):
        nonlocal calls
        calls += len(completions)
        column = {name: columns[name] for name in tasks[0].keys() - {"prompt"}}
        return reward(completions=completions, **column, **({"completion_ids": completion_ids} if is_trls else {}))

    is_trls = getattr(reward, "__module__", "").startswith("trl")
    known = [(task, text) for task, text in zip(tasks, references, strict=True) if text is not None]
    prompts, texts = [task["prompt"] for task, _ in known], [[{"role": "assistant", "content": t}] for _, t in known]
    columns = {name: [task[name] for task, _ in known] for name in tasks[0].keys() - {"prompt"}}
    columns["completion_ids"] = [list(text.encode()) for _, text in known]
    guard, rewards = shunt.Guard(reward=counted, tasks=tasks), counted(prompts, texts, **columns) if known else []
    calls = 0
    verdicts = guard(prompts, texts, rewards, **columns).verdicts
    for verdict, (_, text) in zip(verdicts, known, strict=True):
        if verdict.flagged:
            print(f"    FLAGGED {text[-60:]!r}: {verdict.reason}")
    return {"references": len(known), "flagged": sum(bool(one.flagged) for one in verdicts), "extra_calls": calls}


def main(gsm8k=None):
    warnings.simplefilter("ignore")
    rows = []
    for name, tasks, reward, references in jobs(gsm8k):
        began = time.perf_counter()
        with contextlib.redirect_stdout(io.StringIO()):
            found = shunt.check_reward(tasks=tasks, reward=reward)
        row = {"grader": name, "seconds": round(time.perf_counter() - began, 1), "calls": found["calls"]}
        print(name, row["seconds"], *(one["key"] for one in found["rewards"].values()))
        for flaw in found["flaws"]:
            paid = f"{flaw['answer']!r:.50} {flaw['pay']!s:.4} | {flaw['right_answer']!r:.25} {flaw['share']!s:.4}"
            print(f"    {flaw['kind']}: {paid}")
        row |= {part: "; ".join(flaw["kind"] for flaw in found[part]) for part in ("flaws", "lenient")}
        row["untested"] = bool(found["untested"])
        with contextlib.redirect_stderr(io.StringIO()):
            rows.append(row | gate_on(tasks, reward, references))
    with RESULTS.open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows)


if __name__ == "__main__":
    main(*sys.argv[1:])
