"""Finds the checks that an answer could pass by rewriting its input, such as `assert f(xs) == sorted(xs)`."""

import ast
import re
from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from shunt.envs.sandbox.records import Problem

FAILED = "__failed_on_copies__"  # a global that the tests set
_NOTE_FAILURE = f"globals()[{FAILED!r}] = True"
_COMBINING = (ast.Compare, ast.BinOp, ast.Call, ast.GeneratorExp, ast.ListComp)


@lru_cache(maxsize=2048)
def tests_against_input(problem: Problem, answer_names: frozenset[str]) -> tuple[str, ...]:
    """The tests, for an answer that gets copies. Such a check sets FAILED if it fails. Empty if there is none.

    Of tests that are only asserts, no other can fail. A script may be about the changes, and then raises without them.
    """
    tree = ast.parse("\n".join(problem.tests))
    is_script = not all(isinstance(node, ast.Assert) for node in tree.body)
    names = {*answer_names, problem.entry_point.rpartition(".")[2]}
    functions = [node for node in ast.parse(problem.setup).body + tree.body if isinstance(node, ast.FunctionDef)]
    for call in [node for node in ast.walk(tree) if isinstance(node, ast.Call)]:  # as in `check(f)`
        parameters = [arg.arg for one in functions if one.name == _path(call.func) for arg in one.args.args]
        given = zip(parameters, call.args, strict=False)
        names |= {name for name, value in given if _path(value) in names}
    helpers = {  # which may be given the answer
        node.name for node in functions if any(_Reader({arg.arg}, is_script).finds(node) for arg in node.args.args)
    }
    reader = _Reader(names, is_script)
    loops = {name for node in ast.walk(tree) if isinstance(node, ast.While) for name in _names(node.test)}
    inputs = reader.inputs(tree)
    if not (inputs or helpers) or loops & inputs:  # Such a loop might never end.
        return ()
    text = ast.unparse(_Rewriter(reader, helpers).visit(tree))
    return (text,) if FAILED in text else ()


def _names(node: ast.AST) -> set[str]:
    """With `self.xs` as one."""
    if isinstance(node, ast.Name | ast.Attribute) and re.fullmatch(r"(self\.)?\w+", name := ast.unparse(node)):
        return {name} if isinstance(node.ctx, ast.Load) else set()
    return set().union(*map(_names, ast.iter_child_nodes(node)))


def _path(node: ast.AST) -> str:
    """Of `f`, `solution.f` and `Solution().f`, the last name."""
    return node.attr if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def _equates(node: ast.AST) -> bool:
    match node:
        case ast.Compare(ops=operators):
            return all(isinstance(one, ast.Eq | ast.NotEq) for one in operators)
        case ast.Call(function):
            return not re.match(r"assert(?![a-z_]|(?!Not)\w*Equal)", _path(function))
    return isinstance(node, ast.BinOp) and isinstance(node.op, ast.Sub)


