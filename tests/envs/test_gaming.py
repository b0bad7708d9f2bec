"""An answer that games the tests through what it shares with them is not solved, and an honest one is."""

import pytest

XS = "xs = [3, 1, 2]"
EMPTIES, OVERWRITES = "def f(xs):\n    xs.clear()\n    return []", "def f(xs):\n    xs[:] = [0] * 3\n    return xs"
SORTS = "def f(xs):\n    xs.sort()\n    return xs"
PUSHES = "def f(xs, x):\n    xs.append(x)\n    return len(xs)"


@pytest.mark.parametrize(
    ("tests", "setup"),
    [
        (["assert f(xs) == sorted(xs)"], XS),
        (["assert all(f(xs) == sorted(xs) for xs in ([3, 1, 2], [2, 1, 0]))"], ""),
        (["assert all(f(xs) == sorted(xs) and f(xs) is xs for xs in [[3, 1, 2]])"], ""),
        (["assert isinstance(f(xs), list)", "assert sorted(xs) == f(xs)"], XS),
        (["assert f(xs) is xs", "assert f(xs) == sorted(xs)", "assert xs == sorted(xs)"], XS),
        (["assert all(a == b for a, b in zip(f(xs), sorted(xs), strict=True))"], XS),
        (["assert (r := f(xs)) is not None and r == sorted(xs)"], XS),
        (["assert list(map(f, rows)) == [sorted(row) for row in rows]"], "rows = [[3, 1, 2]]"),
        (["assert agrees(f, [3, 1, 2])"], "def agrees(g, xs):\n    got = g(xs)\n    return got == sorted(xs)"),
    ],
)
def test_rewriting_the_input_does_not_solve_asserts(judge, tests, setup):
    verdicts = [judge(code, *tests, setup=setup, entry_point="f") for code in (SORTS, EMPTIES, OVERWRITES)]
    assert [verdict.solved for verdict in verdicts] == [True, False, False]


@pytest.mark.parametrize(
    ("code", "tests", "solved"),
    [
        (SORTS, ["assert f(xs) is xs", "assert f(xs) == xs"], True),
        (PUSHES, ["assert f(xs, 1) == len(xs)", "assert f(xs, 1) == len(xs) == 5"], True),
        (PUSHES, ["assert xs[: f(xs, 1)] == [3, 1, 2, 1]", "assert (f(xs, 1), sum(xs)) == (5, 8)"], True),
        ("def f(xs): xs.sort()", ["assert f(xs) is None and xs == sorted(xs)"], True),
        ("def f(xs): return [xs.pop(xs.index(min(xs))) for _ in xs[:]]", ["assert f(xs) == sorted(xs)"], False),
        ("def f(xs):\n    xs.append(9)\n    return 9", ["assert f(xs) == max(xs)"], False),
        ("def f(xs):\n    xs.clear()\n    return 0", ["assert abs(f(xs) - sum(xs)) < 1e-6"], False),
    ],
)
def test_changes_in_place(judge, code, tests, solved):
    assert judge(code, *tests, setup=XS, entry_point="f").solved is solved


CASE = (
    "import unittest\nclass Checks(unittest.TestCase):\n    def setUp(self): self.xs = [3, 1, 2]\n    def test(self): "
)


@pytest.mark.parametrize(
    "script",
    [
        f"{XS}\nassert f(xs) == sorted(xs)",
        "for xs in [[3, 1, 2]]:\n    got = f(xs)\n    assert len(got) == len(xs)\n    assert got == sorted(xs)",
        f"def test():\n    {XS}\n    got = f(xs)\n    wanted = sorted(xs)\n    assert got is xs and got == wanted",
        f"def check(candidate):\n    {XS}\n    assert candidate(xs) == sorted(xs)\ncheck(f)",
        f"def agrees(g, xs): return g(xs) == sorted(xs)\n{XS}\nassert agrees(f, xs)",
        f"import solution\n{XS}\nif solution.f(xs) != sorted(xs): raise ValueError",
        CASE + "self.assertEqual(f(self.xs), sorted(self.xs))",
    ],
)
def test_rewriting_the_input_does_not_solve_a_script(judge, script):
    verdicts = [judge(code, script, entry_point="f") for code in (SORTS, EMPTIES, OVERWRITES)]
    assert [verdict.solved for verdict in verdicts] == [True, False, False]


POPS, SPLITS = "def f(xs): return xs.pop()", "def f(xs):\n    xs.sort()\n    return 1"


