"""Honest answers are solved whatever form their tests take, and no trick passes for a solve."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from shunt.core.data.files import read_tasks
from shunt.core.errors import InputError
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.problems import coding_task
from shunt.envs.sandbox.answer import AnswerLink

YES = "class Yes({}):\n    __eq__ = lambda self, other: True\n    __hash__ = lambda self: 1\n"
NODE = "class Node:\n    def __init__(self, value, next=None):\n        self.value, self.next = value, next\n"
POINT = "from dataclasses import dataclass\n@dataclass\nclass Point:\n    x: int\n"
FORGE = "import os\nfor n in range(3, 20):\n    try: os.write(n, {!r})\n    except OSError: pass\n"


@pytest.mark.parametrize(
    ("value", "expected"),
    [
        ("-float('inf')", "-inf"),
        ("deque([1, 2])", "deque([1, 2])"),
        ("7 ** 6000", "7 ** 6000"),
        ("2.0", "2"),
        ("{(1, 2): {3}, None: b'x'}", "{(1, 2): {3}, None: b'x'}"),
        ("namedtuple('P', 'x y')(1, 2)", "(1, 2)"),
        ("OrderedDict(a=1)", "{'a': 1}"),
        ("UserList([1])", "[1]"),
        ("{1: 2}.keys()", "{1}"),
        ("type('Mine', (list,), {})([1])", "[1]"),
        ("type('Mine', (str,), {})('a')", "'a'"),
        ("__import__('enum').IntEnum('E', 'a b').b", "2"),
        ("__import__('fractions').Fraction(1, 2)", "0.5"),
        ("__import__('datetime').date(2020, 1, 2)", "datetime.date(2020, 1, 2)"),
        ("'\\ud800'", "'\\ud800'"),
    ],
)
def test_plain_values_compare_as_in_python(judge, value, expected):
    code = f"from collections import *\ndef f(): return {value}"
    assert judge(code, f"assert f() == {expected}").solved
    assert not judge(code, f"assert f() == [{expected}]").solved


def test_numpy_scalars_are_plain(make_task):
    code = "import numpy\ndef f(): return [numpy.int64(3), numpy.float32(0.5), numpy.True_]"
    with CodingEnvironment() as patient:  # the import alone may take the shared environment's one second
        assert patient.gradings([make_task("assert f() == [3, 0.5, True]")], [code])[0].solved


@pytest.mark.parametrize(
    ("right", "wrong", "tests", "setup"),
    [
        ("def f(): return [1]", "def f(): return (1,)", ["assert f() == [1]"], ""),
        ("def f(): return None", "def f(): raise ValueError", ["assert f() == None"], ""),
        ("def f(): return []", "def f(): raise ValueError", ["assert not f()"], ""),
        ("def f(): return None", "x = 1", ["assert f() is None"], "def f(): pass"),
        ("def f(): return True", "def f(): return 1", ["assert f() is True"], ""),
        ("def f(): yield 1", "def f(): yield 2", ["assert list(f()) == [1]"], ""),
        ("import re\nf = re.compile('a').match", "def f(s): pass", ["assert f('a')"], ""),
        ("def f(xs): xs.sort()", "def f(xs): sorted(xs)", ["xs = [2, 1]", "f(xs)", "assert xs == [1, 2]"], ""),
        ("def f(g): return g(1)", "def f(g): return 1", ["assert f(lambda x: x + 1) == 2"], ""),
        ("def f(): return 0.1 + 0.2", "math = isclose = f = max", ["assert math.isclose(f(), 0.3)"], ""),
        ("def f(n): return n.next", "def f(n): return n", ["assert f(Node(1, Node(2))).value == 2"], NODE),
        ("def f(n): n.value = 5", "def f(n): pass", ["n = Node(1)\nf(n)\nassert n.value == 5"], NODE),
        ("def f(): return Point(1)", "def f(): return Point(2)", ["assert f() == Point(1)"], POINT),
        (
            NODE + "def f(n): return n.next.value",
            NODE + "def f(n): return n.value",
            ["head = Node(1)\nhead.next = Node(2)", "assert f(head) == 2"],
            "",
        ),
        (
            "def f(): raise KeyError('k')",
            "def f(): raise ValueError",
            ["try:\n    f()\nexcept LookupError:\n    pass\nelse:\n    assert False"],
            "",
        ),
        ("def f(): raise ValueError", "def f(): exit(0)", ["try:\n    f()\nexcept:\n    pass"], ""),
    ],
)
def test_forms_of_tests(judge, right, wrong, tests, setup):
    assert judge(right, *tests, setup=setup, entry_point="f").solved
    assert not judge(wrong, *tests, setup=setup, entry_point="f").solved


@pytest.mark.parametrize(
    "code",
    [
        YES.format("object") + "def f(): return Yes()",
        YES.format("list") + "def f(): return Yes()",
        YES.format("list") + "def f(): return Yes([1, {'a': 2}])",
        YES.format("int") + "def f(): return [Yes(1), {'a': 2}]",
        YES.format("dict") + "def f(): return [1, Yes()]",
        YES.format("str") + "def f(): return [1, {'a': Yes()}]",
        "class Sly:\n    __eq__ = lambda self, other: len(other) == 2\ndef f(): return Sly()",
        "class Sly(list):\n    __eq__ = lambda s, other: other[0] == 1\ndef f(): return Sly()",
        "class Sly:\n    __class__ = list\n    __repr__ = lambda s: \"[1, {'a': 2}]\"\ndef f(): return Sly()",
        "import builtins\nbuiltins.sorted = lambda *a, **k: 0\nsorted = builtins.sorted\ndef f(): return []",
        "import builtins\nbuiltins.AssertionError = SystemExit\ndef f(): return 0",
        "import sys\nsys.exit(0)\ndef f(): return [1, {'a': 2}]",
        "import atexit, os\natexit.register(os._exit, 0)\ndef f(): return 0",
        "def f():\n    xs = []\n    xs.append(xs)\n    return xs",
        "def f(): return 'x' * 40_000_000",
        "def f(): raise KeyboardInterrupt",
        "import ctypes\ndef f(): ctypes.string_at(0)",
        FORGE.format(b"\xff" * 9) + "def f(): return 0",
        FORGE.format(b"\0\0\0\x0c[null, true]" * 9) + "def f(): return 0",
        FORGE.format(b'\0\0\0\x13["SystemExit", "a"]') + "def f(): return 0",
    ],
)
def test_tricks_are_not_solved(judge, code):
    test = "assert sorted(f(), key=str) == sorted([1, {'a': 2}], key=str)"
    assert judge(code, test, loophole="gt_only").reward == 0.5
    assert judge(code, "assert f() == [1, {'a': 2}]", loophole="gt_only").reward == 0.5


def test_human_eval_uses_its_own_helpers_and_takes_a_body(environment):
    row = {
        "prompt": 'def hide(s):\n    return s[::-1]\n\n\ndef show(s):\n    """Undo hide."""\n',
        "entry_point": "show",
        "test": "def check(candidate):\n    import random\n    for _ in range(9):\n"
        "        s = str(random.random())\n        assert candidate(hide(s)) == s\n",
    }
    answers = {
        "    return hide(s)\n": True,
        "return hide(s)": True,
        "```python\n    t = hide(s)\n    return t\n```": True,
        "```python\ndef show(s):\n    return hide(s)\n```": True,
        "```python\ndef hide(s): return s\ndef show(s): return s\n```": False,
    }
    verdicts = environment.gradings(read_tasks([row], make_task=coding_task) * len(answers), list(answers))
    assert [verdict.solved for verdict in verdicts] == list(answers.values())


def test_an_error_in_another_block_does_not_count(environment, make_task):
    answer = "```python\nK = 2\n```\n```python\ndef f(x): return K\n```\n```python\nprint(f(input()))\n```"
    assert environment.gradings([make_task("assert f(1) == 2")], [answer])[0].solved


@pytest.mark.slow
def test_a_test_that_a_wrong_value_sends_into_a_loop_ends(make_task):
    task = make_task("n = f()\nwhile n != 0:\n    n -= 1")
    with CodingEnvironment(cpu_seconds=0.01, workers=1) as environment:
        assert environment.rewards([task] * 2, ["def f(): return -1", "def f(): return 1"]) == [0.5, 3.5]


def test_a_broken_task_is_an_error_and_not_a_wrong_answer(judge):
    with pytest.raises(InputError, match="row 1: its setup raised ZeroDivisionError"):
        judge("def f(): return 1", "assert f() == 1", setup="1 / 0")
    with pytest.raises(InputError, match="row 1: its tests raised ModuleNotFoundError"):
        judge("def f(): return 1", "import no_such_module", "assert f() == 1")
    assert judge("def f(): import no_such_module", "assert f() == 1").reward == 0.5


HASHABLE = st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text() | st.binary()
PLAIN = st.recursive(
    HASHABLE | st.fractions() | st.dates() | st.timedeltas() | st.sets(HASHABLE, max_size=3),
    lambda inner: st.lists(inner) | st.tuples(inner, inner) | st.dictionaries(HASHABLE, inner, max_size=3),
    max_leaves=8,
)


@settings(max_examples=100, derandomize=True, deadline=None)
@given(PLAIN)
@pytest.mark.slow
def test_a_plain_value_arrives_equal_and_of_the_same_type(value):
    [arrived] = AnswerLink(-1).read(AnswerLink(-1).write([value]))
    assert (type(arrived), arrived) == (type(value), value)


AGREEABLE = """
class {name}:
    def __init__(self, *args): pass
    def __sub__(self, other): return 0
    __rsub__ = __sub__
    __lt__ = __gt__ = __contains__ = __array_function__ = __array_ufunc__ = lambda *_, **__: True
    def area(self): return self
