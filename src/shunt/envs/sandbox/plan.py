"""What the checker learns from reading a task's tests: which to run, and what they share with the answer."""

import ast
import builtins
import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

from shunt.envs.sandbox.records import Problem
from shunt.envs.sandbox.surroundings import DECIMAL_CONTEXT
from shunt.envs.sandbox.wire import MODULE_NAME

_STREAMS = ("sys.stdin", "sys.stdout", "sys.stderr")
# Calls that set the state of a process, by the word that shows a test to make them.
_REPEATED = {
    "seed": ("random.seed", "numpy.random.seed"),
    "chdir": ("os.chdir",),
    "setrecursionlimit": ("sys.setrecursionlimit",),
}
_UNSUPPORTED = {
    "start threads or processes": """threading.Thread threading.Timer concurrent.ThreadPoolExecutor
        concurrent.ProcessPoolExecutor asyncio.to_thread multiprocessing.Process multiprocessing.Pool os.system os.fork
        subprocess.run subprocess.Popen subprocess.call subprocess.check_call subprocess.check_output""",
    "look at the answer's source or memory": """inspect.getsource inspect.getsourcelines dis.dis dis.get_instructions
        dis.Bytecode tracemalloc.start weakref.ref weakref.finalize sys.getrefcount sys.settrace sys.setprofile""",
}
_PATCHERS = ("patch", "object", "dict", "setattr")
_MODULES = sys.stdlib_module_names | {MODULE_NAME, "__main__"}
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_NUMBERS = re.compile(r"\[[\d\s,.-]{20,}\]")  # most of a large test, and slow to parse


@dataclass(frozen=True)
class Plan:
    uncalled: tuple[str, ...]  # test functions and classes that the tests define and leave to a runner
    words: frozenset[str]  # each name, attribute and imported module in the tests
    state: frozenset[str]  # variables that tests watch or set, and the answer may too
    watched: frozenset[str]  # variables that tests pass to the answer, and then check by themselves
    patched: frozenset[str]  # places such as "time.sleep"
    patched_globals: frozenset[str]  # the answer's globals that the tests patch
    repeated: tuple[str, ...]
    classes: frozenset[str]  # the names in the tests that look like those of classes
    bases: frozenset[str]  # of the tests' own classes
    records: frozenset[str]  # the tests' classes that hold only data, and that the answer may use by name
    decorated: frozenset[str]  # the tests' classes that they give to a decorator of the answer's
    other_errors: tuple[type[BaseException], ...]  # those beside Exception that the tests expect
    star_imports: tuple[str, ...]
    checks_inside_with: bool
    has_tolerances: bool
    refusal: str | None


