"""Decodes text with visual steps between. Rows advance together, one input at a time.

A visual step's inputs wait in a queue, and its rollout chooses nothing until they have all been fed.
"""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from shunt.core import VISUAL_STEP, Task, VisualStep
from shunt.policy.inputs import Inputs
from shunt.policy.visual_steps import VisualChannel
from shunt.sampling.decoders import Decoder
from shunt.sampling.draw import TokenDraw, Written, draw


@dataclass
class _Writer:
    task: Task
    rng: np.random.Generator
    row: int  # in the decoder; rollouts that are alike so far share one
    written: Written = field(default_factory=Written)
    queue: deque[int] = field(default_factory=deque)


def decode_interleaved(
    decoder: Decoder,
    log_probs_of: Callable[[Tensor], Tensor],
    draw_token: TokenDraw,
    seeds: Sequence[Sequence[int]],
    tasks: Sequence[Task],
    visual: VisualChannel,
) -> list[Written]:
    writers = [_Writer(tasks[row], np.random.default_rng(seed), row) for row, own in enumerate(seeds) for seed in own]
    stops, limit, live = set(draw_token.stop_ids.tolist()), draw_token.config.max_new_tokens, writers
    while True:
        if choosing := [writer for writer in live if not writer.queue]:
            _choose(choosing, decoder.hidden[[writer.row for writer in choosing]], log_probs_of, draw_token, visual)
        live = [w for w in live if w.written.ids[-1] not in stops and len(w.written.ids) < limit]
        if not live:
            return [writer.written for writer in writers]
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
    temperature = draw_token.config.temperature
    uniforms = torch.tensor([writer.rng.random() for writer in writers], dtype=torch.float64, device=hidden.device)
    lengths = torch.tensor([len(writer.written.ids) for writer in writers], device=hidden.device)
    tokens, token_log_probs = (values.tolist() for values in draw_token(log_probs_of(hidden), uniforms, lengths))
    of_step, of_token = (values.tolist() for values in visual.decision(hidden, temperature))
    for index, writer in enumerate(writers):
        written = writer.written
        is_open = visual.is_open(writer.task, len(written.visual))
        if is_open and writer.rng.random() < np.exp(of_step[index]):
            options = visual.options(hidden[index, None], writer.task, temperature)[0].cpu()
            factors = draw(options, torch.from_numpy(writer.rng.random(len(options))))
            step = VisualStep(tuple(factors.tolist()), tuple(options.gather(1, factors[:, None])[:, 0].tolist()))
            written.ids.append(VISUAL_STEP)
            written.sampled.append(of_step[index])
            written.visual.append(step)
            writer.queue += visual.inputs(writer.task, step.factors)
        else:
            written.ids.append(tokens[index])
            written.sampled.append(token_log_probs[index] + (of_token[index] if is_open else 0.0))
            writer.queue.append(tokens[index])
