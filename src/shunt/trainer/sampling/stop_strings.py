"""Ends a completion with the token that completes one of the user's stop strings.

No token is cut or written again, so the completion keeps the string, and the trainer replays what was sampled.
"""

from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch
from transformers import StopStringCriteria

from shunt.core.errors import InputError
from shunt.trainer.config.sections import SamplingSettings


class StopStrings:
    def __init__(self, tokenizer: Any, settings: SamplingSettings) -> None:
        self.min_new_tokens = settings.min_new_tokens
        try:
            self.criteria: Any = StopStringCriteria(tokenizer, list(settings.stop)) if settings.stop else None
        except ValueError as error:
            raise InputError(f"this model's tokens cannot spell --stop {settings.stop!r}; change it") from error

    def ends(self, answers: Sequence[tuple[Sequence[int], int]]) -> list[bool]:
        """Whether the last token of each completes one. A completion is its newest tokens, and its whole length."""
        found = [False] * len(answers)
        by_size: dict[int, list[int]] = defaultdict(list)
        for n, (ids, length) in enumerate(answers if self.criteria is not None else ()):
            if length > self.min_new_tokens:
                by_size[min(len(ids), self.criteria.maximum_token_len)].append(n)
        for size, some in by_size.items():
            ended = self.criteria(torch.tensor([answers[n][0][-size:] for n in some]), None)
            for n, ends in zip(some, ended.tolist(), strict=True):
                found[n] = ends
        return found