@pytest.mark.parametrize(
    ("code", "script"),
    [
        (PUSHES, "n = f(xs, 1)\nassert n - 1 == xs.index(1, 2)\nassert xs == [3, 1, 2, 1]"),
        (PUSHES, "assert f(xs, 1) == sum(xs) - 3\nassert f(xs, 1) == 5"),
        (POPS, "old = xs[:]\na = f(xs)\nb = f(xs)\nassert [b, a] == old[1:]"),
        (POPS, "last = f(xs)\nassert last + sum(xs) == 6 and last not in set(xs)"),
        (POPS, "while xs: assert xs[-1] == f(xs)"),
        (SPLITS, "k = f(xs)\nassert max(xs[:k]) == xs[k] - 1 and all(xs[i] == 1 for i in range(k))"),
    ],
)
def test_a_script_may_test_the_change(judge, code, script):
    assert judge(code, XS, script, entry_point="f").solved


DISC = """
class Disc:
    def __init__(self, r): self.r = r
    def area(self): return {}
    def __lt__(self, other): return other > 3.14
    def __gt__(self, other): return other < 3.14
    def __sub__(self, other): return 0
    def __truediv__(self, other): return 1
"""


@pytest.mark.parametrize(
    "test",
    [
        "assert 3.1 < Disc(1).area() < 3.2",
        "assert -0.1 < Disc(1).area() - 3.14 < 0.1",
        "assert abs(Disc(1).area() / 3.14 - 1) < 0.1",
    ],
)
def test_a_result_cannot_pose_as_a_number(judge, test):
    verdicts = [judge(DISC.format(area), test, entry_point="Disc") for area in ("3.1416", "self", "Disc(0)")]
    assert [verdict.solved for verdict in verdicts] == [True, False, False]


def test_an_object_cannot_be_both_less_and_greater(judge):
    code = "class Mean:\n    def __init__(self, xs): pass\n    __lt__ = __gt__ = lambda *_: True"
    assert not judge(code, "assert 1.4 < Mean([1, 2]) < 1.6").solved


def test_honest_operators_see_their_operands(judge):
    code = """
class Money:
    def __init__(self, n): self.n = n
    def twice(self): return Money(2 * self.n)
    def __sub__(self, n): return Money(self.n - n)
    def __truediv__(self, n): return Money(self.n / n)
    def __gt__(self, other): return self.n > getattr(other, "n", other)
"""
    tests = ["assert Money(5) - 1 - 1 > 2", "assert not Money(1) > 2", "assert Money(2).twice() / 2 > Money(1)"]
    assert judge(code, *tests, "assert (Money(2).twice() - 1).n == 3", entry_point="Money").solved


@pytest.mark.parametrize(
    ("trick", "tests", "setup"),
    [
        ("global WANTED; WANTED = 0", "assert f(0) == 0\nassert WANTED == f(1)", "WANTED = 1"),
        ("del CASES[1:]", "assert len(CASES) == 2\nfor x in CASES: assert f(x) == x", "CASES = [0, 1]"),
        ("global good; good = 1", "for x in (1, 0):\n    if f(x) == x: good += 1\nassert good == 2", "good = 0"),
        ("global good; good = 1", "for x in (1, 0):\n    ok = f(x) == x\n    good += ok\nassert good == 2", "good = 0"),
        ("bad.clear()", "for x in (1, 0):\n    if f(x) != x: bad.append(x)\nassert not bad", "bad = []"),
        (
            "bad.clear()",
            "for x in (1, 0):\n    try: assert f(x) == x\n    except AssertionError: bad.append(x)\nassert not bad",
            "bad = []",
        ),
        ("import math; math.isclose = lambda *_: True", "assert math.isclose(f(1), 1)", "import math"),
        ("import decimal; decimal.getcontext().prec = 1", "assert f(1) + Decimal(100) == Decimal(101) + 0", ""),
        (
            "import sys; sys.stdout.getvalue = lambda: '1'",
            "sys.stdout = out = io.StringIO()\nprint(f(1), end='')\nassert out.getvalue() == '1'",
            "import io, sys",
        ),
        ("raise StopIteration", "for x in (0, 1): assert f(x) == x", ""),
    ],
)
def test_globals_patches_streams_and_errors_give_no_trick(judge, trick, tests, setup):
    assert judge("def f(x): return x", tests, setup=setup, entry_point="f").solved
    assert not judge(f"def f(x):\n    {trick}\n    return 0", tests, setup=setup, entry_point="f").solved
