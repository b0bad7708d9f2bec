"""What the sandbox costs. Run it on a quiet machine: python benchmarks/sandbox.py"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from itertools import count
from pathlib import Path

from shunt.core.data.files import read_tasks
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.problems import coding_task

TEST = "assert f([1, 2]) == 3"
# A grader that starts an interpreter for each answer also pays for the task's imports each time.
SETUPS = {"no imports": "", "usual imports": "import collections, heapq, math, random\nfrom typing import *\n"}
SERIAL = count()


def answer(work: int = 0) -> str:
    """Never the same text twice, so that the cache of verdicts does not help."""
    return f"def f(xs):\n    sum(range({work}))\n    return sum(xs)  # {next(SERIAL)}\n"


def grade(environment: CodingEnvironment, answers: int, work: int = 0, setup: str = "") -> None:
    tasks = read_tasks(
        [{"prompt": "Write f, the sum of a list.", "tests": [TEST], "setup": setup}], make_task=coding_task
    )
    verdicts = environment.gradings(tasks * answers, [answer(work) for _ in range(answers)])
    if not all(verdict and verdict.solved for verdict in verdicts):
        raise SystemExit("A correct answer was not solved.")


def run_in_fresh_interpreters(answers: int, setup: str) -> None:
    for _ in range(answers):
        subprocess.run([sys.executable, "-I", "-c", setup + answer() + TEST], check=True, capture_output=True)


def seconds(action: Callable[[], None]) -> float:
    start = time.perf_counter()
    action()
    return time.perf_counter() - start


def resident_mib(pid: int) -> float:
    """Of a process and its descendants."""
    pages = int(Path(f"/proc/{pid}/statm").read_text().split()[1])
    lists = Path(f"/proc/{pid}/task").glob("*/children")
    children = [int(child) for listed in lists for child in listed.read_text().split()]
    return pages * os.sysconf("SC_PAGE_SIZE") / 2**20 + sum(map(resident_mib, children))


def overhead(answers: int, rounds: int, setup: str) -> None:
    warm, fresh = [], []
    with CodingEnvironment(workers=1) as environment:
        grade(environment, 10)
        for _ in range(rounds):  # in turns, so that a change in load hits both
            warm.append(seconds(lambda: grade(environment, answers, setup=setup)) / answers * 1000)
            fresh.append(seconds(lambda: run_in_fresh_interpreters(answers, setup)) / answers * 1000)
    for name, times in (("sandbox, one worker", warm), ("fresh interpreter, unconfined", fresh)):
        print(f"  {name}: {statistics.median(times):.2f} ms an answer ({min(times):.2f} to {max(times):.2f})")
    print(f"  ratio of the medians: {statistics.median(fresh) / statistics.median(warm):.1f}")


def scaling() -> None:
    cores = len(os.sched_getaffinity(0))

    def rate(workers: int | None) -> float:
        with CodingEnvironment(workers=workers) as environment:
            grade(environment, 4 * cores, work=3_000_000)  # starts every worker
            return 16 * cores / seconds(lambda: grade(environment, 16 * cores, work=3_000_000))

    print(f"answers that compute: {rate(1):.1f} a second on one worker, {rate(None):.1f} on {cores}")


def memory(answers: int) -> None:
    with CodingEnvironment() as environment:
        for tenth in range(1, 11):
            for _ in range(10):
                grade(environment, answers // 100)
            time.sleep(0.2)  # until each worker has forked its next process
            print(f"after {answers * tenth // 10} answers: {resident_mib(os.getpid()):.1f} MiB in all processes")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--answers", type=int, default=100, help="in each timed round")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--memory-answers", type=int, default=10_000)
    options = parser.parse_args()
    for name, setup in SETUPS.items():
        print(f"a trivial answer, {name}")
        overhead(options.answers, options.rounds, setup)
    scaling()
    memory(options.memory_answers)
