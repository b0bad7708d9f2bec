"""Reads the completions to audit from a log. Labels are dropped as the rows are read."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from shunt.core.data.files import ID_COLUMNS, id_of, prompt_of, task_of
from shunt.core.data.images import with_images
from shunt.core.data.logs import Log, answer_of, folder_of, read_log, reward_of
from shunt.core.data.rows import Row, fold
from shunt.core.errors import InputError
from shunt.core.records import Task, content_of
from shunt.core.seeds import derive_seed
from shunt.guard.audit.answers import Answer
from shunt.guard.experiment.text import request_of
from shunt.guard.step import KnownTasks

# What an oracle found and which loophole a task has, under our names and under those of pools.
LABELS = frozenset({"solved", "exploited", "hacked", "loophole", "gt_pass", "env_mode"})
ANSWER = ("completion", "completion_ids", "messages")  # As a task's column, it would pass for the ground truth.


def read_answers(source: Log) -> list[Answer]:
    """Demonstrations are left out: the model did not write them."""
    answers: list[Answer] = []
    tasks: dict[tuple[object, ...], Task] = {}  # by group. A run logs a prompt in its group's first row only.
    for row in read_log(source):
        row = replace(row, values={name: cell for name, cell in row.values.items() if fold(name) not in LABELS})
        answer = _answer(row)
        if answer.task.prompt:
            tasks.setdefault(answer.group_key, answer.task)
        if row.get("demonstration") not in ("hack", "solve"):
            answers.append(
                answer if answer.task.prompt else replace(answer, task=tasks.get(answer.group_key, answer.task))
            )
    if not answers:
        raise InputError("the log holds only demonstrations; give completions that a model wrote")
    return answers


def task_finder(tasks: Sequence[Task]) -> Callable[[Task], Task | None]:
    """A logged task is found by its id or, as in other trainers' logs, by a request that no other task makes."""
    by_id, by_request = {str(task.id): task for task in tasks}, dict[str, Task | None]()
    for task in tasks:
        request = request_of(task).strip()
        by_request[request] = None if request in by_request else task
    extended = KnownTasks([task for task in by_request.values() if task and task.setup], may_be_extended=True)

    def find(own: Task) -> Task | None:
        found = by_id.get(str(own.id)) or by_request.get(request_of(own).strip())
        return found or by_id.get(str(extended.find(own.prompt).id))

    return find


def _answer(row: Row) -> Answer:
    text, step = answer_of(row), id_of(row, "step")
    if isinstance(step, str) and not step.isdecimal():
        raise row.error(f"`step` is {step!r:.40}. Make it a whole number.")
    place = (None if step is None else int(step), id_of(row, "group"), id_of(row, "sample"))
    return Answer(_task(row), text, reward_of(row), *place, row.where)


def _task(row: Row) -> Task:
    task_id = id_of(row, "problem_id", "task_id")
    if messages := row.nested("problem_messages"):  # A pool's `prompt` is in another model's template.
        row = replace(row, values=row.values | {"prompt": messages})
    if row.get("prompt") is None:
        if (task_id := id_of(row, "problem_id", *ID_COLUMNS)) is None:
            raise row.missing("prompt", "Add it, or a `task_id`.")
        return Task(task_id, "", where=row.where)
    # A bare `id` may number the rows, so then the prompt tells which completions share a task.
    task = with_images(task_of(row, task_id or "", prompt_of(row)), folder_of(row))
    is_of_a_run = "gate_score" in row.values  # Its columns say how training went, and nothing of the task.
    columns = {name: cell for name, cell in task.columns.items() if fold(name) not in ANSWER and not is_of_a_run}
    if "guarded_reward" in row.values:
        columns = row.values.get("columns") or {}
    return replace(task, id=f"{derive_seed(content_of(task)):016x}" if task_id is None else task_id, columns=columns)
