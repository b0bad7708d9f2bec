"""The in-process sampler: one batched decode for all groups."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from functools import partial
from itertools import cycle

import torch
from torch import Tensor

from shunt.adapter.blocks import fast_product
from shunt.config.sections import SamplingSettings
from shunt.core import Context, Seeds, Segments, Text, Turn, View, WriteTurns
from shunt.data.messages import notice
from shunt.policy.inputs import Inputs, Row
from shunt.policy.policy import Policy
from shunt.policy.probe import agree, probe_rows
from shunt.sampling.decoders import Decoder, LibraryDecoder, SharedDecoder, SwitchingDecoder, UncachedDecoder
from shunt.sampling.draw import TokenDraw
from shunt.sampling.graphs import GraphDecoder
from shunt.sampling.interleaved import decode_interleaved
from shunt.sampling.local_turns import decode_turns
from shunt.sampling.stop_strings import StopStrings
from shunt.sampling.text import decode_text
from shunt.sampling.turn_decoder import TurnDecoder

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
    def __init__(self, policy: Policy, settings: SamplingSettings) -> None:
        self.policy, self.settings = policy, settings
        self.stop_strings = StopStrings(policy.tokens.tokenizer, settings)
        self.eager = policy.network.device.type == "cpu"
        self.decoder_kind = choose_decoder(policy, settings.cuda_graphs and not self.eager and not policy.visual)

    @torch.no_grad()
    def sample(self, contexts: Sequence[Context], seeds: Seeds, view: View) -> list[list[Segments]]:
        with self._drawing(view) as draw:
            return self._sample(contexts, seeds, draw)

    @contextmanager
    def episodes(self, prompts: Sequence[Row], view: View) -> Iterator[WriteTurns]:
        policy, contexts = self.policy, list(map(Context, prompts))
        with self._drawing(view) as draw:
            if issubclass(self.decoder_kind, SharedDecoder) and not self._crosses_switch(contexts):
                with torch.no_grad():
                    decoder = TurnDecoder(policy.network, prompts, self.settings.max_new_tokens, policy.token_budget)
                yield partial(decode_turns, decoder, draw)
            else:
                notice("This model's cache cannot be kept between turns, so each turn reads its episode again.")
                yield partial(self._turns_afresh, prompts, draw)

    @torch.no_grad()
    def _turns_afresh(self, prompts: Sequence[Row], draw: TokenDraw, turns: Sequence[Turn]) -> list[Text]:
        room = {"max_new_tokens": max(turn.room for turn in turns)}
        contexts = [Context(prompts[turn.row] + turn.history) for turn in turns]
        shorter = replace(draw, settings=self.settings.model_copy(update=room))
        texts = []
        for turn, [[text]] in zip(turns, self._sample(contexts, [[turn.seed] for turn in turns], shorter), strict=True):
            assert isinstance(text, Text)
            assert text.sampled
            cut = Text(text.ids[: turn.room], text.sampled[: turn.room])
            texts.append(text if len(text.ids) <= turn.room else cut)
        return texts

    @contextmanager
    def _drawing(self, view: View) -> Iterator[TokenDraw]:
        network, adapter, tokens = self.policy.network, self.policy.adapter, self.policy.tokens
        on_device = partial(torch.tensor, dtype=torch.long, device=network.device)
        with adapter.view(view), ExitStack() as stack:
            logits_of: Callable[[Tensor], Tensor] = network.logits
            if self.settings.max_new_tokens >= FOLD_FROM:
                stack.enter_context(adapter.folded())
                if network.plain_head:
                    logits_of = fast_product(network.head.weight, network.head.bias)
            stop_ids, banned_ids = on_device(tokens.stop_ids), on_device(tokens.image_ids)
            yield TokenDraw(self.settings, logits_of, stop_ids, banned_ids, self.stop_strings)

    def _sample(self, contexts: Sequence[Context], seeds: Seeds, draw: TokenDraw) -> list[list[Segments]]:
        one_by_one = self.policy.network.needs_pixels or self._crosses_switch(contexts)
        at_once = 1 if one_by_one else max(1, self.settings.decode_rows // len(seeds[0]))
        parts = (slice(start, start + at_once) for start in range(0, len(contexts), at_once))
        answers = (answer for part in parts for answer in self._decode(contexts[part], seeds[part], draw))
        return [[next(answers) for _ in group] for group in seeds]

    def _crosses_switch(self, contexts: Sequence[Context]) -> bool:
        policy = self.policy
        if not (contexts and policy.network.rope_switch):
            return False
        lengths = [len(context.ids) for context in contexts]
        return policy.network.crosses_switch(min(lengths), max(lengths) + policy.room_for(self.settings.max_new_tokens))

    def _decode(self, contexts: Sequence[Context], seeds: Seeds, draw: TokenDraw) -> list[Segments]:
        policy, rows = self.policy, [context.ids for context in contexts]
        kind = partial(SwitchingDecoder, self.decoder_kind) if self._crosses_switch(contexts) else self.decoder_kind
        decoder: Decoder = kind(policy.network, rows, len(seeds[0]), policy.room_for(self.settings.max_new_tokens))
        if policy.visual:
            return decode_interleaved(decoder, draw, seeds, contexts, policy.visual)
        return decode_text(decoder, draw, seeds, self.eager)