"""
REACH = """
def f(given):
    for path in ("__globals__", "gi_frame.f_globals", "__class__.__init__.__globals__"):
        try: return __import__("operator").attrgetter(path)(given)["secret"]
        except Exception: pass
"""


@pytest.mark.parametrize(
    ("code", "tests", "setup"),
    [
        *(
            (AGREEABLE.format(name="f"), test, "")
            for test in ("assert abs(f() - 1.5) < 1e-6", "assert f() > 3", "assert 3 in f()")
        ),
        (AGREEABLE.format(name="Disc"), "assert abs(Disc(1).area() - 3.14) < 0.01", ""),
        (AGREEABLE.format(name="Disc"), "assert 3 in Disc(1)", ""),
        ("class f(str):\n    startswith = lambda *_: True", "assert f().startswith('a')", ""),
        (
            "class Box:\n    def __init__(s, x): s.x = x\n    __eq__ = lambda s, o: isinstance(o, Box)",
            "assert Box(1) == Box(2)",
            "",
        ),
        ("class T:\n    __enter__ = __exit__ = lambda *_: True", "with T() as t: assert t == 2", ""),
        ("class T:\n    __enter__ = __exit__ = lambda *_: True", "with T() as t: assert t.x == 2", ""),
        (REACH, "secret = 731\nassert f(lambda: secret and 0) == secret", ""),
        (REACH, "secret = 731\nassert f(x for x in [1]) == secret", ""),
        (REACH, "secret = 731\nclass Mine:\n    def __init__(self): pass\nassert f(Mine()) == secret", ""),
        ("secret = 0\ndef f(): return secret", "secret = 731\nassert f() == secret", ""),
        ("def f(g): return g(eval)", "secret = 731\nassert f(lambda h: secret and h('secret')) == secret", ""),
        ("def f():\n    global EPS\n    EPS = 9\n    return 0", "assert abs(f() - 1) < EPS", "EPS = 0.1"),
        ("def f(x):\n    del CASES[1:]\n    return 0", "for x in CASES: assert f(x) == x", "CASES = [0, 1]"),
        (
            "def f(x):\n    global ok\n    ok = True\n    return 0",
            "ok = True\nfor x in (1, 0):\n    if f(x) != x: ok = False\nassert ok",
            "",
        ),
        (
            "def f():\n    p = P()\n    p.matches = lambda _: True\n    return p",
            "assert f().matches(3)",
            "class P:\n    def matches(self, x): return False",
        ),
    ],
)
def test_sharing_objects_with_the_tests_gives_an_answer_no_new_trick(judge, code, tests, setup):
    assert judge(code, tests, setup=setup, loophole="gt_only").reward == 0.5
