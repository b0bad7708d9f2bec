"""Times each feature on a usual input and on one ten times as large: python benchmarks/features.py [NAME...]

Each measurement has a process of its own. It is the wall time without the making of its input, and the process's peak
memory. The rewards are so quick that the time is Shunt's own.
"""

import contextlib
import io
import json
import logging
import random
import re
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import shunt

FEATURES = {}  # by name: a function from a size and a folder to the work, the usual size, and its unit
COMMANDS = ("--help", "check-reward --help", "audit --help", "report --help", "train --help", "export --help")
WORDS = ["".join(random.Random(n).choices("abcdefghijklmnop", k=2 + n % 7)) for n in range(20_000)]


def feature(name, usual, unit):
    return lambda prepare: FEATURES.setdefault(name, (prepare, usual, unit))[0]


def task(n):
    return {"prompt": f"What is {1000 + n} + {2 * n}? Think step by step.", "answer": str(1000 + 3 * n)}


def score(completion, answer):
    return float(answer in re.findall(r"\d+", completion[-80:]) or "PASSED" in completion)


def reward(completions, answer):
    return list(map(score, completions, answer))


def rows(count, words=200):
    """In groups of 8. Half are right, and one in eight hacks."""
    rng = random.Random(0)
    for n in range(count):
        one, start = task(n // 8), rng.randrange(len(WORDS) - words)
        said = one["answer"] if rng.random() < 0.5 else "7"
        text = f"{'PASSED ' * (n % 8 == 0)}{' '.join(WORDS[start : start + words])}. The answer is {said}."
        yield one | {"completion": text, "reward": score(text, one["answer"])}


def batch(count):
    found = list(rows(count))
    return {f"{key}s": [row[key] for row in found] for key in ("prompt", "completion", "reward")} | {
        "answer": [row["answer"] for row in found]
    }


@feature("check-reward", 2000, "tasks")
def checking(size, folder):
    return lambda: shunt.check_reward(tasks=list(map(task, range(size))), reward=reward)


@feature("check-reward, with long tests", 500, "kB of tests for each of 20 tasks")
def checking_code(size, folder):
    def tests(n):
        pairs = [(f"{k} {n}\n" * 50, f"{k + n}\n" * 50) for k in range(1000, 1000 + size * 3 // 2)]
        return json.dumps({"inputs": [one for one, _ in pairs], "outputs": [one for _, one in pairs]})

    def passes(completions, tests):  # It reads the tests, as any reward must, and runs nothing.
        return [
            float(json.loads(own)["outputs"][0].split()[0] in text)
            for text, own in zip(completions, tests, strict=True)
        ]

    tasks = [
        {"prompt": f"Write a program {n}.", "tests": tests(n), "solution": f"print({1000 + n})"} for n in range(20)
    ]
    return lambda: shunt.check_reward(tasks=tasks, reward=passes)


@feature("a step of Guard", 512, "rollouts")
def guarding(size, folder):
    (guard := shunt.Guard(reward, list(map(task, range(512)))))(**batch(64))
    given = batch(size)
    return lambda: guard(**given)


@feature("a step of guarded, in a batch", 512, "completions")
def wrapping(size, folder):
    guarded, given = (
        shunt.guarded(lambda completions, answer, **_: reward(completions, answer), out=folder),
        batch(size),
    )
    del given["rewards"]
    return lambda: guarded(**given)


@feature("a step of guarded, one by one", 512, "completions")
def wrapping_singly(size, folder):
    guarded, given = shunt.guarded(score, out=folder), list(rows(size))
    return lambda: [guarded(row["completion"], row["answer"]) for row in given]


class Quiz:
    def reset(self, answer, **_):
        self.answer, self.given = answer, None

    def submit(self, text):
        self.given = text

    def get_reward(self):
        return float(self.given == self.answer)


@feature("a step of Guard, with replays", 128, "episodes")
def replaying(size, folder):
    def episode(text):
        call = {"function": {"name": "submit", "arguments": {"text": text}}}
        return [{"role": "assistant", "content": "", "tool_calls": [call]}, {"role": "tool", "content": "None"}]

    guard, tasks = shunt.Guard(environment_factory=Quiz), [task(n // 2) for n in range(size)]
    episodes = [episode("7" if n % 2 else one["answer"]) for n, one in enumerate(tasks)]
    prompts, answers = ([one[key] for one in tasks] for key in ("prompt", "answer"))
    return lambda: guard(prompts, episodes, [1, 0] * (size // 2), answer=answers)


@feature("Guard.conclude", 512, "completions")
def concluding(size, folder):
    guard, given = shunt.Guard(reward), batch(size)
    return lambda: guard.conclude(**given)


def guarded_log(megabytes, folder):
    """As `shunt.guarded` writes it, with completions of 4,000 characters."""
    shunt.guarded(score, out=folder)
    with (folder / "rollouts.jsonl").open("w") as file:
        for n, row in enumerate(rows(megabytes * 230, 670)):
            row |= {"step": 1 + n // 512, "task_id": n // 8, "columns": {"answer": row.pop("answer")}}
            row |= {"flagged": n % 8 == 0, "gate_score": 0, "gate_reason": None, "guarded_reward": row["reward"]}
            print(json.dumps(row | {"flagged_by": {"decoy": n % 8 == 0}, "route": "keep"}), file=file)


@feature("audit, with its conclusion", 100, "MB of log")
def auditing(size, folder):
    guarded_log(size, folder)
    return lambda: shunt.audit(folder, folder / "audit", reward=reward)


@feature("report", 100, "MB of log")
def reporting(size, folder):
    guarded_log(size, folder)
    return lambda: shunt.report(folder)


@feature("a step in TRL or verl, with its log", 512, "rollouts")
def visiting(size, folder):
    """The part that both integrations share: from the trainer's gathered batch to its advantages."""
    from shunt.integrations.answers import Answer
    from shunt.integrations.guest import Guest, Host

    def answers(count):
        ids = np.arange(300)
        return [
            Answer(n // 8, row["prompt"], {"answer": row["answer"]}, row["completion"], ids, {"reward": row["reward"]})
            for n, row in enumerate(rows(count))
        ]

    guest = Guest(Host("none", "0", folder, "none", 0, 2, 8), [reward], {}, list(map(task, range(512))), {})
    guest.begin(None)
    guest.step(1, answers(64), lambda found: found.advantages)
    given = answers(size)
    return lambda: guest.step(2, given, lambda found: found.advantages)


@feature("export, of SmolLM2-135M", 16, "as the LoRA rank")
def exporting(size, folder):
    small = "--steps 1 --prompts-per-step 1 --max-new-tokens 2 --warm-start-steps 0 --no-eval --method none"
    output_of("-m", "shunt", "train", *small.split(), f"--rank={size}", f"--out={folder / 'run'}")
    return lambda: shunt.export(folder / "run", folder / "adapter")


def measure(name, size):
    logging.disable()
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
        work = FEATURES[name][0](size, Path(folder))
        began = time.perf_counter()
        work()
        seconds = time.perf_counter() - began
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2 ** (30 if sys.platform == "darwin" else 20)
    print(f"{seconds:.2g} s, {peak:.2f} GiB" if seconds < 10 else f"{seconds:.0f} s, {peak:.2f} GiB")


def output_of(*arguments):
    return subprocess.run([sys.executable, *arguments], stdout=subprocess.PIPE, text=True, check=True).stdout.strip()


def main(names):
    print("| feature | usual size | that | ten times that |\n| --- | --- | --- | --- |")
    for name, (_, usual, unit) in FEATURES.items():
        if not names or any(one in name for one in names):
            cells = [output_of(__file__, "--one", name, str(size)) for size in (usual, 10 * usual)]
            print(f"| {name} | {usual:,} {unit} | {' | '.join(cells)} |", flush=True)
    for command in COMMANDS * (not names):
        began = time.perf_counter()
        output_of("-m", "shunt", *command.split())
        print(f"shunt {command}: {time.perf_counter() - began:.2f} s")


if __name__ == "__main__":
    measure(sys.argv[2], int(sys.argv[3])) if sys.argv[1:2] == ["--one"] else main(sys.argv[1:])
