"""Finds the fastest way of decoding that reproduces the model's whole forward pass, and names any that does not."""

import logging
from contextlib import nullcontext
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from shunt.policy.inputs import Inputs
from shunt.policy.loading import first_line
from shunt.policy.policy import Policy
from shunt.policy.probe import agree, probe_rows
from shunt.sampling.decoders import DecoderKind, LibraryDecoder, SharedDecoder, UncachedDecoder
from shunt.sampling.graphs import GraphDecoder, Graphs

log = logging.getLogger("shunt")


@torch.no_grad()
def choose_decoder(policy: Policy, graphs: Graphs | None, folds: bool) -> tuple[DecoderKind, bool]:
    """The decoder, and whether it may run the view folded."""
    cached: DecoderKind = SharedDecoder if policy.network.shares_prefixes else LibraryDecoder
    ways = [(cached, False, "without a cache, slowly")]  # each with what becomes of sampling if it fails
    if folds:
        ways.insert(0, (cached, True, "with LoRA apart from the weights"))
    if graphs and cached is SharedDecoder and not policy.visual:
        ways.insert(0, (partial(GraphDecoder, graphs), folds, "without CUDA graphs"))
    elif graphs:
        log.info("Sampling goes without CUDA graphs, which need shared prompts and no visual steps.")
    expected = _states(policy, UncachedDecoder, False)
    for kind, folded, fallback in ways:
        try:
            if agree(_states(policy, kind, folded), expected, policy.network.model.dtype):
                return kind, folded
            reason = "the faster way did not reproduce this model's forward pass"
        except Exception as error:  # Model code fails in any way it likes on a cache that it does not know.
            reason = first_line(error)
        finally:
            if graphs:
                graphs.release()
        log.warning("Sampling goes %s: %s.", fallback, reason.rstrip("."))
    return UncachedDecoder, False


def _states(policy: Policy, kind: DecoderKind, folded: bool) -> Tensor:
    """After padding, branches and dropped rows. The first batch leaves its graphs to the second, with other prompts."""
    network, rows, states = policy.network, probe_rows(policy.network), []
    tokens = cycle(policy.tokens.probe_ids)
    for prompts in [[policy.vision.probe_row]] if policy.vision and network.needs_pixels else [rows[1:], rows[::-2]]:
        with policy.adapter.view("full"), policy.adapter.folded() if folded else nullcontext():
            decoder = kind(network, prompts, 3, 3)
            for kept in ([0, 0, len(prompts) - 1], [1, 2, 2], [0, 1, 2]):
                decoder.select(torch.tensor(kept, device=network.device))
                decoder.feed(Inputs.of([[next(tokens)] for _ in kept], network.device))
            states.append(decoder.hidden.clone())
    return torch.cat(states)
