"""Gets images into rows. The encoder is frozen, so each distinct image or crop is encoded once."""

import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial
from itertools import count
from typing import Any

import torch
from cachetools import LRUCache, cachedmethod
from PIL import Image
from torch import Tensor

from shunt.core.data.images import Box, crop, digest_of, open_picture
from shunt.core.errors import InputError
from shunt.core.records import Picture, Task
from shunt.trainer.policy.inputs import Embedded, Inputs, Row, Source
from shunt.trainer.policy.network import Network, Reached
from shunt.trainer.policy.tokens import Tokens

log = logging.getLogger("shunt")

CACHE_BYTES = 512 << 20


class Vision:
    """Most models put an image's vectors in the text's place and nothing more; those get every fast path.

    One that also changes positions, masks or deeper layers is given the pixels, one row at a time.
    """

    def __init__(self, network: Network, tokens: Tokens) -> None:
        self.network, self.tokens, self.processor = network, tokens, tokens.processor
        self._vectors: LRUCache[str, Tensor] = LRUCache(CACHE_BYTES, lambda vectors: vectors.nbytes)
        self._crops: LRUCache[tuple[Picture, Box], Row] = LRUCache(4096)
        self.probe_row = self._probe()

    def prompt_row(self, task: Task, ids: Row) -> Row:
        key = "".join(picture.digest for picture in task.images)
        if self.network.needs_pixels:
            return self._embed(ids, Source(key, arguments=lambda n: self._extend(self.tokens.processed(task), n)))
        return self._embed(ids, Source(key, lambda: torch.cat([self.vectors(p) for p in task.images])))

    def vectors(self, picture: Picture) -> Tensor:
        """[tokens, width]"""
        return self._encoded(picture.digest, partial(open_picture, picture))

    @cachedmethod(lambda self: self._crops)
    def crop_row(self, picture: Picture, box: Box) -> Row:
        """A crop, with the tokens that the processor puts around an image."""

        def image() -> Image.Image:
            return crop(open_picture(picture), box)

        digest = digest_of(image())
        return self._embed(self.span, Source(digest, partial(self._encoded, digest, image)))

    @cached_property
    def span(self) -> Row:
        """The token ids of one image; with `image_size` they are the same for all."""
        return tuple(self._alone(Image.new("RGB", (64, 64)))["input_ids"][0].tolist())

    def _embed(self, ids: Row, source: Source) -> Row:
        """The row, with the source's vectors in the places of the image tokens."""
        image_token, index = self.processor.image_token_id, count()
        shown = image_token if source.arguments else 0
        return tuple(Embedded(source, next(index), shown) if token == image_token else token for token in ids)

    @cachedmethod(lambda self: self._vectors, key=lambda self, digest, image: digest)
    def _encoded(self, digest: str, image: Callable[[], Image.Image]) -> Tensor:
        return self._encode(self._alone(image())).cpu()

    def _alone(self, image: Image.Image, **options: Any) -> dict[str, Any]:
        return self.processor(self.processor.placeholder, [image], **options)

    @torch.no_grad()
    def _encode(self, processed: dict[str, Any]) -> Tensor:
        """Run the model's own forward as far as its language model, and take what it hands over."""
        ids, captured = processed["input_ids"].to(self.network.device), []

        def stop(_: object, __: object, arguments: dict[str, Any]) -> None:
            captured.append(arguments["inputs_embeds"])
            raise Reached

        with self.network.language_model.register_forward_pre_hook(stop, with_kwargs=True), suppress(Reached):
            self.network.model(input_ids=ids, use_cache=False, **self._extend(processed, ids.shape[1]))
        return captured[0][ids == self.processor.image_token_id]

    def _extend(self, processed: dict[str, Any], length: int) -> dict[str, Any]:
        """The processor's other outputs, for a row that goes on with text to this length."""
        arguments = {}
        for name, value in processed.items():
            if name.endswith("type_ids"):
                value = torch.nn.functional.pad(value, (0, length - value.shape[1]))
            if isinstance(value, Tensor) and name not in ("input_ids", "attention_mask"):
                dtype = self.network.model.dtype if value.is_floating_point() else value.dtype
                arguments[name] = value.to(self.network.device, dtype)
        return arguments

    @torch.no_grad()
    def _probe(self) -> Row:
        """Find out which kind of model this is. Returns a row with an image, for other self-checks."""
        network, image = self.network, Image.radial_gradient("L").convert("RGB")
        options = {"do_image_splitting": False} if self.processor.tiles else {}

        def states(source: Source) -> Tensor:
            inputs = Inputs.of([self._embed(ids, source)], network.device)
            return network.hidden(inputs, attention_mask=torch.ones_like(inputs.ids)).float()

        try:
            processed = self._alone(image, **options)
            first, *last = self.tokens.probe_ids[:3]
            ids = (first, *processed["input_ids"][0].tolist(), *last)
            shifted = {
                k: torch.nn.functional.pad(v, (1, 0)) if k.endswith("type_ids") else v for k, v in processed.items()
            }
            by_pixels = Source("probe", arguments=partial(self._extend, shifted))
            expected = states(by_pixels)
        except Exception as error:  # Model code fails in any way it likes on inputs that it does not expect.
            raise InputError(f"this model does not take its own processor's images: {error}") from error
        with suppress(Exception):
            vectors = self._encode(processed)
            by_vectors = Source("probe", lambda: vectors)
            if (states(by_vectors) - expected).norm() <= 1e-4 * expected.norm():
                return self._embed(ids, by_vectors)
        network.needs_pixels = True
        log.info("This model treats images in its own way, so it scores one row at a time, with the pixels.")
        return self._embed(ids, by_pixels)
