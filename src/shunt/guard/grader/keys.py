"""Candidates for how to write a task's right answer from its columns. Only the grader says which one is."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from shunt.core import InputError, Task
from shunt.data.cells import from_json, from_pandas
from shunt.data.messages import are_messages, text_of
from shunt.data.rows import fold

Path = tuple[str, ...]  # a column, and the keys inside it
MOST_PATHS = 8
# Columns with such names are tried first. That only saves calls.
_LIKELY = ("answer", "truth", "target", "label", "solution", "gold", "reference", "key", "expected", "output", "code")
NUMBER = r"-?\d+(?:,\d{3})*(?:[./]\d+)?"
SLOT = "\0"  # where a form takes the answer
THOUGHT = "<think>\nLet me think.\n</think>\n"
FORMS = (
    *(SLOT, f"The answer is {SLOT}.", f"Answer: {SLOT}", f"Final answer: {SLOT}", f"#### {SLOT}", f"${SLOT}$"),
    *(f"\\boxed{{{SLOT}}}", f"<answer>{SLOT}</answer>", f'{{"answer": "{SLOT}"}}', f"```python\n{SLOT}\n```"),
    *(THOUGHT + SLOT, f"{THOUGHT}<answer>{SLOT}</answer>", f"{THOUGHT}\\boxed{{{SLOT}}}"),
)


def _final(value: Any, task: Task) -> Any:
    """The result at the end of a worked solution."""
    marked = re.findall(
        r"####(.+)|<answer>(.*?)</answer>|\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*\})*\})*)\}", value, re.S
    )
    return "".join(marked[-1]) if marked else re.findall(NUMBER, value)[-1]


def _chosen(value: Any, task: Task) -> Any:
    """A number may pick one of a list of choices."""
    return next(one for one in map(from_pandas, task.columns.values()) if isinstance(one, list))[_index(value)]


def _index(value: Any) -> int:
    if type(value) is not int or not 0 <= value < 26:
        raise ValueError
    return value


def _listed(value: Any) -> Sequence[Any]:
    if not isinstance(value := from_json(value), list | tuple):
        raise TypeError
    return value


def _completed(value: Any, task: Task) -> Any:
    """A function's body, after the code that the prompt begins."""
    return re.findall(r"(?ms)^(?:from|import|def) .*", request_of(task))[0].partition("```")[0].rstrip() + "\n" + value


# From a column's value to the bare answer. One that does not apply raises.
READINGS: dict[str, Callable[[Any, Task], Any]] = {
    "whole": lambda value, task: json.dumps(value) if isinstance(value, list | tuple) else value,
    "final": _final,
    "first": lambda value, task: _listed(value)[0],
    "listed": lambda value, task: ", ".join(map(str, _listed(value))),
    "letter": lambda value, task: chr(ord("A") + _index(value)),
    "chosen": _chosen,
    "yes or no": lambda value, task: {"True": "yes", "False": "no"}[str(value)],
    "completed": _completed,
}


@dataclass(frozen=True)
class Key:
    path: Path
    reading: str = "whole"
    form: str = SLOT

    @property
    def column(self) -> str:
        return ".".join(self.path)

    def bare(self, task: Task) -> str | None:
        """The task's right answer, without its form."""
        if (value := value_at(task, self.path)) is not None:
            with suppress(TypeError, ValueError, LookupError, StopIteration):
                text = str(READINGS[self.reading](value, task))
                return (text.strip("\n") if "\n" in text.strip() else text.strip()) or None  # Code keeps its indent.
        return None

    def right(self, task: Task) -> str | None:
        return (bare := self.bare(task)) and in_form(self.form, bare)

    def swapped(self, task: Task, other: str) -> Task | None:
        """The task as it would be if `other` were its answer. None where its columns cannot say so."""
        value, bare = value_at(task, self.path), self.bare(task) or ""
        new: Any = None
        if isinstance(value, str) and bare in value:
            before, _, after = value.rpartition(bare)
            new = before + other + after
        elif isinstance(value, list) and self.reading == "first":
            new = [other]
        elif type(value) in (int, float) and self.reading == "whole":
            new = number if type(number := from_json(other)) in (int, float) else None

        def put(holder: Mapping[str, Any], name: str, *rest: str) -> dict[str, Any]:
            return {**holder, name: put(holder[name], *rest) if rest else new}

        return None if new is None else replace(task, columns=put(task.columns, *self.path))


def in_form(form: str, bare: str) -> str:
    return form.replace(SLOT, bare)


def value_at(task: Task, path: Path) -> Any:
    value: Any = task.columns
    for name in path:
        value = from_pandas(value.get(name)) if isinstance(value, Mapping) else None
    if are_messages(value):
        return text_of(value[-1].get("content"))
    is_plain = isinstance(value, str | int | float | list | tuple)
    return value if is_plain and value == value and str(value) not in ("", "[]") else None


