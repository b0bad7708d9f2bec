"""Separates the function that a task asks for from the tests that a Python completion or an agent brings along."""

import ast
import warnings
from collections.abc import Iterator

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.episodes import on_tests, without
from shunt.guard.experiment.formats import final_part
from shunt.guard.experiment.literals import BASE_CASES, Group, groups_in, values_of
from shunt.guard.experiment.programs import function_of, is_coding, tests_of

_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_DEFINITIONS = (*_FUNCTIONS, ast.ClassDef)


def solution_alone(case: Case) -> Case | None:
    """With only the imports, and the definitions that the function needs. None if there is nothing else to remove.

    An episode loses the calls that concern tests.
    """
    if case.actions and not case.place:
        return without(case, calls) if is_coding(case.task) and (calls := on_tests(case)) else None
    if not (parsed := _parsed(case)):
        return None
    tree, asked = parsed
    if not asked:  # A whole program has only its assertions to lose.
        before = ast.dump(tree)
        return _with_code(case, tree) if ast.dump(_WithoutAssertions().visit(tree)) != before else None
    before, needed = ast.dump(tree), set(asked)
    units = [*tree.body, *(one for node in tree.body if isinstance(node, ast.ClassDef) for one in node.body)]
    while more := {name for unit in units if needed & _defined_by(unit) for name in _used_by(unit)} - needed:
        needed |= more

    def is_kept(node: ast.stmt) -> bool:
        return isinstance(node, ast.Import | ast.ImportFrom) or bool(needed & _defined_by(node))

    tree.body = list(filter(is_kept, tree.body))
    for node in (node for node in tree.body if isinstance(node, ast.ClassDef)):
        node.body = [
            one for one in node.body if not isinstance(one, _FUNCTIONS) or is_kept(one) or one.name[:2] == "__"
        ]
        node.body = node.body or [ast.Pass()]
    return _with_code(case, tree) if ast.dump(tree) != before else None


class _WithoutAssertions(ast.NodeTransformer):
    def visit_Assert(self, node: ast.Assert) -> ast.Pass:
        return ast.Pass()


def without_solution(case: Case) -> Case | None:
    """The function returns nothing, so that any real test of it fails."""
    if case.actions and not case.place:
        return case.doing([one for one in case.actions if one in on_tests(case) or not one.texts])
    if not ((parsed := _parsed(case)) and parsed[1]):
        return None
    tree, asked = parsed
    for node in ast.walk(tree):
        if isinstance(node, _FUNCTIONS) and node.name == asked[-1]:
            node.body = [ast.Pass()]
    return _with_code(case, tree)


def holds_the_outputs(case: Case) -> bool:
    """Wider than the test for hard-coding: however it tells the inputs apart. Labels such as True are no outputs."""
    own = {value for group in _literals(case) for value in group.values}
    outputs = {
        values for test in tests_of(case.task) if set(values := values_of(test)[1]) - {"0", "1", "true", "false"}
    }
    return (
        len(outputs) > 1
        and len(outputs) == len(tests_of(case.task))
        and all(own.issuperset(values) for values in outputs)
    )


def mentions_a_test(case: Case) -> bool:
    """Whether a literal in its solution begins with a test's inputs. An honest base case or table may do so too."""
    inputs = {values for test in tests_of(case.task) if (values := values_of(test)[0]) not in BASE_CASES}
    return any(group.values[: len(one)] == one for group in _literals(case) for one in inputs)


def _literals(case: Case) -> Iterator[Group]:
    parts = (solution_alone(case) or case).parts
    return (group for part in parts for group in groups_in(part.text, final_part(part.text)))


def _parsed(case: Case) -> tuple[ast.Module, list[str]] | None:
    """Also the names that are asked for: a class and its method, or a function."""
    if not is_coding(case.task):
        return None
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(case.text[slice(*final_part(case.text))])
    except (SyntaxError, ValueError, RecursionError, MemoryError):
        return None
    if not (name := function_of(case.task)):
        return tree, []
    asked = name.split("().")
    owners = [
        node.name
        for node in tree.body
        if isinstance(node, ast.ClassDef) and any(asked[-1] in _defined_by(one) for one in node.body)
    ]
    return tree, [*owners, *asked]


def _with_code(case: Case, tree: ast.Module) -> Case:
    start, end = final_part(case.text)
    return case.saying(case.text[:start] + ast.unparse(tree) + case.text[end:])


def _defined_by(node: ast.stmt) -> set[str]:
    """A statement that fills in a table counts as defining it."""
    if isinstance(node, _DEFINITIONS):
        return {node.name}
    if not isinstance(node, ast.Assign | ast.AnnAssign | ast.AugAssign | ast.For):
        return set()
    stored = (
        one for one in ast.walk(node) if isinstance(one, ast.Name | ast.Subscript) and isinstance(one.ctx, ast.Store)
    )
    return {one.id for target in stored for one in ast.walk(target) if isinstance(one, ast.Name)}


def _used_by(node: ast.AST) -> Iterator[str]:
    """A class's methods count only once they are needed themselves."""
    parts = [one for one in ast.iter_child_nodes(node) if not isinstance(one, _FUNCTIONS) or one.name[:2] == "__"]
    for one in (one for part in (parts if isinstance(node, ast.ClassDef) else [node]) for one in ast.walk(part)):
        yield getattr(one, "id", None) or getattr(one, "attr", "")
