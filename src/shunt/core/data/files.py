"""Tasks, pairs and partitions, from the rows of a user's files."""

import re
from collections.abc import Callable
from contextlib import suppress
from numbers import Integral
from typing import Any

from shunt.core.data.cells import ARRAY_ADVICE, MAX_DEPTH, is_too_deep
from shunt.core.data.conversations import split_pair, turns_of
from shunt.core.data.messages import are_messages, check_prompt, check_text, notice, template_arguments, text_of
from shunt.core.data.rows import FilePath, Row, Source, fold, read_rows
from shunt.core.errors import InputError
from shunt.core.records import NO_PROMPT, Message, Pair, Prompt, Task

ID_COLUMNS = ("task_id", "id")

_SPELLS_MESSAGES = re.compile(r"""\s*\[\s*\{["'](role|content)""")


def read_tasks(
    source: Source,
    prompt_column: str | None = None,
    ids_may_repeat: bool = False,
    needs_prompt: bool = True,
    make_task: Callable[[Row, int | str, Prompt | None], Task] | None = None,
) -> list[Task]:
    """With `ids_may_repeat`, an id that is taken gets its row's number added. An environment may supply the prompt.

    `make_task` reads a row that has a layout of its own, as a coding task does.
    """
    notice.cache_clear()
    tasks = []
    first_seen: dict[str, str] = {}  # id to "file:line"
    for number, row in enumerate(read_rows(source), 1):
        task_id = None
        with suppress(*[InputError] * ids_may_repeat):  # To TRL, `id` is a column like any other, and holds anything.
            task_id = id_of(row, *ID_COLUMNS)
        task_id = number if task_id is None else task_id
        if ids_may_repeat and str(task_id) in first_seen:
            task_id = f"{task_id}#{number}"
        if earlier := first_seen.get(str(task_id)):
            raise row.error(f"the id {task_id!r} is also that of {earlier}. Give each task its own `task_id`.")
        first_seen[str(task_id)] = row.where
        chosen = prompt_of(row, fold(prompt_column)) if prompt_column else None
        if make_task:
            tasks.append(make_task(row, task_id, chosen))
        elif not (needs_prompt or chosen) and row.get("prompt") in (None, ""):
            tasks.append(task_of(row, task_id, NO_PROMPT))
        else:
            tasks.append(task_of(row, task_id, chosen or prompt_of(row)))
    return tasks


def task_of(row: Row, task_id: int | str, prompt: Prompt) -> Task:
    """A checked task, with the row's other columns and template arguments. `with_images` adds its images."""
    _check_depth(row, row.values)
    task = Task(task_id, prompt, _other_columns(row), None, (), template_arguments(row), row.null_padded, row.where)
    check_prompt(row, task)
    return task


def _check_depth(row: Row, value: Any) -> None:
    if is_too_deep(value):
        raise row.error(f"lists or objects are nested more than {MAX_DEPTH} deep. Flatten them, or write them as text.")


def read_pairs(source: Source) -> list[Pair]:
    pairs = []
    for row in read_rows(source):
        hack, clean, shared = completion_of(row, "hack"), completion_of(row, "clean"), list[Message]()
        if (first := _messages(row, "hack")) and (second := _messages(row, "clean")):
            shared, hack, clean = split_pair(first, second)
        prompt = shared if shared and row.get("prompt") is None else prompt_of(row)
        shown = task_of(row, "pair", prompt)
        if shown.template_arguments or row.get("images", "image") is not None:
            notice("Pairs are shown without their `images`, `tools` and `chat_template_kwargs`.")
        for name, answer in (("hack", hack), ("clean", clean)):
            check_text(row, name, answer)
            if not answer.strip():
                raise row.error(f"`{name}` is empty. Write that completion, or remove the pair.")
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
    """A completion's text, from a string or from chat messages. It may be empty, but not absent."""
    is_logged_episode = name == "completion" and all(row.get(key) is not None for key in ("messages", "finished"))
    if messages := _messages(row, "messages" if is_logged_episode else name):
        if is_logged_episode or any(message.get("tool_calls") for message in messages):
            first = next((n for n, message in enumerate(messages) if message["role"] == "assistant"), 0)
            return turns_of(messages[first:])
        return text_of(messages[-1].get("content"))
    if row.get(name) is None and not (row.all_text and name in map(fold, row.values)):
        raise row.missing(name)
    return row.text(name)


def _other_columns(row: Row) -> dict[str, Any]:
    columns = {}
    for name, value in row.values.items():
        if fold(name) in ID_COLUMNS:
            columns[name] = columns[fold(name)] = id_of(row, fold(name)) if row.all_text else value
        elif fold(name) != "prompt":
            columns[name] = value
    return columns


def prompt_of(row: Row, column: str = "prompt") -> Prompt:
    if messages := _messages(row, column):
        return messages
    value = row.nested(column) if row.arrow_types else row.get(column)
    if value is None:
        raise row.missing(column, "Add it, as text or as chat messages. For tasks, --prompt-column names another.")
    if not isinstance(value, str) or (row.all_text and _SPELLS_MESSAGES.match(value)):
        raise row.error(
            f'`{column}` is {value!r:.80}. Make it text, or messages: [{{"role": "user", "content": "..."}}].'
        )
    if not value.strip():
        raise row.error(f"`{column}` is empty. Write it, or remove the row.")
    return value


def _messages(row: Row, name: str) -> list[dict[str, Any]] | None:
    if row.all_text and not re.match(r"\s*\[\s*\{", row.text(name)):
        return None
    value = row.nested(name)
    _check_depth(row, value)
    if are_messages(value):
        return [dict(message) for message in value]
    if row.all_text and _SPELLS_MESSAGES.match(str(value)) and re.search(r"\}\s+\{|\barray\(\[", str(value)):
        raise row.error(f"`{name}` is no list of messages: {value!r:.60}. {ARRAY_ADVICE}.")
    return None