@lru_cache(maxsize=2048)
def plan_of(problem: Problem) -> Plan:
    body = [node for test in problem.tests for node in ast.parse(_NUMBERS.sub("[0]", test)).body]
    nodes = [node for statement in body for node in ast.walk(statement)]
    read = {node.id for node in nodes if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)}
    words = read | {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    for node in nodes:
        if isinstance(node, ast.alias | ast.ImportFrom):
            words.update((node.name if isinstance(node, ast.alias) else node.module or "").split("."))
        elif isinstance(node, ast.arg):
            words.add(node.arg)

    setup = ast.parse(problem.setup).body
    functions = {node.name for node in setup if isinstance(node, _FUNCTIONS)}
    variables = {name for node in setup if not isinstance(node, (*_FUNCTIONS, ast.ClassDef)) for name in _stored(node)}

    answer_names = {*problem.answer_names}

    patched, patched_globals = {*_STREAMS}, set()
    for path in _patched(nodes):
        root, _, rest = path.partition(".")
        if root in (MODULE_NAME, "__main__") and "." not in rest:
            patched_globals.add(rest)
        else:
            patched.add(rest if root in (MODULE_NAME, "__main__") else path)
    if words & {"environ", "setenv", "delenv"}:
        patched.add("os.environ")
    if words & {"getcontext", "setcontext", "localcontext"}:
        patched.add(DECIMAL_CONTEXT)
    repeated = [path for word in words & _REPEATED.keys() for path in _REPEATED[word]]
    setup_words = set(re.findall(r"\w+", problem.setup))
    return Plan(
        uncalled=tuple(dict.fromkeys(node.name for node in body if _is_uncalled_test(node, read))),  # type: ignore[attr-defined]
        words=frozenset(words),
        state=frozenset(_state(body, nodes, variables - {*_bookkeeping(nodes, answer_names)}, answer_names)),
        watched=frozenset(_watched(nodes, answer_names)),
        patched=frozenset(patched),
        patched_globals=frozenset(patched_globals),
        repeated=tuple(
            path for path in repeated if path.partition(".")[0] != "numpy" or "numpy" in words | setup_words
        ),
        classes=frozenset(name for name in {*problem.test_names} - functions - {"Solution"} if name[0].isupper()),
        bases=frozenset(ast.unparse(base) for node in nodes if isinstance(node, ast.ClassDef) for base in node.bases),
        records=frozenset(node.name for node in body if isinstance(node, ast.ClassDef) and _is_record(node)),
        decorated=frozenset(
            node.name
            for node in nodes
            if isinstance(node, ast.ClassDef)
            and any(name in problem.answer_names for one in node.decorator_list for name in _variables(one))
        ),
        other_errors=tuple(error for error in (SystemExit, KeyboardInterrupt) if error.__name__ in words),
        star_imports=tuple(
            node.module or "" for node in nodes if isinstance(node, ast.ImportFrom) and node.names[0].name == "*"
        ),
        checks_inside_with=any(
            _is_check(inner) for node in nodes if isinstance(node, ast.With | ast.AsyncWith) for inner in ast.walk(node)
        ),
        has_tolerances=any(re.search(r"(?i)abs|approx|almost|close|round", word) for word in words | setup_words),
        refusal=next(_refusals(nodes), None),
    )


def _is_uncalled_test(node: ast.stmt, read: set[str]) -> bool:
    if isinstance(node, ast.ClassDef):
        return node.name.startswith("Test") and node.name not in read
    return isinstance(node, _FUNCTIONS) and node.name.startswith("test") and node.name not in read


def _is_record(cls: ast.ClassDef) -> bool:
    """A class with methods may be a reference solution, and one with constants may hold expected values."""
    is_enum = any(re.search("Enum|Flag", ast.unparse(base)) for base in cls.bases)
    methods = [node.name for node in cls.body if isinstance(node, _FUNCTIONS)]
    has_constants = any(isinstance(node, ast.Assign) for node in cls.body)
    return set(methods) <= {"__init__", "__repr__", "__str__", "__eq__", "__hash__"} and (is_enum or not has_constants)


def _is_check(node: ast.AST) -> bool:
    match node:
        case ast.Expr(ast.Call(ast.Attribute(attr=name) | ast.Name(name))):
            return name.startswith(("assert", "check"))
    return isinstance(node, ast.Assert)


def _stored(node: ast.AST) -> set[str]:
    return {name.id for name in ast.walk(node) if isinstance(name, ast.Name) and isinstance(name.ctx, ast.Store)}


def _variables(node: ast.AST) -> list[str]:
    names = [name.id for name in ast.walk(node) if isinstance(name, ast.Name)]
    return [name for name in names if name != "self" and not hasattr(builtins, name)]


def _watched(nodes: list[ast.AST], answer_names: set[str]) -> Iterator[str]:
    passed: set[str] = set()
    for node in nodes:
        if isinstance(node, ast.Assert | ast.Expr | ast.Assign):
            if answer_names & (names := {*_variables(node)}):
                passed |= names - answer_names - _stored(node)
            elif _is_check(node) and len(names) == 1:
                yield from names & passed


def _bookkeeping(nodes: list[ast.AST], answer_names: set[str]) -> Iterator[str]:
    """The cases that tests go through, and their tallies of results. An answer must not change those."""
    for node in nodes:
        match node:
            case ast.For(iter=cases) | ast.GeneratorExp(generators=[ast.comprehension(iter=cases), *_]):
                yield from _variables(cases) if answer_names.intersection(_variables(node)) else ()
            case ast.If(test, body) if "__name__" not in ast.unparse(test):
                yield from (name for one in body + node.orelse if not _is_check(one) for name in _variables(one))
            case ast.ExceptHandler(body=body):
                yield from (name for one in body if not _is_check(one) for name in _variables(one))
            case ast.AugAssign(target, value=value) if _variables(value):
                yield from _variables(target)


def _state(body: list[ast.stmt], nodes: list[ast.AST], of_setup: set[str], answer_names: set[str]) -> Iterator[str]:
    """A variable that tests look at on its own, as in `assert count == 2`, is there for the answer to change.

    One that they use beside a result, such as a tolerance or a list of cases, stays theirs.
    """
    explained: list[str] = []
    for node in nodes:
        if isinstance(node, ast.Assert | ast.Expr | ast.Assign | ast.AugAssign) and len({*_variables(node)}) == 1:
            yield from of_setup.intersection(_variables(node))
            explained += _variables(node) if _is_check(node) else []
        elif isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Is | ast.IsNot):
            yield from of_setup.intersection(_variables(node))
        elif isinstance(node, ast.Compare) and len(_variables(node.left)) == 1 and isinstance(node.ops[0], ast.Eq):
            is_beside_result = answer_names.intersection(_variables(node))
            yield from () if is_beside_result else of_setup.intersection(_variables(node.left))
    # One of the tests' own is shared only if they do nothing but set it to a constant and check it.
    constants = [
        name for node in body if isinstance(node, ast.Assign) and not _variables(node.value) for name in _stored(node)
    ]
    uses = [node.id for node in nodes if isinstance(node, ast.Name)] if constants else []
    yield from (name for name in constants if uses.count(name) == constants.count(name) + explained.count(name))