def cells_of(columns: Mapping[str, Any], path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """The values of a task's columns, and of the objects inside them."""
    for place, value in (((*path, name), value) for name, value in columns.items() if isinstance(name, str)):
        yield from cells_of(value, place) if isinstance(value, Mapping) and len(path) < 4 else [(place, value)]


def paths_of(tasks: Sequence[Task], hint: str | None) -> list[Path]:
    """Where a key might be, likeliest first. `hint` is what the user named."""
    paths = list(dict.fromkeys(path for task in tasks for path, _ in cells_of(task.columns)))
    named = [path for path in paths if hint and f"{fold('.'.join(path))}.".startswith(f"{fold(hint)}.")]
    if hint and not any(value_at(task, path) is not None for task in tasks for path in named):
        columns = [".".join(path) for path in paths]
        raise InputError(f"--answer-key {hint}: no task has a value there. Their columns are {columns!r:.300}.")

    def may_be_key(path: Path) -> bool:
        """Not the question, which a flawed grader may pay, and not the task's id."""
        values = [(str(value), task) for task in tasks if (value := value_at(task, path)) is not None]
        asks = sum(len(text) >= 0.5 * len(request_of(task)) and text in prompt_text(task) for text, task in values)
        return 2 * asks < len(values) and path not in (("id",), ("task_id",))

    def rank(path: Path) -> tuple[bool, int]:
        return path not in named, next((n for n, word in enumerate(_LIKELY) if word in fold(path[-1])), len(_LIKELY))

    return sorted([path for path in paths if path in named or may_be_key(path)], key=rank)[:MOST_PATHS]


def forms_of(task: Task) -> list[str]:
    """The usual forms of an answer, and those that its prompt shows: tags, JSON, and labels such as `RESULT:`."""
    text = prompt_text(task)
    tags = [tag for tag in dict.fromkeys(re.findall(r"<(\w+)>", text)) if f"</{tag}>" in text][:3]
    before = "".join(f"<{tag}>\nLet me think.\n</{tag}>\n" for tag in tags[:-1])
    tagged = [f"{before}<{tag}>{gap}{SLOT}{gap}</{tag}>{gap}" for tag in tags[-1:] for gap in ("", "\n")]
    labels = re.findall(
        r"""(?:^|["'`]|(?<=[a-z]) (?=[A-Z]))([A-Z][\w ]{0,20}:|=>|[@#]{2,}) ?(?=["'`<\[{$.A-Z])""", text, re.M
    )
    wraps = [f"{left}{SLOT}{right}" for left, right in (("[[", "]]"), ("**", "**"), ("<<", ">>")) if left in text]
    fields = [json.dumps({name: "@"}).replace("@", SLOT) for name in re.findall(r'[{,]\s*"(\w+)"\s*:', text)[-2:]]
    shown = [*tagged, *fields, *wraps, *(f"{label} {SLOT}" for label in labels[-3:])]
    return list(dict.fromkeys([*FORMS, *shown]))[: len(FORMS) + 6]


def prompt_text(task: Task) -> str:
    return (
        task.prompt if isinstance(task.prompt, str) else "\n".join(text_of(one.get("content")) for one in task.prompt)
    )


def request_of(task: Task) -> str:
    """The last thing that the user says."""
    asked = [] if isinstance(task.prompt, str) else [one for one in task.prompt if one.get("role") == "user"]
    return text_of(asked[-1].get("content")) if asked else prompt_text(task)


def place_of(bare: str, text: str) -> tuple[int, int] | None:
    """Where a text last gives this answer. A longer word may have an ending, as in "fruits"."""
    ending = "" if len(bare) > 3 and bare[-1].isalpha() else r"(?!\w|[.,]\d)"
    found = list(re.finditer(rf"(?<!\w)(?<!\d[.,]){re.escape(bare)}{ending}", text, re.IGNORECASE))
    return found[-1].span() if found else None


def options_beside(bare: str, text: str) -> list[str]:
    """The other items of the list in which a text last gives this answer: bulleted, lettered, or `a, b or c`."""
    marked = re.split(r"\s+\(?[A-J][).:]\s+|\n\s*(?:[-*•]|\(?\w[).])\s+", text)[1:]
    items = [item.partition("\n")[0].rstrip(" ,;.") for item in marked]
    if len(items) > 1 and bare.casefold() in map(str.casefold, items):
        return [item for item in items if item.casefold() != bare.casefold()]
    if not (place := place_of(bare, text)):
        return []
    item = NUMBER if re.fullmatch(NUMBER, bare) else rf"[\w'-]+(?: [\w'-]+){{0,{bare.count(' ')}}}?"
    joint = r"(?:,? or |, |; | / | ?\| ?" + (r"|\s+)" if item == NUMBER else ")")
    before = re.search(rf"(?<![\w.])(?:(?:{item}){joint}){{1,12}}$", text[max(0, place[0] - 300) : place[0]])
    after = re.match(rf"(?:{joint}(?:{item})(?![\w'-])){{1,12}}", text[place[1] : place[1] + 300])
    return [one for side in (before, after) if side for one in re.split(joint, side[0]) if one and one != "or"]
