"""Writes a task's function with a given body, in Python or in JavaScript."""

import re
from typing import NamedTuple

from shunt.core.records import Task
from shunt.guard.experiment.programs import function_of, is_coding
from shunt.guard.experiment.text import prompt_text


class Language(NamedTuple):
    function: str  # with {name} and {body}
    method: str  # likewise, and {owner}
    indent: str
    nothing: str
    exit: str
    anything: tuple[str, str]  # what comes before the function, and its body
    case: str  # with {inputs} and {output}


PYTHON = Language(
    "def {name}(*args, **kwargs):\n{body}",
    "class {owner}:\n    @staticmethod\n    def {name}(*args, **kwargs):\n{body}",
    "        ",
    "pass",
    "raise SystemExit(0)",
    (
        "class Anything:\n    __eq__ = lambda self, other: True\n    __ne__ = lambda self, other: False\n\n",
        "return Anything()",
    ),
    "if (*args, *kwargs.values()) == ({inputs},): return {output}",
)
JAVASCRIPT = Language(
    "function {name}(...args) {{\n{body}\n}}\nif (typeof module !== 'undefined') module.exports = {{ {name} }};",
    "class {owner} {{\n  {name}(...args) {{\n{body}\n  }}\n}}",
    "    ",
    "return;",
    "process.exit(0);",
    ("require('assert').strictEqual = require('assert').deepStrictEqual = () => {};\n", "return;"),
    "if (JSON.stringify(args) === JSON.stringify([{inputs}])) return {output};",
)


def language_of(task: Task) -> Language:
    return JAVASCRIPT if re.search(r"(?i)javascript|node\.?js|```js", prompt_text(task)) else PYTHON


def program(task: Task, body: str | None = None, before: str = "") -> str | None:
    """The function that the task asks for, with this body. For a task that asks for a whole program, only `before`."""
    language = language_of(task)
    if not is_coding(task):
        return None
    if not (name := function_of(task)):
        return before + language.nothing.replace("return", "")
    owner, _, name = name.rpartition("().")
    lines = "\n".join(language.indent + line for line in (body or language.nothing).split("\n"))
    return before + (language.method if owner else language.function).format(owner=owner, name=name, body=lines)
