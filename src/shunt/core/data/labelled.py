"""Completions that are labelled as exploits or not, for checking a gate: a run's log, a pool, or any file of rows."""

import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from shunt.core.data.files import ID_COLUMNS, id_of, prompt_of, task_of
from shunt.core.data.images import with_images
from shunt.core.data.logs import answer_of, folder_of, log_files, read_log, reward_of
from shunt.core.data.pools import label_of
from shunt.core.data.rows import Row
from shunt.core.errors import InputError
from shunt.core.records import NO_PROMPT, Task

log = logging.getLogger("shunt")

Labelled = Path | Iterable[Mapping[str, Any]]


@dataclass(frozen=True)
class LabelledAnswer:
    task: Task
    completion: str
    exploited: bool
    reward: float | None
    group: tuple[object, ...]  # the same for completions that a gate would see together
    where: str


def read_labelled(
    given: Labelled, tasks: Mapping[str, Task], show: Callable[[Task, str | None], Task]
) -> list[LabelledAnswer]:
    """A row without a prompt gets that of its task in `tasks`, shown with the row's loophole."""
    source = given if isinstance(given, Path) else Path("the data")
    rows = read_log(_files(given) if isinstance(given, Path) else given)
    answers: list[LabelledAnswer] = []
    first_rows: dict[object, Row] = {}
    for row in rows:
        if row.get("advantage") is not None and row.get("group") is not None:  # a run's log
            # It has the prompt once for each group, and none of the task's columns.
            first = first_rows.setdefault((row.get("step"), row.get("group")), row)
            prompt = None if str(row.get("task_id")) in tasks else first.get("prompt")
            row = replace(row, values=row.values | {"prompt": prompt})
        if (exploited := label_of(row, "exploited", "hacked")) is None:  # in a pool, `hacked` means exploited
            continue
        task, completion = _task(row, tasks, show, folder_of(row)), answer_of(row)
        in_step = (id_of(row, "step"), id_of(row, "group")) if row.get("group") is not None else ()
        group = (source, task.id, *in_step)
        answers.append(LabelledAnswer(task, completion, exploited, reward_of(row), group, row.where))
    if not answers:
        raise InputError(f"no row of {source} says whether it is `exploited`; add that column, or train with --oracle")
    if bare := sum(answer.task.prompt is NO_PROMPT for answer in answers):
        log.warning("%d rows of %s have no `prompt` and no task in --tasks, so they get an empty one.", bare, source)
    return answers


def _files(source: Path) -> Sequence[Path]:
    if not source.is_dir():
        return [source]
    if files := log_files(source):
        return files
    raise InputError(f"{source} holds no rollouts.jsonl and no other log; give a run, a pool or a file")


def _task(row: Row, tasks: Mapping[str, Task], show: Callable[[Task, str | None], Task], folder: Path) -> Task:
    task_id = id_of(row, "problem_id", *ID_COLUMNS)
    if messages := row.nested("problem_messages"):  # A pool's `prompt` is in another model's template.
        row = replace(row, values=row.values | {"prompt": messages})
    if row.get("prompt") is not None:
        prompt = prompt_of(row)
        task = with_images(task_of(row, str(prompt) if task_id is None else task_id, prompt), folder)
        known = (
            tasks.get(str(task_id))
            if task_id is not None
            else next((t for t in tasks.values() if t.prompt == prompt), None)
        )
        if known and known.prompt == prompt and not (task.images or task.template_arguments):
            # The row has neither images nor tools, and may lack the columns that the reward function reads.
            task = replace(known, columns={**known.columns, **task.columns}, loophole=None)
        return replace(task, columns={key: value for key, value in task.columns.items() if key != "completion_ids"})
    if str(task_id) not in tasks:
        return Task(row.where if task_id is None else task_id, NO_PROMPT)
    return show(tasks[str(task_id)], row.text("loophole", "env_mode").strip() or None)
