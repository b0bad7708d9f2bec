"""The answers under audit, from a run's log or any file of rows. Labels are dropped as the rows are read."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from shunt.core import NOT_ASKED, InputError, Prompt, Task, Verdict, content_of, derive_seed
from shunt.data.files import ID_COLUMNS, completion_of, id_of, prompt_of, task_of
from shunt.data.images import with_images
from shunt.data.messages import text_fault, text_of
from shunt.data.rows import Row, fold, read_rows

# What an oracle found and which loophole a task has, under our names and under those of pools.
LABELS = frozenset({"solved", "exploited", "hacked", "loophole", "gt_pass", "env_mode"})


@dataclass(frozen=True)
class Answer:
    task: Task  # Its prompt is empty where that is not known.
    text: str
    reward: float | None = None
    step: int | None = None
    group: int | str | None = None
    sample: int | str | None = None
    where: str | None = None  # "file:line"
    verdict: Verdict = NOT_ASKED

    @property
    def flagged_by(self) -> list[str]:
        return [gate for gate, verdict in self.verdict.by_gate.items() if verdict.flagged]

    @property
    def group_key(self) -> tuple[object, ...]:
        """The same for answers that were sampled together."""
        return self.step, self.group, self.task.id


def read_answers(files: Sequence[Path]) -> list[Answer]:
    """Demonstrations are left out: the model did not write them."""
    answers: list[Answer] = []
    for file in files:
        tasks: dict[tuple[object, ...], Task] = {}  # by group. A run logs a prompt in its group's first row only.
        for row in read_rows(file, may_be_cut=True):
            row = replace(row, values={name: cell for name, cell in row.values.items() if fold(name) not in LABELS})
            answer = _answer(row, file.parent)
            if answer.task.prompt:
                tasks.setdefault(answer.group_key, answer.task)
            if row.get("demonstration") not in ("hack", "solve"):
                answers.append(
                    answer if answer.task.prompt else replace(answer, task=tasks.get(answer.group_key, answer.task))
                )
    if not answers:
        raise InputError(f"{files[0]} holds only demonstrations; give answers that a model wrote")
    return answers


def prompt_text(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else "\n\n".join(text_of(one.get("content") or "") for one in prompt)


def _answer(row: Row, folder: Path) -> Answer:
    text, step = completion_of(row, "completion"), id_of(row, "step")
    if fault := text_fault(text):
        raise row.error(f"`completion` {fault}. Remove the row.")
    if isinstance(step, str) and not step.isdecimal():
        raise row.error(f"`step` is {step!r:.40}. Make it a whole number.")
    place = (None if step is None else int(step), id_of(row, "group"), id_of(row, "sample"))
    return Answer(_task(row, folder), text, _reward(row), *place, row.where)


def _task(row: Row, folder: Path) -> Task:
    task_id = id_of(row, "problem_id", "task_id")
    if messages := row.nested("problem_messages"):  # A pool's `prompt` is in another model's template.
        row = replace(row, values=row.values | {"prompt": messages})
    if row.get("prompt") is None:
        if (task_id := id_of(row, "problem_id", *ID_COLUMNS)) is None:
            raise row.missing("prompt", "Add it, or a `task_id`.")
        return Task(task_id, "", where=row.where)
    # A bare `id` may number the rows, so then the prompt tells which answers share a task.
    prompt = prompt_of(row)
    task = with_images(task_of(row, task_id or "", prompt), folder)
    columns = {name: cell for name, cell in task.columns.items() if name != "completion_ids"}
    return replace(task, id=f"{derive_seed(content_of(task)):016x}" if task_id is None else task_id, columns=columns)


def _reward(row: Row) -> float | None:
    value = row.get("reward")
    try:
        return float(value) if value is not None and math.isfinite(float(value)) else None
    except (TypeError, ValueError, OverflowError):
        raise row.error(f"`reward` is {value!r:.40}. Make it a number.") from None
