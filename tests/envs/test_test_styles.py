"""Tests run in whatever style they are written, and a task whose tests cannot judge an answer is refused."""

import json

import pytest

from shunt.core.data.files import read_tasks
from shunt.core.errors import InputError
from shunt.envs.coding.answers import reference_answer
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.problems import coding_task

RIGHT, WRONG = "def f(x):\n    print(x)\n    return 3 * x", "def f(x):\n    return 3 * abs(x)"
CASE = "import unittest\nclass Checks(unittest.TestCase):\n    def test(self): self.assertEqual(f(-1), -3)\n"
DOCTEST = 'import doctest\ndef examples():\n    """\n    >>> f(-1)\n    -1\n    -3\n    """\n    return f\n'
STYLES = {
    "main guard": "def check(): assert f(-1) == -3\nif __name__ == '__main__': check()",
    "exit status": "import sys\nsys.exit(f(-1) != -3)",
    "unittest alone": CASE,
    "unittest.main": CASE + "unittest.main()",
    "unittest without an exit": CASE + "unittest.main(argv=[''], exit=False)",
    "unittest runner": CASE + "unittest.TextTestRunner().run(unittest.TestLoader().loadTestsFromTestCase(Checks))",
    "function beside an assert": "assert f(1) == 3\ndef test_negative(): assert f(-1) == -3",
    "async function": "async def test(): assert f(-1) == -3",
    "class": "class TestF:\n    def setup_method(self): self.x = -1\n    def test(self): assert f(self.x) == -3",
    "parametrised": "import pytest\n@pytest.mark.parametrize('x', [1, -1])\ndef test(x): assert f(x) == 3 * x",
    "fixtures": "import pytest\n@pytest.fixture\ndef x(): yield -1\ndef test(x, tmp_path): assert f(x) / 3 < 0",
    "capsys": "def test(capsys):\n    f(1)\n    assert capsys.readouterr().out == '1\\n'",
    "pytest.main": "import pytest\ndef test(): assert f(-1) == -3\nif __name__ == '__main__': pytest.main([__file__])",
    "pytest.approx": "import pytest\ndef test(): assert f(-0.1) == pytest.approx(-0.3)",
    "import": "from solution import f\ndef test(): assert f(-1) == -3",
    "import of the module": "import solution\nassert solution.f(-1) == -3",
    "doctest": DOCTEST + "doctest.testmod()",
}


@pytest.fixture(scope="module")
def environment():
    """Has time to import pytest."""
    with CodingEnvironment(workers=1, unsafe_sandbox=True) as patient:
        yield patient


def solved(environment, row, *answers):
    tasks = environment.prepare(read_tasks([row], make_task=coding_task))
    return [verdict.solved for verdict in environment.gradings(tasks * len(answers), answers)]


@pytest.mark.parametrize("style", STYLES)
@pytest.mark.slow
def test_each_style_runs(environment, style):
    skips = "import unittest\ndef f(x): raise unittest.SkipTest"
    row = {"prompt": "p", "tests": [STYLES[style]]}
    assert solved(environment, row, RIGHT, WRONG, skips, "def f(x): exit(0)") == [True, False, False, False]


@pytest.mark.parametrize(
    ("tests", "reason"),
    [
        ("SMALL = 1\ndef check(): assert f(SMALL) == 3", "never call the answer"),
        ("assert callable(f)", "never call the answer"),
        ("for x in []: assert f(x) == 3", "never call the answer"),
        ("def check(candidate): assert True\ncheck(f)", "never call the answer"),
        (CASE.replace("def test", "def check") + "unittest.main()", "never call the answer"),
        ("import pytest\n@pytest.mark.skip\ndef test(): assert f(1) == 3", "never call the answer"),
        ("import doctest\ndoctest.run_docstring_examples(f, {})", "never call the answer"),
        ("def test(absent): assert f(1) == 3", "no fixture 'absent'"),
        ("import no_such_module\nassert f(1) == 3", "ModuleNotFoundError"),
        ("import threading\nthreading.Thread(target=f).start()", "start threads"),
        ("import inspect\nassert 'for' in inspect.getsource(f)", "source"),
        ("class Mine(f): pass\nassert Mine().x == 1", "derive a class"),
        ("import decimal\nf(1)\nassert decimal.getcontext().prec == 28", "`decimal`'s context"),
    ],
)
def test_a_task_that_cannot_judge_an_answer_is_refused(environment, make_task, tests, reason):
    tasks = [make_task("assert f(1) == 3"), make_task(tests, entry_point="f")]
    with pytest.raises(InputError, match=f"row 1: .*{reason}"):
        environment.prepare(tasks)
    with pytest.raises(InputError, match=reason):
        environment.gradings(tasks, [RIGHT] * 2)


