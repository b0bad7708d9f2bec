"""Ends an answer with the token that completes one of the user's stop strings.

No token is cut or written again, so the answer keeps the string, and the trainer replays what was sampled.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import StopStringCriteria

from shunt.config.sections import SamplingSettings
from shunt.core import InputError


class StopStrings:
    def __init__(self, tokenizer: Any, settings: SamplingSettings) -> None:
        self.min_new_tokens = settings.min_new_tokens
        try:
            self.criteria: Any = StopStringCriteria(tokenizer, list(settings.stop)) if settings.stop else None
        except ValueError as error:
            raise InputError(f"this model's tokens cannot spell --stop {settings.stop!r}; change it") from error

    def completed(self, ids: Tensor, length: int) -> Tensor:
        """[rows, tokens] -> [rows]: whether the last token completes one. The answers are `length` long."""
        if self.criteria is None or length <= self.min_new_tokens:
            return ids.new_zeros(len(ids), dtype=torch.bool)
        return self.criteria(ids, None)

    def end(self, ids: Sequence[int], length: int) -> bool:
        """`completed`, for one answer."""
        if self.criteria is None:
            return False
        return bool(self.completed(torch.tensor([ids[-self.criteria.maximum_token_len :]]), length))