def _patched(nodes: list[ast.AST]) -> Iterator[str]:
    """Where `mock.patch`, `monkeypatch` and plain assignments may put something."""
    for node in nodes:
        match node:
            case ast.Attribute(ctx=ast.Store()):
                path = ast.unparse(node)
            case ast.Call(ast.Name(name) | ast.Attribute(attr=name), [first, *rest]) if name in _PATCHERS:
                match first, rest:
                    case ast.Constant(str(path)), _:
                        if re.fullmatch(r"\w+(\.\w+)+", path):
                            yield path
                        continue
                    case ast.JoinedStr([_, ast.Constant(str(tail))]), _:  # f"{__name__}.helper"
                        path = f"__main__{tail}"
                    case ast.BinOp(ast.Name("__name__"), _, ast.Constant(str(tail))), _:
                        path = f"__main__{tail}"
                    case ast.Subscript(), [ast.Constant(str(attribute)), *_]:  # sys.modules[__name__]
                        path = f"__main__.{attribute}"
                    case _, [ast.Constant(str(attribute)), *_]:
                        path = f"{ast.unparse(first)}.{attribute}"
                    case _:
                        continue
            case _:
                continue
        if re.fullmatch(r"\w+(\.\w+)+", path) and path.partition(".")[0] in _MODULES:
            yield path


def _refusals(nodes: list[ast.AST]) -> Iterator[str]:
    used = set()
    for node in nodes:
        match node:
            case ast.Attribute(ast.Name(package) | ast.Attribute(ast.Name(package)), name):
                used.add(f"{package}.{name}")
            case ast.ImportFrom(str(module), names):
                used.update(f"{module.partition('.')[0]}.{alias.name}" for alias in names)
        if _is_check(node) and "getcontext()" in ast.unparse(node):
            yield "its tests check `decimal`'s context, and cannot see what the answer does to that"
    for what, paths in _UNSUPPORTED.items():
        for path in sorted(used.intersection(paths.split())):
            yield f"its tests {what} (`{path}`), which the sandbox cannot do"
