"""The in-process sampler: one batched decode for all groups."""

import logging
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from shunt.adapter.blocks import fast_product
from shunt.config import Config
from shunt.core import Group, Task, View
from shunt.policy.head import tempered_log_probs
from shunt.policy.inputs import Inputs
from shunt.policy.policy import Policy
from shunt.policy.probe import agree, probe_rows
from shunt.sampling.decoders import Decoder, LibraryDecoder, SharedDecoder, SwitchingDecoder, UncachedDecoder
from shunt.sampling.draw import TokenDraw
from shunt.sampling.graphs import GraphDecoder
from shunt.sampling.interleaved import decode_interleaved
from shunt.sampling.text import decode_text

log = logging.getLogger("shunt")

FOLD_FROM = 16  # new tokens from which copying the weights pays for itself


@torch.no_grad()
def choose_decoder(policy: Policy, graphs: bool) -> type[Decoder]:
    """The fastest decoder that reproduces a whole forward pass, with padding, branches and dropped rows."""
    network = policy.network
    prompts = [policy.vision.probe_row] if policy.vision and network.needs_pixels else probe_rows(network)[1:]

    def states(kind: type[Decoder]) -> Tensor:
        decoder = kind(network, prompts, 3, 3)
        tokens = cycle(policy.tokens.probe_ids)
        for rows in ([0, 0, len(prompts) - 1], [1, 2, 2]):
            decoder.select(torch.tensor(rows, device=network.device))
            decoder.feed(Inputs.of([[next(tokens)] for _ in rows], network.device))
        decoder.feed(Inputs.of([[next(tokens)] for _ in rows], network.device))
        return decoder.hidden

    kinds: list[type[Decoder]] = [LibraryDecoder]
    if network.shares_prefixes:
        kinds = [GraphDecoder, SharedDecoder] if graphs else [SharedDecoder]
    for kind in kinds:
        with suppress(Exception):  # Model code fails in any way it likes on a cache that it does not know.
            if agree(states(kind), states(UncachedDecoder), network.model.dtype):
                return kind
    log.warning("This model's cache does not reproduce its forward pass. Sampling goes without, slowly.")
    return UncachedDecoder


class LocalSampler:
    def __init__(self, policy: Policy, config: Config) -> None:
        self.policy, self.config = policy, config
        self.eager = policy.network.device.type == "cpu"
        self.decoder_kind = choose_decoder(policy, config.cuda_graphs and not self.eager and not policy.visual)

    @torch.no_grad()
    def sample(self, tasks: Sequence[Task], seeds: Sequence[Sequence[int]], view: View, version: int) -> list[Group]:
        network, adapter = self.policy.network, self.policy.adapter
        one_by_one = network.needs_pixels or self._crosses_switch(tasks)
        at_once = 1 if one_by_one else max(1, self.config.decode_rows // len(seeds[0]))
        groups: list[Group] = []
        with adapter.view(view), ExitStack() as stack:
            logits_of: Callable[[Tensor], Tensor] = network.logits
            if self.config.max_new_tokens >= FOLD_FROM:
                stack.enter_context(adapter.folded())
                if network.plain_head:
                    logits_of = fast_product(network.head.weight, network.head.bias)
            for start in range(0, len(tasks), at_once):
                part = slice(start, start + at_once)
                groups += self._decode(tasks[part], seeds[part], logits_of, view, version)
        return groups

    def _crosses_switch(self, tasks: Sequence[Task]) -> bool:
        policy = self.policy
        if not (tasks and policy.network.rope_switch):
            return False
        lengths = [len(policy.tokens.prompt_ids(task)) for task in tasks]
        return policy.network.crosses_switch(min(lengths), max(lengths) + policy.room_for(self.config.max_new_tokens))

    def _decode(
        self,
        tasks: Sequence[Task],
        seeds: Sequence[Sequence[int]],
        logits_of: Callable[[Tensor], Tensor],
        view: View,
        version: int,
    ) -> list[Group]:
        policy, config, tokens, visual = self.policy, self.config, self.policy.tokens, self.policy.visual

        def log_probs_of(hidden: Tensor) -> Tensor:
            return tempered_log_probs(logits_of(hidden), config.temperature)

        def on_device(ids: Sequence[int]) -> Tensor:
            return torch.tensor(ids, dtype=torch.long, device=policy.network.device)

        prompts = [tokens.prompt_ids(task) for task in tasks]
        rows = [policy.prompt_row(task, ids) for task, ids in zip(tasks, prompts, strict=True)]
        kind = partial(SwitchingDecoder, self.decoder_kind) if self._crosses_switch(tasks) else self.decoder_kind
        decoder: Decoder = kind(policy.network, rows, len(seeds[0]), policy.room_for(config.max_new_tokens))
        draw = TokenDraw(config, on_device(tokens.stop_ids), on_device(tokens.image_ids))
        if visual:
            answers = iter(decode_interleaved(decoder, log_probs_of, draw, seeds, tasks, visual))
        else:
            answers = iter(decode_text(decoder, log_probs_of, draw, seeds, self.eager))
        return [
            [next(answers).rollout(task, ids, tokens, view, version) for _ in own]
            for task, ids, own in zip(tasks, prompts, seeds, strict=True)
        ]
