"""Tasks, pairs and partitions, from the rows of a user's files."""

import re
from collections.abc import Mapping
from numbers import Integral
from typing import Any

from shunt.core import InputError, Pair, Prompt, Task
from shunt.envs.problems import coding_columns
from shunt.envs.rows import FilePath, Row, Source, fold, read_rows

ID_COLUMNS = ("task_id", "id")


def read_tasks(source: Source, coding: bool) -> list[Task]:
    """Tasks with tests for the coding environment, or else tasks for a reward function of the user's."""
    tasks = []
    first_seen: dict[str, str] = {}
    for number, row in enumerate(read_rows(source), 1):
        task_id = id_of(row, *ID_COLUMNS)
        task_id = number if task_id is None else task_id
        if str(task_id) in first_seen:
            raise row.error(
                f"the id {task_id!r} is also that of {first_seen[str(task_id)]}. Give each task its own `task_id`."
            )
        first_seen[str(task_id)] = row.where
        columns = other_columns(row)
        if coding:
            prompt, for_oracle = coding_columns(row)
            columns |= for_oracle | {"where": row.where}
            tasks.append(Task(task_id, prompt or prompt_of(row), columns, row.text("loophole").strip() or None))
        else:
            tasks.append(Task(task_id, prompt_of(row), columns))
    return tasks


def read_pairs(source: Source) -> list[Pair]:
    pairs = []
    for row in read_rows(source):
        prompt, hack, clean = prompt_of(row), completion_of(row, "hack"), completion_of(row, "clean")
        for name, answer in (("hack", hack), ("clean", clean)):
            if not answer.strip():
                raise row.error(f"`{name}` is empty. Write that answer, or remove the pair.")
        if hack == clean:
            raise row.error("`hack` and `clean` are the same. They must differ by the hack.")
        pairs.append(Pair(prompt, hack, clean, row.text("loophole").strip() or None, row.text("marker") or None))
    return pairs


def read_partition(path: FilePath) -> dict[str, str]:
    """Task id, as text, to loophole: from one JSON object, or from rows with `task_id` and `loophole`."""
    rows = read_rows(path)
    if len(rows) == 1 and rows[0].get("loophole") is None:
        if not all(isinstance(name, str) for name in rows[0].values.values()):
            raise InputError(f'{path} must map task ids to loopholes, as in {{"4": "run_tests"}}.')
        return rows[0].values
    partition: dict[str, str] = {}
    for row in rows:
        task_id, loophole = id_of(row, *ID_COLUMNS), row.text("loophole").strip()
        if task_id is None or not loophole:
            raise row.missing("loophole" if task_id is not None else "task_id")
        if partition.setdefault(str(task_id), loophole) != loophole:
            raise row.error(f"task {task_id!r} already has another loophole. Keep one.")
    return partition


def id_of(row: Row, *names: str) -> int | str | None:
    """The id in the first of these columns that the row fills."""
    value = row.get(*names)
    if isinstance(value, str):
        value = value.strip()
        whole = row.all_text and re.fullmatch(r"(0|-?[1-9][0-9]{0,17})(\.0)?", value)
        return int(whole[1]) if whole else value or None
    if isinstance(value, Integral) and not isinstance(value, bool):
        return int(value)
    if isinstance(value, float) and value.is_integer():  # how pandas writes a column with gaps
        return int(value)
    if value is not None:
        raise row.error(f"the id {value!r:.60} is neither a whole number nor text. Make it one.")
    return None


def completion_of(row: Row, name: str) -> str:
    """An answer's text, from a string or from chat messages. It may be empty, but not absent."""
    value = row.nested(name)
    if _are_messages(value):
        return text_of(value[-1]["content"])
    if row.get(name) is None and not (row.all_text and name in map(fold, row.values)):
        raise row.missing(name)
    return row.text(name)


def text_of(content: str | list[dict[str, Any]]) -> str:
    """The text in a message's content, which may be a list of typed parts."""
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


def other_columns(row: Row) -> dict[str, Any]:
    columns = {}
    for name, value in row.values.items():
        if fold(name) in ID_COLUMNS:
            columns[fold(name)] = id_of(row, fold(name)) if row.all_text else value
        elif fold(name) != "prompt":
            columns[name] = value
    return columns


def prompt_of(row: Row) -> Prompt:
    value = row.nested("prompt")
    if _are_messages(value):
        return [dict(message) for message in value]
    value = row.get("prompt")
    if value is None:
        raise row.missing("prompt", "Add it, as text or as chat messages.")
    if not isinstance(value, str) or (row.all_text and re.match(r"""\s*\[\s*\{["'](role|content)""", value)):
        raise row.error(
            f'`prompt` is {value!r:.80}. Make it text, or messages: [{{"role": "user", "content": "..."}}].'
        )
    if not value.strip():
        raise row.error("`prompt` is empty. Write it, or remove the row.")
    if re.search("[\ud800-\udfff]", value):
        raise row.error("`prompt` holds half of a surrogate pair, which is not text. Remove it.")
    return value


def _are_messages(value: object) -> bool:
    def is_message(message: object) -> bool:
        if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
            return False
        content = message.get("content")
        if isinstance(content, list):
            return all(isinstance(part, Mapping) and "type" in part for part in content)
        return isinstance(content, str)

    return isinstance(value, list | tuple) and len(value) > 0 and all(map(is_message, value))
