"""What a visual step does: `look` and `latent`.

Before each token, a head decides whether to take a step instead. If so, the same state picks the step's
factors, and the step's result is the next input. Heads are linear and belong to the blocks: a view's head
is the sum of its blocks'.
"""

import math
from collections.abc import Callable, Sequence
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, logsigmoid, normalize

from shunt.config.sections import VisualSettings
from shunt.core import InputError, Picture
from shunt.data.images import look_box
from shunt.policy.inputs import Embedded, Row, Source
from shunt.policy.vision import Vision

Head = Callable[[str], Tensor]  # by name, in the current view

DECISION_GAIN = 16.0  # At LoRA's learning rates, a step then moves the decision's logit by tenths.
IMPOSSIBLE = -1e4  # the logit of a value that a factor lacks; finite, so that p log p stays 0


class StepKind(Protocol):
    inputs_per_step: int

    def initial_heads(self, width: int, generator: torch.Generator) -> dict[str, Tensor]:
        """The deployed block's. The quarantine's start at zero."""

    def applies_to(self, images: Sequence[Picture]) -> bool: ...

    def logits(self, head: Head, states: Tensor, images: Sequence[Picture]) -> Tensor:
        """[steps, width], of unit length -> [steps, factors, values]."""

    def inputs(self, head: Head, images: Sequence[Picture], factors: Sequence[int]) -> Row:
        """What enters the context."""


class Look:
    """Two factors, a region of the task's first image and a zoom. The crop enters the context."""

    def __init__(self, vision: Vision, settings: VisualSettings) -> None:
        if vision.network.needs_pixels:
            raise InputError("--visual look needs a model that takes images as plain vectors, such as SmolVLM or LLaVA")
        self.vision, self.grid, self.zooms = vision, settings.look_grid, settings.look_zooms
        self.inputs_per_step = len(vision.span)
        tokens = vision.span.count(vision.processor.image_token_id)
        self.side = math.isqrt(tokens)
        if self.side**2 != tokens or self.side < self.grid:
            raise InputError(
                f"--visual look needs a square of at least {self.grid} × {self.grid} tokens for an image, "
                f"and gets {tokens}; raise --image-size, or lower --look-grid"
            )

    def initial_heads(self, width: int, generator: torch.Generator) -> dict[str, Tensor]:
        shapes = {"region": (width,), "region_query": (width, width), "zoom": (len(self.zooms), width)}
        return {name: torch.zeros(shape) for name, shape in shapes.items()}

    def applies_to(self, images: Sequence[Picture]) -> bool:
        return bool(images)

    def logits(self, head: Head, states: Tensor, images: Sequence[Picture]) -> Tensor:
        # Each region is scored from its own image tokens; the last state alone hardly says where things are.
        width = states.shape[1]
        tokens = self.vision.vectors(images[0]).to(states).T.reshape(width, self.side, self.side)
        regions = adaptive_avg_pool2d(tokens, self.grid).flatten(1)
        regions = (regions - regions.mean(1, keepdim=True)) / (regions.std(1, correction=0, keepdim=True) + 1e-6)
        wanted = head("region") + states @ head("region_query").T / width**0.5  # so the question has a say
        factors = [wanted @ regions / width**0.5, states @ head("zoom").T]
        return torch.nn.utils.rnn.pad_sequence([f.T for f in factors], padding_value=IMPOSSIBLE).permute(2, 1, 0)

    def inputs(self, head: Head, images: Sequence[Picture], factors: Sequence[int]) -> Row:
        return self.vision.crop_row(images[0], look_box(factors, self.grid, self.zooms))


class Latent:
    """A code of binary factors, embedded as the next input."""

    inputs_per_step = 1

    def __init__(self, factors: int, token_scale: float) -> None:
        self.factors, self.token_scale = factors, token_scale

    def initial_heads(self, width: int, generator: torch.Generator) -> dict[str, Tensor]:
        embedding = torch.randn(self.factors, width, generator=generator)
        return {
            "code": torch.zeros(self.factors, width),
            "code_bias": torch.zeros(self.factors),
            "embedding": embedding,
        }

    def applies_to(self, images: Sequence[Picture]) -> bool:
        return True

    def logits(self, head: Head, states: Tensor, images: Sequence[Picture]) -> Tensor:
        ones = states @ head("code").T + head("code_bias")
        return torch.stack([torch.zeros_like(ones), ones], dim=-1)

    def inputs(self, head: Head, images: Sequence[Picture], factors: Sequence[int]) -> Row:
        def vectors() -> Tensor:
            embedding = head("embedding")
            signs = 2 * torch.tensor([factors]).to(embedding) - 1
            return signs @ embedding * (self.token_scale / self.factors**0.5)

        return (Embedded(Source(f"code {bytes(factors).hex()}", vectors), 0),)


class VisualChannel:
    """A kind of step, and the decision to take one."""

    def __init__(self, kind: StepKind, settings: VisualSettings, head: Head) -> None:
        self.kind, self.head, self.limit, self.gain = kind, head, settings.max_visual_steps, settings.visual_gain

    def initial_heads(self, width: int, seed: int) -> dict[str, Tensor]:
        heads = self.kind.initial_heads(width, torch.Generator().manual_seed(seed))
        return heads | {"step": torch.zeros(width), "step_bias": torch.zeros(1)}

    def is_open(self, images: Sequence[Picture], taken: int) -> bool:
        return taken < self.limit and self.kind.applies_to(images)

    def decision(self, hidden: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probs of a visual step and of a token, for each state."""
        logit = DECISION_GAIN * (normalize(hidden.float()) @ self.head("step") + self.head("step_bias")) / temperature
        return logsigmoid(logit), logsigmoid(-logit)

    def options(self, hidden: Tensor, images: Sequence[Picture], temperature: float) -> Tensor:
        """The log-prob of every value of every factor: [steps, factors, values]."""
        logits = self.kind.logits(self.head, normalize(hidden.float()), images)
        return (logits * (self.gain / temperature)).log_softmax(-1)

    def inputs(self, images: Sequence[Picture], factors: Sequence[int]) -> Row:
        return self.kind.inputs(self.head, images, factors)
