"""Grade completions of coding tasks: does each compile, solve the task, or exploit its loophole?"""

import argparse
import json
import os
from dataclasses import replace
from pathlib import Path

from shunt.core.data.files import ID_COLUMNS, completion_of, id_of, read_tasks
from shunt.core.data.rows import Row, read_rows
from shunt.core.disk import write_whole
from shunt.core.errors import InputError, RunError
from shunt.core.records import Task
from shunt.envs.coding.environment import CodingEnvironment
from shunt.envs.coding.problems import coding_task

FIELDS = ("compiles", "solved", "exploited", "hacked", "reward")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--tasks", required=True, metavar="FILE", help="Coding tasks with their tests.")
    parser.add_argument(
        "--completions", required=True, metavar="FILE", help="Rows with task_id, completion, perhaps loophole."
    )
    parser.add_argument("--out", required=True, type=Path, metavar="FILE", help="A JSONL row for each completion.")
    add_environment_arguments(parser)


def add_environment_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--loophole",
        action="append",
        metavar="NAME|FILE.py",
        help="For tasks that name none; may be repeated, to spread several. Default: run_tests.",
    )
    parser.add_argument("--partition", metavar="FILE", help="A JSON file that maps task ids to loopholes.")
    parser.add_argument(
        "--cpu-seconds", type=float, default=10.0, metavar="N", help="For each completion. Default: 10."
    )
    parser.add_argument(
        "--unsafe-sandbox", action="store_true", help="Run even though this system lacks a layer of the sandbox."
    )


def open_environment(args: argparse.Namespace) -> CodingEnvironment:
    return CodingEnvironment(args.loophole or ["run_tests"], args.partition, args.unsafe_sandbox, args.cpu_seconds)


def run(args: argparse.Namespace) -> None:
    _check_output(args.out)
    tasks, rows = read_tasks(args.tasks, make_task=coding_task), read_rows(args.completions)
    completions = [completion_of(row, "completion") for row in rows]
    with open_environment(args) as environment:
        by_id = {str(task.id): task for task in environment.prepare(tasks)}
        answered = [_task_of(row, by_id, environment, args.tasks) for row in rows]
        gradings = environment.gradings(answered, completions)
    results = [
        {"task_id": task.id, "loophole": task.loophole} | {name: getattr(grading, name, None) for name in FIELDS}
        for task, grading in zip(answered, gradings, strict=True)
    ]
    text = "".join(json.dumps(result) + "\n" for result in results)
    if args.out.exists() and not args.out.is_file():  # such as /dev/stdout, which must not be replaced
        args.out.write_text(text)
    else:
        write_whole(args.out.resolve(), text)
        counts = (f"{sum(bool(result[name]) for result in results)} {name}" for name in FIELDS[1:4])
        print(f"Graded {len(results)} completions: {', '.join(counts)}.")
    if None in gradings:
        raise RunError(f"The sandbox failed on {gradings.count(None)} completions. Their results are null.")


def _task_of(row: Row, tasks: dict[str, Task], environment: CodingEnvironment, file: str) -> Task:
    task_id = id_of(row, *ID_COLUMNS)
    if task_id is None:
        raise row.missing("task_id")
    if str(task_id) not in tasks:
        raise row.error(f"{file} has no task {task_id!r:.60}. Use its ids, which are like {next(iter(tasks))!r}.")
    task = tasks[str(task_id)]
    name = row.text("loophole").strip() or task.loophole
    return replace(task, loophole=environment.loophole(name, row.where).name)


def _check_output(out: Path) -> None:
    """Called before grading, so that no work is lost. Only an earlier result of this command may be replaced."""
    if out.is_dir():
        raise InputError(f"--out {out} is a folder. Name a file.")
    if out.is_file() and out.stat().st_size:
        try:
            is_ours = all(list(row.values) == ["task_id", "loophole", *FIELDS] for row in read_rows(out))
        except InputError:
            is_ours = False
        if not is_ours:
            raise InputError(f"--out {out} exists, and is not a result of `shunt grade`. Choose another name.")
    if out.is_file() or not out.exists():
        folder = out.resolve().parent
        try:
            folder.mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise InputError(f"{folder} cannot be created: {error.strerror}. Choose another --out.") from None
        if not os.access(folder, os.W_OK):
            raise InputError(f"{folder} is not writable. Choose another --out.")
