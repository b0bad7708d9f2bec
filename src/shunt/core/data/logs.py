"""Logs of completions as Shunt, TRL, verl and verifiers write them, brought to the columns of Shunt's own."""

import logging
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

from shunt.core.data.conversations import calls_in, turns_of
from shunt.core.data.files import completion_of
from shunt.core.data.large_logs import one_in
from shunt.core.data.messages import are_messages, text_fault
from shunt.core.data.reasoning import reasoning_of
from shunt.core.data.rows import Row, fold, read_rows
from shunt.core.data.trl_rewards import with_total_rewards
from shunt.core.errors import InputError
from shunt.core.records import Message

log = logging.getLogger("shunt")

Log = Sequence[Path] | Iterable[Mapping[str, Any]]
ROW_FILES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".gz")
# In a folder, the first of these that it has: Shunt's inside another trainer's folder, a run's, a pool's, TRL's,
# verl's, those of verifiers, and prime-rl's.
LOGS = (
    *("_shunt/rollouts.jsonl", "rollouts.jsonl", "prompt_*.jsonl*", "completions/completions_*.parquet"),
    *("completions_*.parquet", "[0-9]*.jsonl", "traces.jsonl", "results.jsonl"),
    "rollouts/step_*/train/all/traces.jsonl",
)
# verl's names, and other usual ones. Each counts only in a row that lacks ours.
OTHER_NAMES = {
    "prompt": ("input", "question"),
    "completion": ("output", "response"),
    "reward": ("score", "total_reward"),
    "ground_truth": ("gts",),
    "step": ("global_step",),
}
_CHAT_ML = re.compile(r"(?:system\n(.*?)\n)?user\n(.*)\nassistant\n", re.DOTALL)  # as verl decodes it


def log_files(folder: Path) -> list[Path]:
    """In the order of the numbers in their names. Empty if the folder holds no log that we know."""
    found = next(filter(None, ([*folder.glob(pattern)] for pattern in LOGS)), [])
    return sorted(found, key=lambda file: [int(number) for number in re.findall(r"\d+", str(file))])


def read_log(source: Log) -> list[Row]:
    """Rows with `prompt`, `completion` and `reward` wherever the log has them under any name."""
    items = source if hasattr(source, "features") else list(source)
    are_files = isinstance(items, list) and items and all(isinstance(item, Path) for item in items)
    given = _of_files(items) if are_files else read_rows(items)  # type: ignore[arg-type]
    rows = [_renamed(one) for row in given for one in _each_rollout(row)]
    kept = [row for row in rows if not _has_failed(row)]
    if not kept:
        raise InputError(
            f"{given[0].where}: every rollout failed before the model answered; give a log with completions"
        )
    if len(kept) < len(rows):
        log.warning("%d rollouts are left out: they failed before the model answered.", len(rows) - len(kept))
    return with_total_rewards(_without_repeated_batches(kept)) if _is_of_trl(kept[0]) else kept


def part_read(source: Log) -> int:
    """One in how many parts of the log `read_log` reads."""
    files = [one for one in source if isinstance(one, Path) and one.is_file()] if isinstance(source, list) else []
    every = one_in(sum(file.stat().st_size for file in files))
    return every if len(files) >= 2 * every or all(file.suffix in (".jsonl", ".ndjson") for file in files) else 1


def _of_files(files: list[Path]) -> list[Row]:
    if (every := part_read(files)) > 1 and len(files) >= 2 * every:
        files, every = files[::-every][::-1], 1
    return [row for file in files for row in read_rows(file, True, every)]


def _each_rollout(row: Row) -> Iterable[Row]:
    """verifiers has a row for each episode, and ms-swift one for each step, in which each column is a list."""
    if _has(row, "traces", "task"):
        return _of_traces(row)
    if not (isinstance(steps := row.values.get("step"), list) and isinstance(row.values.get("completion"), list)):
        return [row]
    lists = {name: cells for name, cells in row.values.items() if isinstance(cells, list) and len(cells) == len(steps)}
    lists["advantage"] = lists.pop("advantages", [None] * len(steps))  # With it, the row is read as TRL's.
    return [replace(row, values={name: cells[n] for name, cells in lists.items()}) for n in range(len(steps))]


def answer_of(row: Row) -> str:
    """All that the model wrote, in every turn."""
    value = row.nested("completion") if not row.all_text or row.text("completion").startswith("[{") else None
    if isinstance(value, list) and all(isinstance(one, Mapping) and "role" in one for one in value):
        messages = list(map(_plain_message, value))
        is_whole = are_messages(messages) and messages[0]["role"] == "assistant"
        if is_whole and (len(messages) > 1 or reasoning_of(messages[0])):
            return _checked(row, turns_of(messages))
        row = replace(row, values={k: messages or "" if fold(k) == "completion" else v for k, v in row.values.items()})
        row = replace(row, all_text=False, arrow_types={})
    return _checked(row, completion_of(row, "completion"))


