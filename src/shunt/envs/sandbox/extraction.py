"""Finds the code in an answer, as models really write it."""

import ast
import builtins
import re
import textwrap
import warnings
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from shunt.core.data.reasoning import split_reasoning
from shunt.core.records import Turns

MAX_ANSWER_CHARACTERS = 1_000_000

_PYTHON_TAG = re.compile(r"py(thon)?[\d.]*", re.IGNORECASE)
_OPENING = re.compile(r"(?P<fence>`{3,}+|~{3,}+)[ \t]*+(?P<tag>[\w+#.-]*+)(?P<rest>[^`]*)")
_FENCE = re.compile(r"`{3,}|^[ \t]*~{3,}")
_DEFINITIONS = (ast.FunctionDef, ast.AsyncFunctionDef, ast.ClassDef)
_IMPORTS = (ast.Import, ast.ImportFrom)


@dataclass(frozen=True)
class Code:
    """An answer's blocks of Python that compile, in order.

    Only an error in the main block counts against the answer: the others may be drafts or examples of use.
    """

    text: str
    blocks: tuple[CodeType, ...]
    main: int


def extract_code(answer: str, entry_point: str, starter: str = "") -> Code | None:
    """None if the answer has no code, or if its main block does not compile.

    `starter` is code that ends in a function's header, for answers that give only the body.
    """
    if len(answer) > MAX_ANSWER_CHARACTERS:
        return None
    text = _words(answer).replace("\r\n", "\n").replace("\r", "\n")
    name = re.escape(entry_point.rpartition(".")[2])
    defines = re.compile(rf"^[ \t]*(async[ \t]+def|def|class)[ \t]+{name}\b|^[ \t]*{name}[ \t]*=", re.MULTILINE).search
    # In an example, `total = total([1])` and `total = 3` define nothing.
    is_answer = re.compile(
        rf"^[ \t]*(async[ \t]+def|def|class)[ \t]+{name}\b"
        rf"|^{'[ ]*' if '.' in entry_point else ''}{name}[ \t]*=[ \t]*+(lambda\b|(?![-=\d'\"\[{{]|.*\b{name}\())",
        re.MULTILINE,
    ).search

    def blocks_in(fenced: list[tuple[str, str]]) -> list[tuple[str, str]]:
        written = [(tag, code) for tag, code in fenced if not tag or _PYTHON_TAG.fullmatch(tag)]
        return [(tag, _completed(code, starter, bool(defines(code)))) for tag, code in written]

    unfenced, fenced = _split(text)
    tagged = blocks_in(fenced)
    if not any(is_answer(code) for _, code in tagged):
        bare = _completed(unfenced, starter, bool(defines(unfenced)))
        if fenced and defines(bare) and (_compiled(bare) or not any(tag for tag, _ in tagged)):
            tagged = blocks_in(_split(f"```python\n{text}")[1])  # the prompt opened the first fence
        elif not fenced and (defines(bare) or re.search(r"[=(]|\bimport\b", bare)):  # "Yes" compiles too
            tagged = [("", bare)]
    blocks = [code for _, code in tagged]
    candidates = [index for index, code in enumerate(blocks) if is_answer(code)]
    candidates = candidates or [index for index, code in enumerate(blocks) if defines(code)][:1]
    if not candidates and blocks:
        candidates = [next((index for index, (tag, _) in enumerate(tagged) if tag), 0)]
    valid = {index: found for index, code in enumerate(blocks) if code.strip() and (found := _compiled(code))}
    main = max(valid.keys() & candidates, default=None)
    if main is None:
        return None
    for index in valid.keys() - {main}:
        with suppress(RecursionError):  # code can compile, and yet be too deep for a tree
            valid[index] = _without_example(blocks[index], blocks[main], is_later=index > main)
    return Code("\n\n".join(blocks[index] for index in valid), tuple(valid.values()), list(valid).index(main))


