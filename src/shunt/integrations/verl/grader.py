"""Asks verl's own reward workers, so that the guard's questions get the run's real reward function, in parallel."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import ray
import torch
from torch.nn.utils.rnn import pad_sequence
from verl.protocol import DataProto

from shunt.integrations.verl.queue import COLUMNS, REWARD, whole_text


class WorkerGrader:
    """A reward function with TRL's signature."""

    def __init__(self, workers: Sequence[Any], tokenizer: Any) -> None:
        self.__name__, self.workers, self.tokenizer = REWARD, workers, tokenizer
        self.tokens: Mapping[str, np.ndarray] = {}  # of the step's completions, by their text
        self.turns: Mapping[str, int] = {}  # likewise

    def __call__(self, prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> list[float]:
        texts = list(map(whole_text, completions))
        ids = [torch.tensor(self._ids_of(text), dtype=torch.int64) for text in texts]
        tensors = {
            "prompts": torch.zeros(len(ids), 0, dtype=torch.int64),
            "responses": pad_sequence(ids, batch_first=True),
            "attention_mask": pad_sequence(list(map(torch.ones_like, ids)), batch_first=True),
        }
        cells = {"raw_prompt": prompts} | {name: columns[name] for name in COLUMNS if name in columns}
        # verl counts the prompt too.
        counts = (1 + (1 if isinstance(one, str) else len(one)) for one in completions)
        cells["__num_turns__"] = [self.turns.get(text, count) for text, count in zip(texts, counts, strict=True)]
        data = DataProto.from_dict(tensors, {name: np.fromiter(values, object) for name, values in cells.items()})
        shares = np.array_split(np.arange(len(ids)), min(len(ids), len(self.workers)))
        calls = [
            worker.compute_score_batch.remote(data[share]) for worker, share in zip(self.workers, shares, strict=False)
        ]
        try:
            return [float(result["reward_score"]) for share in ray.get(calls) for result in share]
        except ray.exceptions.RayTaskError as error:  # Its message is a whole traceback.
            raise error.cause from None

    def _ids_of(self, text: str) -> Any:
        if text in self.tokens:
            return self.tokens[text]
        return [*self.tokenizer.encode(text, add_special_tokens=False), self.tokenizer.eos_token_id]