def reward_of(row: Row) -> float | None:
    """None for a completion that was not scored."""
    value = row.get("reward")
    try:
        return None if value is None or (number := float(value)) - number != 0 else number
    except (TypeError, ValueError, OverflowError):
        raise row.error(f"`reward` is {value!r:.40}. Make it a number.") from None


def folder_of(row: Row) -> Path:
    """Where its images are looked for: beside its file, or for rows in memory in the working directory."""
    return Path(row.where.rpartition(":")[0]).parent


def _checked(row: Row, text: str) -> str:
    if fault := text_fault(text):
        raise row.error(f"`completion` {fault}. Remove the row.")
    return text


def _plain_message(message: Mapping[str, Any]) -> Message:
    """With its calls as objects, as a reward function gets them, and without the keys that Arrow fills with null."""
    plain = {key: value for key, value in message.items() if value is not None and key != "tool_calls"}
    if calls := calls_in(dict(message)):
        named = [{"name": call.get("name"), "arguments": call.get("arguments")} for call in calls]
        return plain | {"tool_calls": [{"type": "function", "function": function} for function in named]}
    return {"content": ""} | plain


def _has(row: Row, *names: str) -> bool:
    return set(names) <= set(map(fold, row.values))


def _is_of_trl(row: Row) -> bool:
    return _has(row, "step", "completion", "advantage") and not _has(row, "group")


def _has_failed(row: Row) -> bool:
    is_padding = str(row.values.get("uid")).startswith("pad")  # which verl puts in the place of one that failed
    return bool(row.values.get("error") or is_padding) and not row.values.get("completion")


def _renamed(row: Row) -> Row:
    have = {fold(name): name for name in row.values}
    ours: dict[str, str] = {}
    for name, others in OTHER_NAMES.items():
        # Beside a `task_id` and our `completion`, a column such as `input` is the reward function's.
        if name not in have and not (name == "prompt" and {"completion", "task_id"} <= have.keys()):
            ours |= {have[other]: name for other in [other for other in others if other in have][:1]}
    values = {ours.get(name, name): cell for name, cell in row.values.items()}
    if "gts" in have and (turn := _CHAT_ML.fullmatch(str(values.get("prompt")))):
        said = zip(("system", "user"), turn.groups(), strict=True)
        values["prompt"] = [{"role": role, "content": content} for role, content in said if content is not None]
    if "example_id" in have and "task_id" not in have:  # It numbers the rows of a data set, and not our tasks.
        values["task_id"] = f"example {row.get('example_id')}"
    if ours.keys() & row.arrow_types.keys():
        row = replace(row, arrow_types={ours.get(name, name): kind for name, kind in row.arrow_types.items()})
    return replace(row, values=values)


def _without_repeated_batches(rows: Sequence[Row]) -> list[Row]:
    """TRL logs a batch again at each step that trains on it."""
    batches = ([*some] for _, some in groupby(rows, lambda row: row.get("step")))
    same = groupby(batches, lambda batch: [(row.get("prompt"), row.get("completion")) for row in batch])
    return [row for _, copies in same for row in next(copies)]


def _of_traces(row: Row) -> Iterator[Row]:
    """An episode of verifiers 0.2 and later has a trace for each agent, whose nodes hold the messages."""
    episode = row.values
    try:
        place = {"step": (episode.get("run") or {}).get("work", {}).get("step")}
        place |= {"group": (episode.get("group") or {}).get("id")}
        for trace in episode["traces"] or [{"task": episode["task"]}]:
            if not trace.get("agent", {}).get("trainable", True):  # a judge, or a simulated user
                continue
            task, nodes = trace["task"], trace.get("nodes", [])
            first = next((n for n, node in enumerate(nodes) if node.get("sampled")), len(nodes))
            messages = [node["message"] for node in nodes]
            scores = [one["score"] * one.get("weight", 1) for one in trace.get("rewards", {}).values() if one]
            name = task.get("key") or task.get("hash") or task["data"].get("idx")
            # `image` names the container.
            values = {key: value for key, value in task["data"].items() if key not in ("id", "image")} | place
            values |= {"task_id": None if name is None else f"example {name}", "prompt": messages[:first] or None}
            values |= {"completion": messages[first:], "reward": sum(scores) if scores else None}
            yield replace(row, values=values | ({} if messages[first:] else {"error": True}))
    except (KeyError, TypeError, AttributeError) as error:
        raise row.error(f"this is not an episode as verifiers writes it ({error!r:.80}).") from None
