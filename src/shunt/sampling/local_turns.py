"""Samples one turn of many episodes, from a cache that outlasts the turn."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from shunt.core import Text, Turn
from shunt.sampling.draw import TokenDraw, entropy
from shunt.sampling.turn_decoder import TurnDecoder


@dataclass
class _Writing:
    turn: Turn
    uniforms: list[float]
    ids: list[int] = field(default_factory=list)
    sampled: list[float] = field(default_factory=list)
    entropy: float = 0.0
    at_stop_string: bool = False


@torch.no_grad()
def decode_turns(decoder: TurnDecoder, draw: TokenDraw, turns: Sequence[Turn]) -> list[Text]:
    device, stop_ids = decoder.states.device, set(draw.stop_ids.tolist())
    # A turn's last token was drawn and never fed, so it comes with what the row was shown since.
    decoder.extend(
        {turn.row: turn.history[decoder.lengths[decoder.slot_of[turn.row]] :] for turn in turns if turn.history}
    )
    live = writings = [_Writing(turn, np.random.default_rng(turn.seed).random(turn.room).tolist()) for turn in turns]
    while live:
        length = len(live[0].ids)
        states, places = decoder.newest_states([one.turn.row for one in live])
        log_probs = draw.log_probs(states)
        uniforms = torch.tensor([one.uniforms[length] for one in live], dtype=torch.float64, device=device)
        tokens, sampled = draw(log_probs[places], uniforms, torch.full((len(live),), length, device=device))
        found = zip(live, tokens.tolist(), sampled.tolist(), entropy(log_probs)[places].tolist(), strict=True)
        for one, token, log_prob, its_entropy in found:
            one.ids.append(token)
            one.sampled.append(log_prob)
            one.entropy += its_entropy
            one.at_stop_string = draw.stop_strings.end(one.ids, length + 1)
        live = [
            one for one in live if not (one.at_stop_string or one.ids[-1] in stop_ids or length + 1 == one.turn.room)
        ]
        decoder.extend({one.turn.row: (one.ids[-1],) for one in live})
    return [Text(tuple(one.ids), tuple(one.sampled), False, one.at_stop_string, one.entropy) for one in writings]
