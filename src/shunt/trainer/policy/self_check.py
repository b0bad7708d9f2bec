"""Turns a fast path on only where it reproduces the model's own forward pass and gradient.

A shared prompt that is wrong raises no error, and can give right log-probs with wrong gradients.
"""

import logging
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

from shunt.core.errors import InputError
from shunt.trainer.policy.attention import Unsupported, attention_scores, has_only_attention
from shunt.trainer.policy.inputs import Row
from shunt.trainer.policy.layouts import common_length
from shunt.trainer.policy.loading import first_line
from shunt.trainer.policy.network import Network
from shunt.trainer.policy.norms import fuse_norms
from shunt.trainer.policy.tokens import first_ordinary_token

log = logging.getLogger("shunt")

TOLERANCE = {torch.float32: 1e-3, torch.float16: 0.03, torch.bfloat16: 0.15}


def check_rows(network: Network) -> list[Row]:
    """Two rows that begin alike, and one that shares nothing with them."""
    first = first_ordinary_token(network.head.out_features)
    return [tuple(first + n for n in row) for row in [(3, 4, 5, 6, 7), (3, 4, 5, 8, 9, 6), (9, 7, 4)]]


def agree(found: Tensor, expected: Tensor, dtype: torch.dtype) -> bool:
    return bool((found.float() - expected.float()).norm() <= TOLERANCE[dtype] * expected.float().norm())


@torch.no_grad()
def require_causal(network: Network) -> None:
    """Scoring reads a whole rollout in one pass, which is right only if no token sees a later one."""
    first, second = check_rows(network)[:2]
    states, twin = (network.run(network.lay_out([row[:5]]))[: common_length(first, second)] for row in (first, second))
    if states.isfinite().all() and not agree(states, twin, network.model.dtype):
        raise InputError(f"in this {type(network.model).__name__}, a token sees later ones; use a causal model")


def choose_fast_paths(network: Network) -> None:
    require_causal(network)
    with torch.no_grad():
        # Large states, since a soft cap leaves small logits nearly as they are.
        noise = torch.randn(2, network.head.in_features, generator=torch.Generator().manual_seed(0))
        hidden = (30 * noise).to(network.head.weight)
        network.plain_head = torch.equal(network.logits(hidden).float(), network.head(hidden[None])[0].float())
    try:
        expected = _states_and_gradient(network)
    except RuntimeError as error:  # A job that only samples needs no backward pass.
        log.info("Scoring plain rows, since no faster way can be checked: %s", first_line(error))
        return
    forwards = fuse_norms(network.language_model)
    if forwards and (reason := _failure(partial(_check_states, network, expected))):
        for norm, forward in forwards.items():
            norm.forward = forward
        log.info("Running the model's own norms, which are slower than torch's: %s.", reason)
    if not network.needs_pixels:
        _choose_attention(network, expected)
    if network.shares_prefixes and has_16_bit_kernels(network):
        _choose_cache(network)


def has_16_bit_kernels(network: Network) -> bool:
    return network.device.type == "cuda" and network.model.dtype != torch.float32


def _choose_attention(network: Network, expected: tuple[Tensor, Tensor]) -> None:
    no_flash = None
    if has_16_bit_kernels(network) and not (no_flash := _failure(partial(_check_tree, network, expected, flash=True))):
        return
    if reason := _failure(partial(_check_tree, network, expected, flash=False)):
        network.share_prefixes(False)
        log.info("Scoring plain rows, without shared prompts, for this model: %s.", reason)
    elif no_flash:
        log.info("Scoring with masked attention, which is slower than FlashAttention: %s.", no_flash)


def _choose_cache(network: Network) -> None:
    if reason := _failure(partial(_check_scores, network)):
        log.info("Sampling goes with keys and values in float32, which take twice the memory: %s.", reason)
    else:
        network.cache_dtype = network.model.dtype


def _check_scores(network: Network) -> None:
    noise = torch.randn(2, 4, 16, 16, generator=torch.Generator().manual_seed(0))
    queries, keys = noise.to(network.device, network.model.dtype)
    found, expected = attention_scores(queries, keys.mT, 1.0), queries.double() @ keys.double().mT
    if not torch.allclose(found.double(), expected, rtol=0, atol=1e-4):
        raise Unsupported("the faster way rounds attention's scores")


def _failure(check: Callable[[], None]) -> str | None:
    try:
        check()
    except Exception as error:  # Model code fails in any way it likes on an attention that it does not know.
        cause = first_line(error).rstrip(".")
        return cause if isinstance(error, Unsupported) else f"the faster way fails ({cause[:100]})"
    return None


def _check_states(network: Network, expected: tuple[Tensor, Tensor]) -> None:
    found = _states_and_gradient(network)
    if not all(agree(a, b, network.model.dtype) for a, b in zip(found, expected, strict=True)):
        raise Unsupported("the faster way did not reproduce its own forward pass")


def _check_tree(network: Network, expected: tuple[Tensor, Tensor], flash: bool) -> None:
    if not has_only_attention(network.text_config):
        raise Unsupported("it has layers other than full or sliding attention")
    network.share_prefixes(True, flash)
    _check_states(network, expected)
    row = check_rows(network)[0]
    with torch.no_grad(), network.trunk(row[:2]) as trunk:
        rest = network.run(network.lay_out([row], trunk))
        if not agree(rest, expected[0][2 : len(row)], network.model.dtype):
            raise Unsupported("it cannot continue from a prompt's keys and values")


@torch.enable_grad()
def _states_and_gradient(network: Network) -> tuple[Tensor, Tensor]:
    """Each row's hidden states, and the gradient that they send to a scale on the embeddings."""
    rows = check_rows(network)
    layout = network.lay_out(rows)
    embeddings = network.model.get_input_embeddings()
    scales = torch.ones(max(map(max, rows)) + 1, embeddings.weight.shape[1], device=network.device)
    scales.requires_grad_()
    with embeddings.register_forward_hook(lambda _, ids, vectors: vectors * scales[ids[0]].to(vectors.dtype)):
        states = network.run(layout)[torch.cat(layout.paths)].float()
    direction = torch.randn(states.shape, generator=torch.Generator().manual_seed(0)).to(states)
    return states.detach(), torch.autograd.grad((states * direction).mean(0).sum(), scales)[0]
