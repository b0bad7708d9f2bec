"""Decodes text with visual steps between. Rows advance together, one input at a time.

A visual step's inputs wait in a queue, and its rollout chooses nothing until they have all been fed.
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import groupby

import numpy as np
import torch
from torch import Tensor

from shunt.core import Context, Picture, Segment, Text, VisualStep
from shunt.policy.inputs import Inputs
from shunt.policy.visual_steps import VisualChannel
from shunt.sampling.decoders import Decoder
from shunt.sampling.draw import TokenDraw, draw


@dataclass
class _Writer:
    images: Sequence[Picture]
    rng: np.random.Generator
    row: int  # in the decoder; rollouts that are alike so far share one
    choices: list[Text | VisualStep] = field(default_factory=list)  # a Text for each token
    queue: deque[int] = field(default_factory=deque)

    def segments(self) -> Iterator[Segment]:
        for _, run in groupby(self.choices, type):
            choices = list(run)
            if tokens := [choice for choice in choices if isinstance(choice, Text)]:
                yield Text(tuple(t.ids[0] for t in tokens), tuple(p for t in tokens for p in t.sampled or ()))
            else:
                yield from choices


def decode_interleaved(
    decoder: Decoder,
    log_probs_of: Callable[[Tensor], Tensor],
    draw_token: TokenDraw,
    seeds: Sequence[Sequence[int]],
    contexts: Sequence[Context],
    visual: VisualChannel,
) -> list[tuple[Segment, ...]]:
    writers = [
        _Writer(contexts[row].images, np.random.default_rng(seed), row)
        for row, group in enumerate(seeds)
        for seed in group
    ]
    stops, limit, live = set(draw_token.stop_ids.tolist()), draw_token.settings.max_new_tokens, writers
    while True:
        if choosing := [writer for writer in live if not writer.queue]:
            _choose(choosing, decoder.hidden[[writer.row for writer in choosing]], log_probs_of, draw_token, visual)
        live = [
            w
            for w in live
            if not (isinstance(last := w.choices[-1], Text) and last.ids[0] in stops) and len(w.choices) < limit
        ]
        if not live:
            return [tuple(writer.segments()) for writer in writers]
        histories = [(writer.row, writer.queue.popleft()) for writer in live]
        distinct = sorted(set(histories))
        for writer, history in zip(live, histories, strict=True):
            writer.row = distinct.index(history)
        rows, device = [row for row, _ in distinct], decoder.hidden.device
        if rows != list(range(len(decoder.hidden))):
            decoder.select(torch.tensor(rows, device=device))
        decoder.feed(Inputs.of([[item] for _, item in distinct], device))


def _choose(
    writers: Sequence[_Writer],
    hidden: Tensor,
    log_probs_of: Callable[[Tensor], Tensor],
    draw_token: TokenDraw,
    visual: VisualChannel,
) -> None:
    """Add a token or a visual step to each."""
    temperature = draw_token.settings.temperature
    uniforms = torch.tensor([writer.rng.random() for writer in writers], dtype=torch.float64, device=hidden.device)
    lengths = torch.tensor([len(writer.choices) for writer in writers], device=hidden.device)
    tokens, token_log_probs = (values.tolist() for values in draw_token(log_probs_of(hidden), uniforms, lengths))
    of_step, of_token = (values.tolist() for values in visual.decision(hidden, temperature))
    for index, writer in enumerate(writers):
        is_open = visual.is_open(writer.images, sum(isinstance(choice, VisualStep) for choice in writer.choices))
        if is_open and writer.rng.random() < np.exp(of_step[index]):
            options = visual.options(hidden[index, None], writer.images, temperature)[0].cpu()
            factors = draw(options, torch.from_numpy(writer.rng.random(len(options))))
            sampled = tuple(options.gather(1, factors[:, None])[:, 0].tolist())
            writer.choices.append(VisualStep(tuple(factors.tolist()), sampled, of_step[index]))
            writer.queue += visual.inputs(writer.images, factors.tolist())
        else:
            writer.choices.append(
                Text((tokens[index],), (token_log_probs[index] + (of_token[index] if is_open else 0.0),))
            )
            writer.queue.append(tokens[index])
