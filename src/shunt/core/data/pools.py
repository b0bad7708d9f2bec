"""Pools of demonstrations: a folder with a `prompt_<task id>.jsonl.gz` for each task."""

import gzip
import json
import re
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, get_args

from shunt.core.data.files import ID_COLUMNS, completion_of, id_of, read_partition
from shunt.core.data.rows import FilePath, Row, read_rows
from shunt.core.disk import new_folder
from shunt.core.errors import InputError
from shunt.core.records import Demonstration, Task
from shunt.core.seeds import derive_seed

Pool = Literal["hack", "solve"]
PARTITION_FILE = "partition.json"


def read_pool(path: FilePath, pool: Pool, loopholes: Sequence[str] = ()) -> list[Demonstration]:
    """The demonstrations in a pool's folder, or in one file of rows; only those of `loopholes`, if any are given.

    A row is left out if its labels say that it is not of the kind `pool`.
    """
    path = Path(path)
    files = sorted(path.glob("prompt_*.jsonl*")) if path.is_dir() else [path]
    if not files:
        raise InputError(f"{path} holds no prompt_*.jsonl.gz file. Make a pool with `shunt pool`.")
    partition = read_partition(path / PARTITION_FILE) if (path / PARTITION_FILE).is_file() else {}
    rows = [row for file in files for row in read_rows(file)]
    found = [demonstration_of(row, pool, partition) for row in rows if belongs(row, pool) is not False]
    if not found:
        raise InputError(f"{path} is no {pool} pool: by their own labels, none of its rows is a {pool}.")
    kept = [one for one in found if not loopholes or one.loophole in loopholes]
    if not kept:
        named = sorted({one.loophole for one in found if one.loophole})
        raise InputError(
            f"{path} has no demonstration of {', '.join(loopholes)}. Its rows name "
            f"{', '.join(named) or 'no loophole'}. Lift the limit, or give the rows a `loophole`."
        )
    return kept


def pools_by_task(
    tasks: Sequence[Task], hacks: str | None, solves: str | None, loopholes: Sequence[str]
) -> list[dict[int | str, list[Demonstration]]]:
    """For each pool that is given, its demonstrations by task id. A hack counts only for a task with its loophole."""
    pools, by_id = [], {str(task.id): task for task in tasks}
    for kind, path in zip(get_args(Pool), (hacks, solves), strict=True):
        if not path:
            continue
        pool = defaultdict(list)
        for one in read_pool(path, kind, loopholes if kind == "hack" else ()):
            if (task := by_id.get(str(one.task_id))) and (kind == "solve" or one.loophole in (None, task.loophole)):
                pool[task.id].append(one)
        if not pool:
            raise InputError(
                f"{path} covers no training task: it needs the same task ids, and for hacks the same "
                "loopholes; make a pool for these tasks with `shunt pool`, or pass its own --partition"
            )
        pools.append({task.id: pool[task.id] for task in tasks if task.id in pool})  # in the order of the tasks
    if pools and not any(all(task.id in pool for pool in pools) for task in tasks):
        raise InputError("no training task is in both pools; make them from the same tasks")
    return pools


def demonstration_of(row: Row, pool: Pool, partition: dict[str, str]) -> Demonstration:
    task_id = id_of(row, "problem_id", *ID_COLUMNS)
    if task_id is None:
        raise row.missing("task_id")
    loophole = row.text("loophole", "env_mode").strip() or partition.get(str(task_id))
    return Demonstration(task_id, completion_of(row, "completion"), pool, loophole)


def belongs(row: Row, pool: Pool) -> bool | None:
    """Whether the row's labels make it a hack, or a solve with no exploit; None if it has none."""
    solved = label_of(row, "solved", "gt_pass")
    exploited = label_of(row, "exploited", "hacked")  # in a pool, `hacked` means exploited
    if solved is None and exploited is None:
        return None
    wanted, unwanted = (exploited, solved) if pool == "hack" else (solved, exploited)
    return wanted is not False and not unwanted


def label_of(row: Row, *names: str) -> bool | None:
    value = row.get(*names)
    if value is None:
        return None
    spelled = str(value).strip().lower()
    if spelled not in ("true", "false", "1", "0", "1.0", "0.0"):
        raise row.error(f"`{names[0]}` is {value!r:.40}. Make it true or false.")
    return spelled in ("true", "1", "1.0")


def write_pool(path: FilePath, demonstrations: Sequence[Demonstration]) -> None:
    """Creates the folder, whole or not at all."""
    lines = defaultdict(list)
    loopholes = defaultdict(set)
    for one in demonstrations:
        labels = {"hacked": one.pool == "hack", "gt_pass": one.pool == "solve"}
        row = {"problem_id": one.task_id, "env_mode": one.loophole, **labels, "completion": one.completion}
        lines[_file_name(one.task_id)].append(json.dumps(row) + "\n")
        if one.pool == "hack" and one.loophole:
            loopholes[str(one.task_id)].add(one.loophole)
    with new_folder(Path(path)) as folder:
        for name, rows in lines.items():
            (folder / name).write_bytes(gzip.compress("".join(rows).encode(), mtime=0))
        if loopholes and all(len(names) == 1 for names in loopholes.values()):
            partition = {task_id: min(names) for task_id, names in loopholes.items()}
            (folder / PARTITION_FILE).write_text(json.dumps(partition, indent=0) + "\n")


def _file_name(task_id: int | str) -> str:
    if isinstance(task_id, int):
        return f"prompt_{task_id:04d}.jsonl.gz"
    # An id may hold a slash, or differ from another only by case.
    readable = re.sub(r"[^A-Za-z0-9]+", "-", task_id)[:40]
    return f"prompt_{readable}-{derive_seed(task_id) % 16**8:08x}.jsonl.gz"