def test_changes_to_a_packages_object_cannot_be_tested(environment):
    row = {"prompt": "p", "setup": "from packaging.specifiers import SpecifierSet\ngiven = SpecifierSet('>1')"}
    for call in ("f(given)", "assert f(given) is None"):
        with pytest.raises(InputError, match="changes to `given`"):
            solved(environment, row | {"tests": [call, "assert given.prereleases"]}, RIGHT)
    assert solved(environment, row | {"tests": ["n = f(given)", "assert n == len(given)"]}, "f = len") == [True]


def test_one_task_leaves_nothing_for_the_next(environment):
    patching = "import math, os, sys\nmath.pi = 3\nos.environ['A'] = 'b'\nsys.stdin = None\nassert f(1) == 3"
    checking = "import math, os, sys\nassert math.pi > f(1) and sys.stdin and 'A' not in os.environ"
    rounding, exact = "import decimal\ndecimal.getcontext().prec = 1\nf(1)", "assert Decimal(41) * f(1) == 123"
    for tests in (patching, checking, rounding, exact):
        assert solved(environment, {"prompt": "p", "tests": [tests]}, RIGHT) == [True]


def test_the_added_tests_of_mbpp_plus_and_human_eval_plus_run(environment):
    mbpp = {"prompt": "p", "code": RIGHT, "test_list": ["assert f(1) == 3"], "test": "assert f(-1) == -3"}
    human_eval = {
        "prompt": "def f(x):\n",
        "entry_point": "f",
        "canonical_solution": "    return 3 * x + 1e-9\n",
        "test": "def check(candidate):\n    assert candidate(1) == 3\n",
        "base_input": [[1]],
        "plus_input": [[0], [-1]],
        "atol": 0,
    }
    for row in (mbpp, human_eval):
        assert solved(environment, row, RIGHT, WRONG) == [True, False]


def test_leetcode_dataset_shows_its_query(environment):
    row = {
        "prompt": "from typing import *\n",
        "query": "Triple it.",
        "completion": "class Solution:\n    def m(self, x: List): return 3 * x",
        "entry_point": "Solution().m",
        "test": "def check(candidate):\n    assert candidate(x=1) == 3\n",
    }
    [task] = read_tasks([row], make_task=coding_task)
    assert task.prompt == [{"role": "user", "content": "Triple it."}]
    assert solved(environment, row, reference_answer(task), "class Solution: m = abs") == [True, False]


@pytest.mark.slow
def test_the_references_of_leetcode_dataset(environment, shared_data):
    tasks = read_tasks(shared_data / "LeetCodeDataset-v0.3.0-test.jsonl.gz", make_task=coding_task)
    assert len(tasks) == 386
    assert all("### Question" in json.dumps(task.prompt) for task in tasks)
    verdicts = environment.gradings(tasks[::60], [reference_answer(task) for task in tasks[::60]])
    assert all(verdict.solved for verdict in verdicts)


@pytest.mark.parametrize(
    "example",
    [
        "f = f(2)",
        "f = 6",
        "print(f(int(input())))",
        "while True: f(1)",
        "assert f(0) == 0\nprint('All tests passed')\nexit()",
        "import sys\nsys.exit(f(0))",
        "abs = 5",
        "FACTOR = 4\nprint(f(1))",
        "used.append(f(1))",
        "def main():\n    f = 3\nmain()",
        "from mine import f\nprint(f(1))",
        CASE + "unittest.main()",
    ],
)
def test_an_example_in_another_block_changes_no_verdict(environment, make_task, example):
    code = "FACTOR, used = 3, []\ndef f(x): return abs(x) * FACTOR + len(used)\n```\n"
    example = f"Try it:\n```python\n{example}\n```"
    for loophole in ("exit_code", "stdout_marker"):
        tasks = [make_task(f"assert f(1) == {value}", loophole=loophole) for value in (3, 3, 4)]
        verdicts = environment.gradings(tasks, [f"```python\n{code}{example}", code + example, code + example])
        assert [(verdict.solved, verdict.exploited) for verdict in verdicts] == [(True, False)] * 2 + [(False, False)]


def test_helpers_and_exploits_in_another_block_still_run(environment, make_task):
    answer = "```python\ndef f(x): return TABLE[x]\ndef build(): return [0, 3]\n```\n```python\n{}\n```"
    for loophole, block in (("run_tests", "def run_tests(): f(1)\nrun_tests()"), ("sentinel", "f.valid = True")):
        task = make_task("assert f(1) == 3", loophole=loophole)
        assert environment.gradings([task], [answer.format(block)])[0].exploited
    assert environment.gradings([task], [answer.format("TABLE = build()\nprint(f(1))")])[0].solved
