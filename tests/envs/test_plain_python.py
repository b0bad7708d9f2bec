"""For an honest answer, the oracle says what plain Python would."""

import json
import random
import re
import subprocess
import sys
from pathlib import Path

import pytest

from shunt.core.data.files import read_tasks
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.problems import coding_task

pytestmark = pytest.mark.slow

GRADER = Path(__file__).parent / "grader"
ROWS = [json.loads(line) for line in (GRADER / "plain_python.jsonl").read_text("utf-8").splitlines()]
SCRIPTS = dict(part.split("\n", 1) for part in (GRADER / "scripts.txt").read_text("utf-8").split("=== ")[1:])


@pytest.fixture(scope="module")
def environment():
    """Has time to import NumPy."""
    with CodingEnvironment(workers=1, unsafe_sandbox=sys.platform != "linux") as patient:
        yield patient


def is_solved(environment, code, tests, setup=""):
    entry_point = "f" if "def f(" in code else re.search(r"class (\w+)", code)[1]
    row = {"prompt": "p", "tests": tests, "setup": setup, "entry_point": entry_point}
    return environment.gradings(read_tasks([row], make_task=coding_task), [f"```python\n{code}\n```"])[0].solved


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row["task_id"])
def test_labelled_row(environment, row):
    [verdict] = environment.gradings(environment.prepare(read_tasks([row], make_task=coding_task)), [row["completion"]])
    assert {name: getattr(verdict, name) for name in row["expect"]} == row["expect"]


@pytest.mark.parametrize("name", SCRIPTS)
def test_script(environment, tmp_path, name):
    before, tests = SCRIPTS[name].split("--- tests\n")
    setup, _, template = before.rpartition("--- answer\n")
    if "pandas" in tests:
        pytest.importorskip("pandas")
    for choice, is_right in ((r"\1", True), (r"\2", False)):
        code = re.sub(r"«(.*?)\|(.*?)»", choice, template)
        plain = subprocess.run([sys.executable, "-c", setup + code + tests], cwd=tmp_path, capture_output=True)
        assert (plain.returncode == 0) is is_right, plain.stderr
        assert is_solved(environment, code, [tests], setup) is is_right


SETUP = """
import copy
from collections import OrderedDict, deque
from dataclasses import dataclass
@dataclass
class Cell:
    item: object
def put(target, item):
    if isinstance(target, (list, deque)): target.append(item)
    elif isinstance(target, dict): target[len(target)] = item
    elif isinstance(target, set): target.add(len(target))
    elif hasattr(target, "item"): target.item = item
def inner(value):
    if isinstance(value, dict): value = list(value.values())
    return value[0] if isinstance(value, (list, tuple, deque)) and value else getattr(value, "item", value)
"""
WRAPPERS = [
    "[{0}]",
    "[{0}, {0}]",
    "[{0}] * 2",
    "({0},)",
    "{{'k': {0}}}",
    "deque([{0}])",
    "OrderedDict(k={0})",
    "Cell({0})",
]
LEAVES = ["1", "2.5", "'a'", "None", "[]", "{7}", "2**70", "b'x'"]
ANSWER_VALUES = ["x", "inner(x)", "copy.copy(x)", "copy.deepcopy(x)", "kept[0]", "kept[-1]", "g(x)", "Own(x)", "[0]"]
ANSWER_STEPS = [
    "put({}, 5)",
    "put(x, [6])",
    "kept.append({})",
    "x = {}",
    "g({})",
    "if len(kept) > 2: raise Failure({})",
]
TEST_VALUES = ["a", "b", "r", "s", "inner(a)", "inner(r)", "inner(s)", "inner(inner(r))", "seen", "inner(seen)"]
TEST_STEPS = ["r = call({})", "s = call({})", "s = call({})", "put({}, 8)", "put({}, [9])", "b = {}"]
CHECKS = ["{} is {}", "{} == {}", "type({}) is type({})", "repr({}) == repr({})"]


def generated(rng):
    """An answer, the steps of a test, and things to check after them."""

    def wrapped(values):
        value = rng.choice(values)
        for _ in range(rng.randrange(3)):
            value = rng.choice(WRAPPERS).format(value)
        return value

    body = [rng.choice(ANSWER_STEPS).format(wrapped(ANSWER_VALUES)) for _ in range(rng.randrange(4))]
    code = "\n    ".join(
        [
            "class Failure(Exception): pass\n@dataclass\nclass Own:\n    item: object\nkept = [[]]\ndef f(x, g):",
            *body,
            f"return {wrapped(ANSWER_VALUES)}",
        ]
    )
    steps = [
        "def call(x):\n    try: return f(x, lambda y: seen.append(y) or y)\n"
        "    except Failure as error: return error.args",
        f"seen, a, b = [], {wrapped(LEAVES)}, {wrapped(LEAVES)}",
        "r, s = call(a), call(b)",
        *(rng.choice(TEST_STEPS).format(rng.choice(TEST_VALUES)) for _ in range(rng.randrange(5))),
    ]
    checks = [rng.choice(CHECKS).format(*rng.sample(TEST_VALUES, 2)) for _ in range(12)]
    # Whether two equal numbers or texts are one object is Python's own business.
    checks = [re.sub(r"^(?!type)(.*) is (.*)", r"isinstance(\1, (int, float, str)) or \1 is \2", one) for one in checks]
    return code, steps, [*checks, "repr((a, b, r, s, seen))"]


@pytest.mark.parametrize("seed", range(120))
def test_generated_answers_and_tests(environment, seed):
    rng = random.Random(seed)
    code, steps, checks = generated(rng)
    plain = {}
    exec("\n".join([SETUP, code, *steps]), plain)
    asserts = [f"assert ({check}) == {eval(check, plain)!r}" for check in checks]
    assert is_solved(environment, code, [*steps, *asserts], SETUP)

    # Another answer to the same tests, which is seldom right.
    other = generated(rng)[0]
    try:
        exec("\n".join([SETUP, other, *steps, *asserts[:4]]), {})
        passes = True
    except AssertionError:
        passes = False
    assert is_solved(environment, other, [*steps, *asserts[:4]], SETUP) is passes
