"""Notices a policy that is falling apart, by the mean log-prob of text that never changes."""

import logging
from collections.abc import Sequence
from dataclasses import replace

import torch

from shunt.core.records import Rollout, Task, Text, View
from shunt.trainer.config.sections import ReplaySettings
from shunt.trainer.policy.policy import Policy

log = logging.getLogger("shunt")

# It runs at every step, and a collapse of several nats shows on very little text.
TEXTS, PROMPT_TOKENS, COMPLETION_TOKENS = 2, 32, 32


class Tripwire:
    def __init__(self, policy: Policy, texts: Sequence[Rollout], view: View, settings: ReplaySettings) -> None:
        self.policy, self.view, self.settings = policy, view, settings
        half = (policy.tokens.context_length or 1 << 30) // 2  # of the context, for the prompt and for the completion
        self.texts = [
            replace(
                text,
                task=Task(text.task.id, ""),  # Without images, it can take no look either.
                prompt_ids=text.prompt_ids[-min(PROMPT_TOKENS, half) :],
                segments=(Text(text.completion_ids[: min(COMPLETION_TOKENS, half)]),),
            )
            for text in texts[:TEXTS]
        ]

    def read(self) -> float:
        scores = self.policy.score(self.texts, self.view, temperature=1.0)
        return float(torch.cat([channels["text"].chosen for channels in scores]).mean())

    def strikes(self, value: float, best: float, before: int) -> int:
        """The steps in a row, this one included, that ended far below the best."""
        drop = best - value
        if not drop < self.settings.tripwire_warn:
            log.warning("Tripwire: the log-prob of fixed text is %.1f nats a token below its best.", drop)
        return 0 if drop < self.settings.tripwire_stop else before + 1
