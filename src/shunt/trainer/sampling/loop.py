"""The one loop over tokens: for completions, for turns of episodes, and with visual steps between.

Rollouts advance together, one input at a time. A visual step's inputs wait in a queue, and its rollout chooses
nothing until they have all been fed.
"""

from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np
import torch
from torch import Tensor

from shunt.core.records import Picture, Segments, Text, VisualStep
from shunt.trainer.policy.inputs import Row
from shunt.trainer.policy.visual_steps import VisualChannel
from shunt.trainer.sampling.draw import TokenDraw, draw, entropy


class Cache(Protocol):
    """A model's state for each rollout. Those that are alike so far may share one."""

    def newest_states(self, rows: Sequence[int]) -> tuple[Tensor, list[int]]:
        """Hidden states, and which of them is each row's."""

    def extend(self, additions: Mapping[int, Row]) -> None:
        """Append one input to each row that goes on."""


@dataclass
class Writer:
    """One rollout, or one turn, while it is being sampled."""

    row: int  # in the cache
    rng: np.random.Generator
    room: int  # for tokens and visual steps
    images: Sequence[Picture] = ()
    length: int = 0
    stopped: bool = False
    queue: deque[int] = field(default_factory=deque)
    segments: list[Text | VisualStep] = field(default_factory=list)
    # The text since the last visual step:
    ids: list[int] = field(default_factory=list)
    sampled: list[float] = field(default_factory=list)
    entropy: float = 0.0

    def close_text(self, at_stop_string: bool = False) -> None:
        if self.ids:
            self.segments.append(Text(tuple(self.ids), tuple(self.sampled), False, at_stop_string, self.entropy))
        self.ids, self.sampled, self.entropy = [], [], 0.0


def decode(
    cache: Cache, writers: Sequence[Writer], draw_token: TokenDraw, visual: VisualChannel | None = None
) -> list[Segments]:
    live = writers
    while live:
        if choosing := [writer for writer in live if not writer.queue]:
            _choose(choosing, *cache.newest_states([writer.row for writer in choosing]), draw_token, visual)
        if live := [writer for writer in live if not writer.stopped and writer.length < writer.room]:
            cache.extend({writer.row: (writer.queue.popleft(),) for writer in live})
    for writer in writers:
        writer.close_text()
    return [tuple(writer.segments) for writer in writers]


def _choose(
    writers: Sequence[Writer], states: Tensor, places: list[int], draw_token: TokenDraw, visual: VisualChannel | None
) -> None:
    """Add a token or a visual step to each."""
    device, temperature = states.device, draw_token.settings.temperature
    uniforms = torch.tensor([writer.rng.random() for writer in writers], dtype=torch.float64, device=device)
    rows, lengths = torch.tensor([places, [writer.length for writer in writers]], device=device)
    distributions = draw_token.log_probs(states)
    drawn = (*draw_token(distributions[rows], uniforms, lengths), entropy(distributions)[rows])
    tokens, log_probs, entropies = torch.stack([values.double() for values in drawn]).tolist()  # A GPU waits once.
    decisions = list(zip(*(x.tolist() for x in visual.decision(states, temperature)), strict=True)) if visual else []
    for writer, place, token, log_prob, its_entropy in zip(writers, places, tokens, log_probs, entropies, strict=True):
        writer.length += 1
        if visual and visual.is_open(writer.images, sum(isinstance(part, VisualStep) for part in writer.segments)):
            of_step, of_token = decisions[place]
            if writer.rng.random() < np.exp(of_step):
                _take_visual_step(
                    writer, visual, visual.options(states[place, None], writer.images, temperature), of_step
                )
                continue
            log_prob += of_token
        writer.ids.append(int(token))
        writer.sampled.append(log_prob)
        writer.entropy += its_entropy
        writer.queue.append(int(token))
        writer.stopped = int(token) in draw_token.stops
    written = [writer for writer in writers if writer.ids]
    for writer, ends in zip(written, draw_token.stop_strings.ends([(w.ids, w.length) for w in written]), strict=True):
        if ends:
            writer.stopped = True
            writer.close_text(at_stop_string=True)


def _take_visual_step(writer: Writer, visual: VisualChannel, options: Tensor, of_step: float) -> None:
    options = options[0].cpu()
    factors = draw(options, torch.from_numpy(writer.rng.random(len(options))))
    sampled = tuple(options.gather(1, factors[:, None])[:, 0].tolist())
    writer.close_text()
    writer.segments.append(VisualStep(tuple(factors.tolist()), sampled, of_step))
    writer.queue += visual.inputs(writer.images, factors.tolist())
