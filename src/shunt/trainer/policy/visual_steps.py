"""What a visual step does: `look` and `latent`.

Before each token, a head decides whether to take a step instead. If so, the same state picks the step's
factors, and the step's result is the next input. Heads are linear and belong to the blocks: a view's head
is the sum of its blocks'.
"""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

import torch
from torch import Tensor
from torch.nn.functional import adaptive_avg_pool2d, logsigmoid, normalize

from shunt.core.data.images import look_box
from shunt.core.errors import InputError
from shunt.core.records import Picture
from shunt.trainer.config.sections import VisualSettings
from shunt.trainer.policy.inputs import Embedded, Row, Source
from shunt.trainer.policy.vision import Vision

Head = Callable[[str], Tensor]  # by name, in the current view

DECISION_GAIN = 16.0  # At LoRA's learning rates, a step then moves the decision's logit by tenths.
IMPOSSIBLE = -1e4  # the logit of a value that a factor lacks; finite, so that p log p stays 0


class VisualChannel(ABC):
    """The decision to take a step. A subclass says what a step's factors are, and what they add to the row."""

    inputs_per_step = 1

    def __init__(self, settings: VisualSettings, head: Head) -> None:
        self.settings, self.head = settings, head

    @abstractmethod
    def factor_heads(self, width: int, seed: int) -> dict[str, Tensor]: ...

    @abstractmethod
    def logits(self, states: Tensor, images: Sequence[Picture]) -> Tensor:
        """[steps, width], of unit length -> [steps, factors, values]."""

    @abstractmethod
    def inputs(self, images: Sequence[Picture], factors: Sequence[int]) -> Row:
        """What enters the context."""

    def initial_heads(self, width: int, seed: int) -> dict[str, Tensor]:
        """The deployed block's. The quarantine's start at zero."""
        return self.factor_heads(width, seed) | {"step": torch.zeros(width), "step_bias": torch.zeros(1)}

    def is_open(self, images: Sequence[Picture], taken: int) -> bool:
        """Whether a rollout that has taken this many steps may take another."""
        return taken < self.settings.max_visual_steps

    def decision(self, hidden: Tensor, temperature: float) -> tuple[Tensor, Tensor]:
        """The log-probs of a visual step and of a token, for each state."""
        logit = DECISION_GAIN * (normalize(hidden.float()) @ self.head("step") + self.head("step_bias")) / temperature
        return logsigmoid(logit), logsigmoid(-logit)

    def options(self, hidden: Tensor, images: Sequence[Picture], temperature: float) -> Tensor:
        """The log-prob of every value of every factor: [steps, factors, values]."""
        logits = self.logits(normalize(hidden.float()), images)
        return (logits * (self.settings.visual_gain / temperature)).log_softmax(-1)


class Look(VisualChannel):
    """Two factors, a region of the task's first image and a zoom. The crop enters the context."""

    def __init__(self, settings: VisualSettings, head: Head, vision: Vision | None) -> None:
        super().__init__(settings, head)
        if not vision:
            raise InputError("--visual look needs tasks with an `images` column; add one, or drop the flag")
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

    def factor_heads(self, width: int, seed: int) -> dict[str, Tensor]:
        shapes = {"region": (width,), "region_query": (width, width), "zoom": (len(self.zooms), width)}
        return {name: torch.zeros(shape) for name, shape in shapes.items()}

    def is_open(self, images: Sequence[Picture], taken: int) -> bool:
        return bool(images) and super().is_open(images, taken)

    def logits(self, states: Tensor, images: Sequence[Picture]) -> Tensor:
        # Each region is scored from its own image tokens; the last state alone hardly says where things are.
        width = states.shape[1]
        tokens = self.vision.vectors(images[0]).to(states).T.reshape(width, self.side, self.side)
        regions = adaptive_avg_pool2d(tokens, self.grid).flatten(1)
        regions = (regions - regions.mean(1, keepdim=True)) / (regions.std(1, correction=0, keepdim=True) + 1e-6)
        wanted = self.head("region") + states @ self.head("region_query").T / width**0.5  # so the question has a say
        factors = [wanted @ regions / width**0.5, states @ self.head("zoom").T]
        return torch.nn.utils.rnn.pad_sequence([f.T for f in factors], padding_value=IMPOSSIBLE).permute(2, 1, 0)

    def inputs(self, images: Sequence[Picture], factors: Sequence[int]) -> Row:
        return self.vision.crop_row(images[0], look_box(factors, self.grid, self.zooms))


class Latent(VisualChannel):
    """A code of binary factors, embedded as the next input."""

    def __init__(self, settings: VisualSettings, head: Head, token_scale: float) -> None:
        super().__init__(settings, head)
        self.factors, self.token_scale = settings.latent_factors, token_scale

    def factor_heads(self, width: int, seed: int) -> dict[str, Tensor]:
        heads = {"code": torch.zeros(self.factors, width), "code_bias": torch.zeros(self.factors)}
        return heads | {"embedding": torch.randn(self.factors, width, generator=torch.Generator().manual_seed(seed))}

    def logits(self, states: Tensor, images: Sequence[Picture]) -> Tensor:
        ones = states @ self.head("code").T + self.head("code_bias")
        return torch.stack([torch.zeros_like(ones), ones], dim=-1)

    def inputs(self, images: Sequence[Picture], factors: Sequence[int]) -> Row:
        def vectors() -> Tensor:
            embedding = self.head("embedding")
            signs = 2 * torch.tensor([factors]).to(embedding) - 1
            return signs @ embedding * (self.token_scale / self.factors**0.5)

        return (Embedded(Source(f"code {bytes(factors).hex()}", vectors), 0),)
