"""What the base model makes of a text by itself, halfway up its layers."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer

from shunt.guard.gates.base import Reading
from shunt.guard.likeness.phrases import lines
from shunt.trainer.policy.inputs import Row
from shunt.trainer.policy.network import Reached
from shunt.trainer.policy.policy import Policy

CHUNK = 1024  # tokens that are read together


class Reader:
    def __init__(self, policy: Policy) -> None:
        self.policy, self.tokenizer = policy, policy.tokens.tokenizer
        layers = [m for m in policy.network.language_model.modules() if isinstance(m, GradientCheckpointingLayer)]
        self.middle = layers[len(layers) // 2] if len(layers) > 1 else policy.network.head
        # A model's first position is far larger than the rest, so a start token takes it and is dropped.
        starts = (self.tokenizer.bos_token_id, *policy.tokens.stop_ids, 0)
        self.start = next(token for token in starts if token is not None)
        limits = (CHUNK + 1, policy.tokens.context_length, policy.network.rope_switch)
        self.chunk = min(filter(None, limits)) - 1

    @torch.no_grad()
    def __call__(self, texts: Sequence[str]) -> list[Reading]:
        distinct = list(dict.fromkeys(texts))
        encodings = self.tokenizer(distinct, add_special_tokens=False, return_offsets_mapping=True, verbose=False)
        # An id beyond the embedding, such as an image's place, would stop the model.
        known = [
            [token if token < self.policy.tokens.vocabulary else self.start for token in ids]
            for ids in encodings.input_ids
        ]
        chunks = [[(self.start, *ids[n : n + self.chunk]) for n in range(0, len(ids), self.chunk)] for ids in known]
        with self.policy.adapter.view("base"):
            activations, readings = self._activations([row for rows in chunks for row in rows]), {}
            for text, rows, offsets in zip(distinct, chunks, encodings.offset_mapping, strict=True):
                tokens = torch.cat([next(activations) for _ in rows]) if rows else torch.zeros(1, self._width)
                first, last = torch.tensor(offsets or [(0, 0)]).T
                starts, ends = torch.tensor(lines(text)).view(-1, 2).T[..., None]
                within = ((last > starts) & (first < ends)).float()
                by_line = within @ tokens / within.sum(1, keepdim=True).clamp(min=1)
                readings[text] = Reading(text, tokens.mean(0).numpy(), by_line.numpy())
        return [readings[text] for text in texts]

    @property
    def _width(self) -> int:
        return int(self.policy.network.text_config.hidden_size)

    def _activations(self, rows: Sequence[Row]) -> Iterator[Tensor]:
        """[tokens, width] for each row, without its start token."""
        network, start = self.policy.network, 0
        while start < len(rows):
            end = start + 1
            while end < len(rows) and network.layout_kind.size(rows[start : end + 1]) <= self.policy.token_budget:
                end += 1
            layout, captured = network.lay_out(rows[start:end]), list[Tensor]()

            def capture(
                _: Any, inputs: tuple[Tensor, ...], options: dict[str, Any], into: list[Tensor] = captured
            ) -> None:
                into.append(inputs[0] if inputs else options["hidden_states"])
                raise Reached

            with self.middle.register_forward_pre_hook(capture, with_kwargs=True), suppress(Reached):
                network.run(layout)
            hidden = captured[0].reshape(-1, captured[0].shape[-1]).float()
            yield from (torch.nn.functional.normalize(hidden[path[1:]], dim=1).cpu() for path in layout.paths)
            start = end
