"""A transformers model cut in two at its output head, so that each half runs only where it is needed."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from shunt.trainer.adapter.linear import frozen_forward
from shunt.trainer.policy.attention import IMPLEMENTATION
from shunt.trainer.policy.inputs import Inputs, Row
from shunt.trainer.policy.layouts import Layout, PlainRows, PrefixTree, Trunk
from shunt.trainer.policy.loading import language_model_of
from shunt.trainer.policy.recompute import recomputing


class Reached(Exception):
    """Raised from a hook to end a forward pass that has got as far as it needs to."""


class Network:
    def __init__(self, model: Any) -> None:
        self.model = model
        self.device: torch.device = model.device
        self.text_config = model.config.get_text_config()
        self.head: nn.Linear = model.get_output_embeddings()
        self.language_model = language_model_of(model)
        self.needs_pixels = False  # see Vision
        self.rope_switch = _rope_switch(self.text_config)
        self._model_attention = self.text_config._attn_implementation
        self.layout_kind: type[Layout] = PlainRows
        self.flash = False  # whether a tree's attention runs in FlashAttention's kernel
        # Of a decoder's keys and values. A CPU would compile a 16-bit kernel for each shape, and so for every token.
        self.cache_dtype = torch.float32
        self.plain_head = False  # True once a self-check has shown that nothing caps or scales the logits

    @property
    def shares_prefixes(self) -> bool:
        return self.layout_kind is PrefixTree

    def share_prefixes(self, share: bool, flash: bool = False) -> None:
        self.layout_kind, self.flash = PrefixTree if share else PlainRows, flash
        self.text_config._attn_implementation = IMPLEMENTATION if share else self._model_attention

    def crosses_switch(self, shortest: int, longest: int) -> bool:
        """Whether rows of these lengths need different rotary frequencies, and so cannot share any computation."""
        return self.rope_switch is not None and shortest <= self.rope_switch < longest

    def lay_out(self, rows: Sequence[Row], trunk: Trunk | None = None) -> Layout:
        return (
            PrefixTree(rows, self.device, self.flash, trunk) if self.shares_prefixes else PlainRows(rows, self.device)
        )

    @contextmanager
    def trunk(self, row: Row) -> Iterator[Trunk | None]:
        """Compute the row once, for layouts that begin with it. None where each has to compute it again."""
        if not (row and self.shares_prefixes):
            yield None
            return
        trunk = Trunk(row, self.device, self.flash)
        try:
            self.run(trunk.tree, shunt_attention=trunk)
            yield trunk
        finally:
            trunk.release()

    def run(self, layout: Layout, **overrides: Any) -> Tensor:
        return self.hidden(layout.inputs, **layout.arguments | overrides)

    def hidden(self, inputs: Inputs, use_cache: bool = False, **arguments: Any) -> Tensor:
        """[rows, tokens] -> what the head would receive, [rows × tokens, width]."""
        captured = []

        def stop(_: nn.Module, received: tuple[Tensor, ...]) -> None:
            captured.append(received[0])
            raise Reached

        substitution = self.model.get_input_embeddings().register_forward_hook(inputs.substitution())
        with substitution, self.head.register_forward_pre_hook(stop), recomputing():
            try:
                self.model(input_ids=inputs.ids, use_cache=use_cache, **inputs.model_arguments(), **arguments)
            except Reached:
                if not captured:
                    raise
        return captured.pop().flatten(0, 1)

    def logits(self, hidden: Tensor) -> Tensor:
        """[tokens, width] -> [tokens, vocabulary]."""
        if self.plain_head:
            return frozen_forward(self.head, self.head, hidden)
        # Models cap or scale logits in their own forward. Run that on one token, and swap the head's input.
        token = self.lay_out([(0,)])
        with self.head.register_forward_pre_hook(lambda *_: (hidden[None],)):
            return self.model(input_ids=token.inputs.ids, use_cache=False, **token.arguments).logits[0]

    def forget_image_offsets(self) -> None:
        """Models like Qwen-VL remember how far the last image moved the positions, and would move the next prompt's."""
        for module in self.model.modules():
            if hasattr(module, "rope_deltas"):
                module.rope_deltas = None

    def token_scale(self) -> float:
        """The root mean square of a token embedding's entries."""
        tokens = torch.arange(0, self.head.out_features, self.head.out_features // 256 or 1, device=self.device)
        return float(self.model.get_input_embeddings()(tokens).float().square().mean().sqrt())

    def checkpoint_activations(self) -> None:
        """The library's own switch needs training mode, which would turn dropout on."""

        def recomputed(forward: Any, *inputs: Any, **options: Any) -> Any:
            if not torch.is_grad_enabled():
                return forward(*inputs, **options)
            return checkpoint(partial(forward, **options), *inputs, use_reentrant=False)

        for layer in self.model.modules():
            if isinstance(layer, GradientCheckpointingLayer):
                layer.forward = partial(recomputed, layer.forward)


def _rope_switch(text_config: Any) -> int | None:
    """The length past which LongRoPE (Phi-3) turns to other frequencies, for every token in the forward pass.

    Dynamic RoPE needs no such care: it changes only past the model's context, where no rollout may go.
    """
    parameters = getattr(text_config, "rope_parameters", None) or {}
    for rope in [parameters, *parameters.values()]:  # Some models have a set for each type of layer.
        if isinstance(rope, dict) and rope.get("rope_type") == "longrope":
            return rope["original_max_position_embeddings"]
    return None