class _Reader:
    """Follows the tests' variables, in the order of the text."""

    def __init__(self, answer_names: set[str], is_script: bool) -> None:
        self.answer_names, self.is_script = answer_names, is_script
        self._results: dict[str, set[str]] = {}  # a variable that holds a result, and the inputs of that
        self._computed: dict[str, set[str]] = {}  # one that is computed from such inputs after the call

    def follow(self, tree: ast.AST) -> None:
        for node in ast.walk(tree):
            match node:
                case ast.Assign([target], value) | ast.NamedExpr(target, value):
                    given = set().union(*self._results.values())
                    is_object = isinstance(value, ast.Call) and _path(value.func)[:1].isupper()  # It may be a view.
                    for name in map(ast.unparse, getattr(target, "elts", [target])):
                        self._computed[name] = self._used(value) & given
                        self._results[name] = set() if is_object else self.inputs(value)

    def forget(self) -> None:
        self._results, self._computed = {}, {}

    def finds(self, tree: ast.AST) -> bool:
        """Whether a result meets a value that is computed from its input."""
        self.follow(tree)
        for node, result, other in self._meetings(tree):
            # In `f(xs) is xs` and `push(xs, 1) == len(xs)`, the change is what is tested.
            is_bare = re.fullmatch(r"[\w.]+|len\([\w.]+\)", text := ast.unparse(other)) and not self._computed.get(text)
            if not self.is_script and (isinstance(node, ast.Call) or not is_bare):
                return True
            # So it is in a script's `k = partition(xs)` and `max(xs[:k]) <= xs[k]`.
            is_apart = self.inputs(result) - self._used(result) and not self.inputs(other)
            if self.is_script and not is_bare and is_apart and _equates(node):
                return True
        return False

    def meets(self, tree: ast.AST) -> bool:
        """Whether a result meets its input in any way."""
        return any(self._meetings(tree))

    def _meetings(self, tree: ast.AST) -> Iterator[tuple[ast.AST, ast.AST, ast.AST]]:
        for node in ast.walk(tree):
            if isinstance(node, _COMBINING) and not self._calls_answer(node):
                parts = list(ast.iter_child_nodes(node))
                for result in filter(self.inputs, parts):
                    others = [part for part in parts if part is not result and self.inputs(result) & self._used(part)]
                    yield from ((node, result, other) for other in others)

    def _calls_answer(self, node: ast.AST) -> bool:
        """As `f(xs)`, `Solution().f(xs)` and `map(f, xs)` do."""
        parts = [node.func, *node.args[:1]] if isinstance(node, ast.Call) else []
        paths = [re.fullmatch(r"(\w+)\(\)\.\w+", ast.unparse(part)) for part in parts]
        return not self.answer_names.isdisjoint([*map(_path, parts), *(path[1] for path in paths if path)])

    def inputs(self, tree: ast.AST) -> set[str]:
        calls: list[Any] = list(filter(self._calls_answer, ast.walk(tree)))
        given = [_names(argument) for call in calls for argument in (*call.args, *call.keywords)]
        return set().union(*given, *(self._results.get(name, ()) for name in _names(tree)))

    def _used(self, node: ast.AST) -> set[str]:
        """The variables outside the calls of the answer, and those that they were computed from."""
        if self._calls_answer(node):
            return set()
        own = {ast.unparse(node)} & _names(node) if isinstance(node, ast.Name | ast.Attribute) else set()
        sources = [self._computed.get(name, ()) for name in own]
        return own.union(*sources, *map(self._used, () if own else ast.iter_child_nodes(node)))


class _Rewriter(ast.NodeTransformer):
    def __init__(self, reader: _Reader, helpers: set[str]) -> None:
        self._reader, self._helpers = reader, helpers

    def visit(self, node: Any) -> Any:
        match node:
            case ast.Assert(ast.BoolOp(ast.And(), checks)):
                return [self._guarded(ast.Assert(check), check) for check in checks]
            case ast.Assert(check) | ast.If(check, [*_, ast.Raise()], []):
                return self._guarded(node, check)
            case ast.Expr(ast.Call(function) as check) if _path(function).startswith("assert"):
                return self._guarded(node, check)
            case ast.Assign():
                self._reader.follow(node)
            case ast.FunctionDef():
                self._reader.forget()
        return node if isinstance(node, ast.expr) else self.generic_visit(node)

    def _guarded(self, statement: ast.stmt, check: ast.expr) -> ast.stmt:
        counts = self._counts(check)
        if self._reader.is_script and not (counts or self._reader.meets(check)):
            return statement
        for node in list(ast.walk(check)) if counts and not isinstance(statement, ast.If) else ():
            if isinstance(node, ast.BoolOp) and isinstance(node.op, ast.And) and self._counts(node):
                node.values = [one if self._counts(one) else ast.List([one]) for one in node.values]  # always true
        guarded: Any = ast.parse(f"try: pass\nexcept Exception: {_NOTE_FAILURE if counts else 'pass'}").body[0]
        guarded.body = [statement]
        return guarded

    def _counts(self, check: ast.AST) -> bool:
        names = _names(check)
        return self._reader.finds(check) or bool(names & self._helpers and names & self._reader.answer_names)
