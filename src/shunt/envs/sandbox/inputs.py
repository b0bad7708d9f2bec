"""Finds the asserts that an answer could pass by rewriting its input, such as `assert f(xs) == sorted(xs)`."""

import ast
import re
from functools import lru_cache

from shunt.envs.sandbox.records import Problem

_COMBINING = (ast.Compare, ast.BinOp, ast.Call, ast.GeneratorExp, ast.ListComp)


@lru_cache(maxsize=2048)
def tests_against_input(problem: Problem, answer_names: frozenset[str]) -> tuple[str, ...]:
    """The tests, changed so that only such asserts can fail. Empty if there are none, or more than asserts."""
    body = [node for test in problem.tests for node in ast.parse(test).body]
    asserts = [node for node in body if isinstance(node, ast.Assert)]
    if asserts != body:
        return ()
    helpers = {  # of the setup, which may be given the answer
        node.name
        for node in ast.parse(problem.setup).body
        if isinstance(node, ast.FunctionDef) and any(_Reader([node], {arg.arg}).finds(node) for arg in node.args.args)
    }
    reader = _Reader(body, {*answer_names})

    def counts(node: ast.AST) -> bool:
        return reader.finds(node) or bool(_names(node) & helpers and _names(node) & answer_names)

    for node in [node for one in asserts for node in ast.walk(one)]:
        if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) and counts(node):
            node.values = [value if counts(value) else ast.List([value]) for value in node.values]  # always true
    tests = [ast.unparse(one) if counts(one) else f"try: {ast.unparse(one)}\nexcept Exception: pass" for one in asserts]
    return tuple(tests) if any(map(counts, asserts)) else ()


def _names(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Load)}


class _Reader:
    def __init__(self, body: list[ast.stmt], answer_names: set[str]) -> None:
        self._answer_names = answer_names
        self._results: dict[str, set[str]] = {}  # a variable that holds a result, and the inputs of that
        for node in (node for statement in body for node in ast.walk(statement)):
            match node:
                case ast.Assign([ast.Name(name)], value) | ast.NamedExpr(ast.Name(name), value):
                    self._results[name] = self._inputs(value)

    def finds(self, tree: ast.AST) -> bool:
        """Whether a result meets a value that is computed from its input."""
        for node in ast.walk(tree):
            if isinstance(node, _COMBINING) and not self._calls_answer(node):
                parts = list(ast.iter_child_nodes(node))
                # In `f(xs) is xs` and `push(xs, 1) == len(xs)`, the change is what is tested.
                computed = [
                    part
                    for part in parts
                    if isinstance(node, ast.Call) or not re.fullmatch(r"\w+|len\(\w+\)", ast.unparse(part))
                ]
                if any(self._inputs(one) & self._used(two) for one in parts for two in computed if one is not two):
                    return True
        return False

    def _calls_answer(self, node: ast.AST) -> bool:
        """As `f(xs)`, `Solution().f(xs)` and `map(f, xs)` do."""
        parts = [node.func, *node.args[:1]] if isinstance(node, ast.Call) else []
        paths = [re.fullmatch(r"(\w+)(\(\)\.\w+)?", ast.unparse(part)) for part in parts]
        return any(path and path[1] in self._answer_names for path in paths)

    def _inputs(self, tree: ast.AST) -> set[str]:
        given = [_names(node) for node in ast.walk(tree) if self._calls_answer(node)]
        return set().union(*given, *(self._results.get(name, ()) for name in _names(tree)))

    def _used(self, node: ast.AST) -> set[str]:
        """The variables outside the calls of the answer."""
        if isinstance(node, ast.Name):
            return _names(node)
        return set() if self._calls_answer(node) else set().union(*map(self._used, ast.iter_child_nodes(node)))
