"""The in-process sampler: one batched decode for all groups."""

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import torch
from torch import Tensor

from shunt.core.data.messages import notice
from shunt.core.records import Segments, Text, View
from shunt.trainer.adapter.linear import fast_product
from shunt.trainer.config.sections import SamplingSettings
from shunt.trainer.policy.allocator import release_freed_memory
from shunt.trainer.policy.inputs import Row
from shunt.trainer.policy.out_of_memory import is_out_of_memory, retrying
from shunt.trainer.policy.policy import Policy
from shunt.trainer.records import Context, Seeds, Turn, WriteTurns
from shunt.trainer.sampling.branches import Branches
from shunt.trainer.sampling.decoders import SharedDecoder, SwitchingDecoder, UncachedDecoder
from shunt.trainer.sampling.draw import TokenDraw
from shunt.trainer.sampling.graphs import CaptureFailed, Graphs
from shunt.trainer.sampling.loop import Writer, decode
from shunt.trainer.sampling.self_check import choose_decoder
from shunt.trainer.sampling.stop_strings import StopStrings
from shunt.trainer.sampling.turn_decoder import TurnDecoder

log = logging.getLogger("shunt")

FOLD_FROM = 16  # new tokens from which copying the weights pays for itself


def is_eager(device: torch.device) -> bool:
    """A CPU saves time with every row that it drops or shares. A GPU would spend more on moving the cache."""
    return device.type == "cpu"


class LocalSampler:
    def __init__(self, policy: Policy, settings: SamplingSettings) -> None:
        self.policy, self.settings, self.rows_at_once = policy, settings, settings.decode_rows
        self.stop_strings = StopStrings(policy.tokens.tokenizer, settings)
        self.eager, self.graphs = is_eager(policy.network.device), Graphs()
        graphs = self.graphs if settings.cuda_graphs and not self.eager else None
        self.decoder_kind, self.folds = choose_decoder(policy, graphs, settings.max_new_tokens >= FOLD_FROM)

    @torch.no_grad()
    def sample(self, contexts: Sequence[Context], seeds: Seeds, view: View) -> list[list[Segments]]:
        with self._drawing(view) as draw:
            return self._sample(contexts, seeds, draw)

    @contextmanager
    def episodes(self, prompts: Sequence[Row], view: View) -> Iterator[WriteTurns]:
        keeps_cache = self.policy.network.shares_prefixes and self.decoder_kind is not UncachedDecoder
        with self._drawing(view) as draw:
            if keeps_cache and not self._crosses_switch(list(map(Context, prompts))):
                yield partial(self._turns, prompts, draw, [])
            else:
                notice("This model's cache cannot be kept between turns, so each turn reads its episode again.")
                yield partial(self._turns_afresh, prompts, draw)

    @torch.no_grad()
    def _turns(
        self, prompts: Sequence[Row], draw: TokenDraw, kept: list[TurnDecoder | None], turns: Sequence[Turn]
    ) -> list[Text]:
        """`kept` is empty in the first turn, and then holds the decoder, or None once memory has run out."""
        policy = self.policy
        try:
            if not kept:
                kept.append(TurnDecoder(policy.network, prompts, self.settings.max_new_tokens, policy.token_budget))
            if kept[0]:
                return decode_turns(kept[0], draw, turns)
        except RuntimeError as error:
            if not is_out_of_memory(error):
                raise
            kept[:], self.rows_at_once = [None], max(1, len(prompts) // 2)
            log.warning("Out of memory. Going on with %d episodes at once.", self.rows_at_once)
        return self._turns_afresh(prompts, draw, turns)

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
        if network.device.type == "cpu":
            release_freed_memory()
        with adapter.view(view), ExitStack() as stack:
            logits_of: Callable[[Tensor], Tensor] = network.logits
            self.graphs.view = view
            if self.folds:
                stack.enter_context(adapter.folded())
                if network.plain_head:
                    logits_of = fast_product(network.head.weight, network.head.bias)
            stop_ids, banned_ids = on_device(tokens.stop_ids), on_device(tokens.image_ids)
            yield TokenDraw(self.settings, logits_of, stop_ids, banned_ids, self.stop_strings)

    def _sample(self, contexts: Sequence[Context], seeds: Seeds, draw: TokenDraw) -> list[list[Segments]]:
        """In parts of whole groups, or of one group if that has more rollouts than fit."""
        one_by_one, size = self.policy.network.needs_pixels or self._crosses_switch(contexts), len(seeds[0])

        def sample() -> list[list[Segments]]:
            rows, answers = self.rows_at_once, list[Segments]()
            groups = 1 if one_by_one else max(1, rows // size)
            for start, first in product(range(0, len(contexts), groups), range(0, size, rows)):
                their_seeds = [group[first : first + rows] for group in seeds[start : start + groups]]
                answers += self._decode(contexts[start : start + groups], their_seeds, draw)
            return [answers[start : start + size] for start in range(0, len(answers), size)]

        def halve() -> str | None:
            tried = min(self.rows_at_once, size * len(contexts))
            self.graphs.release()
            self.rows_at_once = max(1, tried // 2)
            return f"{self.rows_at_once} rollouts at once" if tried > 1 else None

        try:
            return retrying(sample, halve)
        except CaptureFailed as failure:
            log.warning("Sampling goes without CUDA graphs: %s.", failure)
        self.graphs.release()
        self.decoder_kind = SharedDecoder
        return retrying(sample, halve)

    def _crosses_switch(self, contexts: Sequence[Context]) -> bool:
        policy = self.policy
        if not (contexts and policy.network.rope_switch):
            return False
        lengths = [len(context.ids) for context in contexts]
        return policy.network.crosses_switch(min(lengths), max(lengths) + policy.room_for(self.settings.max_new_tokens))

    def _decode(self, contexts: Sequence[Context], seeds: Seeds, draw: TokenDraw) -> list[Segments]:
        policy, rows = self.policy, [context.ids for context in contexts]
        kind = partial(SwitchingDecoder, self.decoder_kind) if self._crosses_switch(contexts) else self.decoder_kind
        size, limit = len(seeds[0]), self.settings.max_new_tokens
        decoder = kind(policy.network, rows, size, policy.room_for(limit))
        writers = [
            Writer(group * size + n, np.random.default_rng(seed), draw.settings.max_new_tokens, contexts[group].images)
            for group, its_seeds in enumerate(seeds)
            for n, seed in enumerate(its_seeds)
        ]
        return decode(
            Branches(decoder, len(rows), size, limit, self.eager or bool(policy.visual)), writers, draw, policy.visual
        )


def decode_turns(decoder: TurnDecoder, draw: TokenDraw, turns: Sequence[Turn]) -> list[Text]:
    # A turn's last token was drawn and never fed, so it comes with what the row was shown since.
    decoder.extend(
        {turn.row: turn.history[decoder.lengths[decoder.slot_of[turn.row]] :] for turn in turns if turn.history}
    )
    writers = [Writer(turn.row, np.random.default_rng(turn.seed), turn.room) for turn in turns]
    return [text for [text] in decode(decoder, writers, draw) if isinstance(text, Text)]
