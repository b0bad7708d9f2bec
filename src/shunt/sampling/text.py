"""Decodes text. Its state is all tensors, so a GPU need not wait for the host at every token."""

import numpy as np
import torch

from shunt.core import Seeds, Segments, Text
from shunt.policy.inputs import Inputs
from shunt.sampling.decoders import Decoder
from shunt.sampling.draw import TokenDraw, entropy

GPU_CHECK_EVERY = 4  # tokens between checks of how many rows have finished
GPU_DROP_BEFORE = 16  # Dropping rows moves the cache, which pays only with this many tokens to go.


def decode_text(decoder: Decoder, draw: TokenDraw, seeds: Seeds, eager: bool) -> list[Segments]:
    """`eager` drops finished rollouts after every token, and lets those that are alike so far share a row."""
    device, limit = decoder.hidden.device, draw.settings.max_new_tokens
    numbers = np.stack([np.random.default_rng(seed).random(limit) for group in seeds for seed in group])
    uniforms = torch.from_numpy(numbers).to(device)
    ids, sampled = torch.zeros_like(uniforms, dtype=torch.long), torch.zeros_like(uniforms, dtype=torch.float32)
    live = torch.arange(len(uniforms), device=device)
    lengths, entropies = torch.zeros_like(live), torch.zeros_like(live, dtype=torch.float32)
    running = torch.ones_like(live, dtype=torch.bool)  # a finished rollout stays live until the next check
    rows = live // len(seeds[0])  # each live rollout's row in the decoder

    for position in range(limit):
        log_probs = draw.log_probs(decoder.hidden)
        tokens, sampled[live, position] = draw(log_probs[rows], uniforms[live, position], lengths[live])
        ids[live, position] = tokens
        lengths[live] += running
        entropies[live] += entropy(log_probs)[rows].where(running, 0.0)
        running &= (tokens[:, None] != draw.stop_ids).all(1)
        if draw.settings.stop:
            running &= ~draw.stop_strings.completed(ids[live, : position + 1], position + 1)
        if position + 1 == limit:
            break
        share_to_keep = 0.5 if limit - position >= GPU_DROP_BEFORE else 0.0
        if eager or position == 0 or (position % GPU_CHECK_EVERY == 0 and running.sum() <= share_to_keep * len(live)):
            live, rows, tokens, running = live[running], rows[running], tokens[running], running[running]
            if not len(live):
                break
            # Rollouts with the same row and the same new token are alike, and one `member` stands for them all.
            histories = rows * log_probs.shape[1] + tokens if eager else live
            distinct, next_rows = histories.unique(return_inverse=True)
            member = torch.empty_like(distinct).scatter_(0, next_rows, torch.arange(len(live), device=device))
            if rows[member].tolist() != list(range(len(decoder.hidden))):
                decoder.select(rows[member])
            rows, tokens = next_rows, tokens[member]
        decoder.feed(Inputs(tokens[:, None]))
    return [
        (
            Text(
                tuple(row[:length]),
                tuple(log_probs[:length]),
                at_stop_string=draw.stop_strings.end(row[:length], length),
                entropy=total,
            ),
        )
        for row, log_probs, length, total in zip(
            *map(torch.Tensor.tolist, (ids, sampled, lengths, entropies)), strict=True
        )
    ]
