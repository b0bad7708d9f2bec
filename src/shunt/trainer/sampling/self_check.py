"""Finds the fastest way of decoding that reproduces the model's whole forward pass, and names any that does not."""

import logging
from contextlib import nullcontext
from functools import cache, partial
from itertools import cycle

import torch
from torch import Tensor

from shunt.trainer.policy.inputs import Inputs, Row
from shunt.trainer.policy.loading import first_line
from shunt.trainer.policy.policy import Policy
from shunt.trainer.policy.self_check import TOLERANCE, agree, check_rows
from shunt.trainer.sampling.decoders import DecoderKind, LibraryDecoder, SharedDecoder, UncachedDecoder
from shunt.trainer.sampling.graphs import GraphDecoder, Graphs, copies_experts

log = logging.getLogger("shunt")

NOISES = (0.01, 0.015, 0.02, 0.03, 0.05, 0.08, 0.12, 0.2, 0.3, 0.5)  # of the trial adapter's weights
CLEAR_EFFECT = 2 * TOLERANCE[torch.bfloat16]  # on the hidden states, relative to their size


@torch.no_grad()
def choose_decoder(policy: Policy, graphs: Graphs | None, folds: bool) -> tuple[DecoderKind, bool]:
    """The decoder, and whether it may run the view folded."""
    cached: DecoderKind = SharedDecoder if policy.network.shares_prefixes else LibraryDecoder
    noise = _clear_noise(policy) if folds or graphs else 0.0
    # Each with its trial adapter, and what becomes of sampling if it fails. The last runs LoRA as scoring does.
    ways = [(cached, False, 0.0, "without a cache, slowly")]
    if folds:
        ways.insert(0, (cached, True, noise, "with LoRA apart from the weights"))
    if graphs and (cached is not SharedDecoder or policy.visual):
        log.info("Sampling goes without CUDA graphs, which need shared prompts and no visual steps.")
    elif graphs and copies_experts(policy.network):
        log.info("Sampling goes without CUDA graphs: here, they would hold a copy of each rollout's experts.")
    elif graphs:
        ways.insert(0, (partial(GraphDecoder, graphs), folds, noise, "without CUDA graphs"))
    expected = cache(partial(_states, policy, UncachedDecoder, False))
    for kind, folded, its_noise, fallback in ways:
        try:
            if agree(_states(policy, kind, folded, its_noise), expected(its_noise), policy.network.model.dtype):
                return kind, folded
            reason = "the faster way did not reproduce this model's forward pass"
        except Exception as error:  # Model code fails in any way it likes on a cache that it does not know.
            reason = first_line(error)
        finally:
            if graphs:
                graphs.release()
        log.warning("Sampling goes %s: %s.", fallback, reason.rstrip("."))
    return UncachedDecoder, False


def _clear_noise(policy: Policy) -> float:
    """The least that changes the model clearly. More would magnify its rounding, and fail a way that is right."""
    network, adapter = policy.network, policy.adapter
    layout = network.lay_out(_batches(policy)[0])
    with adapter.view("full"):
        before = network.run(layout).float()
        for noise in NOISES:
            with adapter.using(adapter.trial_weights(noise, seed=0)):
                if (network.run(layout) - before).norm() >= CLEAR_EFFECT * before.norm():
                    break
    return noise


def _batches(policy: Policy) -> list[list[Row]]:
    rows = check_rows(policy.network)
    return [[policy.vision.probe_row]] if policy.vision and policy.network.needs_pixels else [rows[1:], rows[::-2]]


def _states(policy: Policy, kind: DecoderKind, folded: bool, noise: float) -> Tensor:
    """After padding, branches and dropped rows.

    The first batch leaves its graphs to the second, which has other prompts and another trial adapter.
    """
    network, adapter, tokens, states = policy.network, policy.adapter, cycle(policy.tokens.probe_ids), []
    for seed, prompts in enumerate(_batches(policy)):
        trial = adapter.using(adapter.trial_weights(noise, seed)) if noise else nullcontext()
        with trial, adapter.view("full"), adapter.folded() if folded else nullcontext():
            decoder = kind(network, prompts, 3, 3)
            for kept in ([0, 0, len(prompts) - 1], [1, 2, 2], [0, 1, 2]):
                decoder.select(torch.tensor(kept, device=network.device))
                decoder.feed(Inputs.of([[next(tokens)] for _ in kept], network.device))
            states.append(decoder.hidden.clone())
    return torch.cat(states)