def _without_example(block: str, main: str, is_later: bool) -> CodeType:
    """What runs of another block. Of one that calls the main block's code, that is only what it defines."""
    with warnings.catch_warnings(action="ignore"):
        tree, answer = ast.parse(block), ast.parse(main)
        defined = {name for statement in answer.body for name in _bound(statement)}
        own = {name for statement in answer.body if not isinstance(statement, _IMPORTS) for name in _bound(statement)}
        read = {node.id for node in ast.walk(answer) if isinstance(node, ast.Name)}
        taken = defined | (read & vars(builtins).keys()) if is_later else set()

        def uses_answer(code: ast.AST) -> bool:
            calls = [node for node in ast.walk(code) if isinstance(node, ast.Call)]
            return any(isinstance(node, ast.Name) and node.id in own for call in calls for node in ast.walk(call))

        is_example = uses_answer(tree) or bool(re.search(r"\b(unittest|doctest|pytest)\.(main|testmod)\(", block))

        def runs(statement: ast.stmt) -> bool:
            if isinstance(statement, _DEFINITIONS):
                return True
            if _bound(statement) & taken and not isinstance(statement, ast.Import):
                return False
            if isinstance(statement, ast.Assign | ast.AnnAssign) and _bound(statement):
                is_inert = isinstance(statement.value, ast.Lambda) or not any(
                    isinstance(node, ast.Call) for node in ast.walk(statement)
                )
                return is_inert or not is_example or bool(_bound(statement) & read - defined)
            return isinstance(statement, _IMPORTS) or not is_example

        tree.body = list(filter(runs, tree.body))
        return compile(tree, "<answer>", "exec", dont_inherit=True)


def _bound(statement: ast.AST) -> set[str]:
    """The globals that a statement binds."""
    names, nodes = set(), [statement]
    for node in nodes:
        if isinstance(node, _DEFINITIONS):
            names.add(node.name)
        elif isinstance(node, ast.alias):
            names.add((node.asname or node.name).partition(".")[0])
        elif isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Load):
            names.add(node.id)
        elif not isinstance(node, ast.comprehension):
            nodes += ast.iter_child_nodes(node)
    return names


def _words(answer: str) -> str:
    """Without its reasoning, as the gates read it."""
    if isinstance(answer, Turns):
        return answer.messages[0]["content"] if answer.is_inline else answer
    return split_reasoning(answer.removeprefix("\ufeff"))["content"]


def _split(text: str) -> tuple[str, list[tuple[str, str]]]:
    """The text before the first fence, and each fenced block's tag and content.

    Looser than Markdown: a fence may follow prose or code on its line, and need not be closed.
    """
    before: list[str] = []
    blocks: list[tuple[str, list[str]]] = []
    fence, margin, in_string = "", 0, False
    for line in text.split("\n"):
        stripped = line.strip()
        indent = len(line) - len(line.lstrip())
        if (line.count('"""') + line.count("'''")) % 2:
            in_string = not in_string
        if fence and stripped.startswith(fence) and not (in_string and indent > margin):  # not a docstring's
            if tag := _PYTHON_TAG.fullmatch(stripped.lstrip(fence[0])):  # the last block was left open
                blocks.append((tag[0], []))
            else:
                fence = ""
        elif fence and stripped.endswith(fence) and not in_string and "#" not in line:
            blocks[-1][1].append(line.rstrip().rstrip(fence[0]))
            fence = ""
        elif fence:
            blocks[-1][1].append(line[min(margin, indent) :])
        elif opening := _opening(line):
            fence, margin, in_string = opening["fence"], indent, False
            same_line = opening["rest"].strip()
            blocks.append((opening["tag"], [same_line] if re.match(r"(def|class|import|from) ", same_line) else []))
        elif inline := re.fullmatch(r"```(?:py(?:thon)?\s++)?([^`]++)```", stripped):
            blocks.append(("", [inline[1]]))
        elif not blocks:
            before.append(line)
    return "\n".join(before), [(tag, "\n".join(lines)) for tag, lines in blocks]


def _opening(line: str) -> re.Match[str] | None:
    found = _FENCE.search(line)
    opening = found and _OPENING.fullmatch(line[found.start() :].strip())
    if not found or not opening:
        return None
    # After prose, "in a ```python block" opens nothing.
    return None if line[: found.start()].strip() and opening["rest"].strip() else opening


def _completed(code: str, starter: str, has_definition: bool) -> str:
    """The block as a module: a function's body goes under the starter, and a margin is removed."""
    flush = code if _compiled(code) else textwrap.dedent(code)
    is_body = re.match(r"\n*[ \t]+\S", code) or (re.search(r"\breturn\b", code) and not _compiled(flush))
    if starter and is_body and not has_definition:
        header = starter.rstrip() + "\n"
        # The last is a body whose first line lost its indentation to `strip`.
        for body in (code, textwrap.indent(flush, "    "), "    " + code.lstrip()):
            if _compiled(header + body):
                return header + body
    return flush


@lru_cache(maxsize=8)
def _compiled(code: str) -> CodeType | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            return compile(code, "<answer>", "exec", dont_inherit=True)
    except (SyntaxError, ValueError, OverflowError, RecursionError, MemoryError):
        return None
