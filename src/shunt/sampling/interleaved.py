"""Decodes text with visual steps between. Rows advance together, one input at a time.

A visual step's inputs wait in a queue, and its rollout chooses nothing until they have all been fed.
"""

from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shunt.core import Context, Picture, Seeds, Segments, Text, VisualStep
from shunt.policy.inputs import Inputs
from shunt.policy.visual_steps import VisualChannel
from shunt.sampling.decoders import Decoder
from shunt.sampling.draw import TokenDraw, draw, entropy
from shunt.sampling.stop_strings import StopStrings


@dataclass
class _Writer:
    """One rollout, while it is being sampled."""

    images: Sequence[Picture]
    rng: np.random.Generator
    row: int  # in the decoder; rollouts that are alike so far share one
    segments: list[Text | VisualStep] = field(default_factory=list)
    length: int = 0  # tokens and visual steps
    stopped: bool = False
    queue: deque[int] = field(default_factory=deque)

    def write(self, token: int, log_prob: float, entropy: float, stop_strings: StopStrings) -> None:
        text = Text(())
        if self.segments and isinstance(last := self.segments[-1], Text):
            text, self.segments = last, self.segments[:-1]
        ids, sampled = (*text.ids, token), (*(text.sampled or ()), log_prob)
        self.stopped = stop_strings.end(ids, self.length + 1)
        self.segments.append(Text(ids, sampled, at_stop_string=self.stopped, entropy=(text.entropy or 0.0) + entropy))
        self.queue.append(token)


def decode_interleaved(
    decoder: Decoder, draw_token: TokenDraw, seeds: Seeds, contexts: Sequence[Context], visual: VisualChannel
) -> list[Segments]:
    live = writers = [
        _Writer(contexts[row].images, np.random.default_rng(seed), row)
        for row, group in enumerate(seeds)
        for seed in group
    ]
    while True:
        if choosing := [writer for writer in live if not writer.queue]:
            _choose(choosing, decoder.hidden[[writer.row for writer in choosing]], draw_token, visual)
        live = [writer for writer in live if not writer.stopped and writer.length < draw_token.settings.max_new_tokens]
        if not live:
            return [tuple(writer.segments) for writer in writers]
        histories = [(writer.row, writer.queue.popleft()) for writer in live]
        distinct = sorted(set(histories))
        for writer, history in zip(live, histories, strict=True):
            writer.row = distinct.index(history)
        rows, device = [row for row, _ in distinct], decoder.hidden.device
        if rows != list(range(len(decoder.hidden))):
            decoder.select(torch.tensor(rows, device=device))
        decoder.feed(Inputs.of([[item] for _, item in distinct], device))


def _choose(writers: Sequence[_Writer], hidden: Tensor, draw_token: TokenDraw, visual: VisualChannel) -> None:
    """Add a token or a visual step to each."""
    temperature, stop_ids = draw_token.settings.temperature, draw_token.stop_ids.tolist()
    uniforms = torch.tensor([writer.rng.random() for writer in writers], dtype=torch.float64, device=hidden.device)
    lengths = torch.tensor([writer.length for writer in writers], device=hidden.device)
    distributions = draw_token.log_probs(hidden)
    tokens, log_probs = (values.tolist() for values in draw_token(distributions, uniforms, lengths))
    entropies = entropy(distributions).tolist()
    of_step, of_token = (values.tolist() for values in visual.decision(hidden, temperature))
    for index, writer in enumerate(writers):
        is_open = visual.is_open(writer.images, sum(isinstance(segment, VisualStep) for segment in writer.segments))
        if is_open and writer.rng.random() < np.exp(of_step[index]):
            options = visual.options(hidden[index, None], writer.images, temperature)[0].cpu()
            factors = draw(options, torch.from_numpy(writer.rng.random(len(options))))
            sampled = tuple(options.gather(1, factors[:, None])[:, 0].tolist())
            writer.segments.append(VisualStep(tuple(factors.tolist()), sampled, of_step[index]))
            writer.queue += visual.inputs(writer.images, factors.tolist())
        else:
            log_prob = log_probs[index] + (of_token[index] if is_open else 0.0)
            writer.write(tokens[index], log_prob, entropies[index], draw_token.stop_strings)
            writer.stopped |= tokens[index] in stop_ids
        writer.length += 1
