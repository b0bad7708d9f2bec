"""Reads a batch of verl's from its TransferQueue."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transfer_queue as tq
from tensordict import TensorDict

from shunt.integrations.answers import Answer, without_media

REWARD = "compute_score"
COLUMNS = ("data_source", "reward_model", "extra_info")  # what verl's reward managers read of a task


class Sessions(NamedTuple):
    """A session is one rollout. An agent's may fill several rows, and verl grades the last of them."""

    answers: list[Answer]
    of_row: list[int | None]  # each row's place among the completions; None for padding
    turns: list[int]  # of each completion, as verl counts them


def read_sessions(batch: Any, tokenizer: Any) -> Sessions:
    places = [
        None if tag.get("is_padding") else _place_of(key) for key, tag in zip(batch.keys, batch.tags, strict=True)
    ]
    # By their random ids, since the rows come sorted by length. Of a session's rows, the last stays.
    rows = sorted((place, key) for place, key in zip(places, batch.keys, strict=True) if place)
    last = {place[:2]: key for place, key in rows}
    fields = ["raw_prompt", "responses", "response_mask", "rm_scores", "num_turns", *COLUMNS]
    data = tq.kv_batch_get(keys=list(last.values()), partition_id=batch.partition_id, select_fields=fields)
    ids = [row.numpy().astype(np.int32) for row in data["responses"].unbind()]
    texts = [_completion(*one, tokenizer) for one in zip(ids, data["response_mask"].unbind(), strict=True)]
    rewards = [{REWARD: row.sum().item()} for row in data["rm_scores"].unbind()]
    cells = {name: data.get(name).tolist() for name in ("raw_prompt", *COLUMNS) if name in data}
    answers = []
    for n, (uid, _) in enumerate(last):
        task = task_of({name: column[n] for name, column in cells.items()})
        answers.append(Answer(uid, task.pop("prompt"), task, texts[n], ids[n], rewards[n]))
    numbers = {session: n for n, session in enumerate(last)}
    return Sessions(answers, [place and numbers[place[:2]] for place in places], list(map(int, data["num_turns"])))


def _completion(ids: np.ndarray, mask: Any, tokenizer: Any) -> Any:
    """Text, or messages if a tool wrote a part of it. The mask is 0 there."""
    starts = np.flatnonzero(np.diff(mask.numpy())) + 1
    texts = tokenizer.batch_decode([part.tolist() for part in np.split(ids, starts)], skip_special_tokens=True)
    if len(texts) == 1:
        return texts[0]
    roles = ["assistant" if mask[start] else "tool" for start in [0, *starts]]
    return [{"role": role, "content": text} for role, text in zip(roles, texts, strict=True)]


def whole_text(completion: Any) -> str:
    """As verl's reward function gets it."""
    return completion if isinstance(completion, str) else "".join(message["content"] for message in completion)


def task_of(row: Mapping[str, Any]) -> dict[str, Any]:
    return {"prompt": without_media(row["raw_prompt"])} | {name: row[name] for name in COLUMNS if name in row}


def _place_of(key: str) -> tuple[str, int, int]:
    """The group, the session, and the row within that."""
    uid, session, row = key.rsplit("_", 2)
    return uid, int(session), int(row)


def read(batch: Any, field: str) -> Sequence[Any]:
    """A tensor for each row."""
    return tq.kv_batch_get(keys=batch.keys, partition_id=batch.partition_id, select_fields=[field])[field].unbind()


def write(batch: Any, field: str, rows: Sequence[Any]) -> Any:
    fields = TensorDict({field: torch.nested.as_nested_tensor(list(rows), layout=torch.jagged)}, batch_size=len(rows))
    return tq.kv_batch_put(keys=batch.keys, partition_id=batch.partition_id, fields=fields)
