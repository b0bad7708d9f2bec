"""An image-text model's processor: from a prompt with images to token ids and pixels."""

from collections.abc import Sequence
from typing import Any

import transformers
from PIL import Image

from shunt.core.data.messages import IMAGE_MARKER
from shunt.core.errors import InputError
from shunt.core.records import Task
from shunt.trainer.policy.chat import ChatTemplate, places_error
from shunt.trainer.policy.chat_setup import ChatSetup
from shunt.trainer.policy.loading import fetching, takes_images


class Processor:
    def __init__(
        self, model: str, image_size: int | None, thinking: bool, chat: ChatSetup, revision: str | None
    ) -> None:
        with fetching(model):
            config: Any = transformers.AutoConfig.from_pretrained(model, revision=revision)
            if not takes_images(config):
                raise InputError(f"the tasks have images, and {model} takes none; use an image-text model")
            self.inner: Any = transformers.AutoProcessor.from_pretrained(model, revision=revision)
            self.image_token_id: int = config.image_token_id
            self.placeholder: str = getattr(self.inner, "boi_token", None) or self.inner.image_token
        adapters_template = chat.own_template(self.inner.tokenizer)
        chat.apply_to(self.inner.tokenizer)
        template = adapters_template or self.inner.chat_template or self.inner.tokenizer.chat_template or ""
        self.template = ChatTemplate(self.inner.tokenizer, template, thinking, chat, self.placeholder)
        self.image_size = image_size
        self.tiles = hasattr(self.inner.image_processor, "max_image_size") and hasattr(config, "scale_factor")
        if image_size and self.tiles:  # SmolVLM's kind would scale any image up to 17 tiles
            unit = config.vision_config.patch_size * config.scale_factor
            if image_size % unit:
                raise InputError(f"--image-size must be a multiple of {unit} for {model}")
            self.inner.image_seq_len = (image_size // unit) ** 2
            pixels = self.inner.image_processor
            pixels.do_image_splitting = False
            pixels.size = type(pixels.size)(longest_edge=image_size)
            pixels.max_image_size = {"longest_edge": image_size}

    def render(self, task: Task) -> str:
        if isinstance(task.prompt, str):
            text = task.prompt
            if self.placeholder not in text:
                text = text.replace(IMAGE_MARKER, self.placeholder)
            if self.placeholder not in text:
                text = self.placeholder * len(task.images) + text
        elif self.template.source:
            text = self.template.render(task)
        else:
            raise task.error("the model has no chat template that could place its images; make its prompt text")
        if (places := text.count(self.placeholder)) != len(task.images):
            raise places_error(task, places)
        return text

    def __call__(
        self, text: str, images: Sequence[Image.Image], special_tokens: bool = False, **options: Any
    ) -> dict[str, Any]:
        if self.image_size:
            images = [image.resize((self.image_size,) * 2, Image.Resampling.LANCZOS) for image in images]
        options |= {"add_special_tokens": special_tokens, "return_tensors": "pt"}
        return dict(self.inner(text=[text], images=[list(images)], **options))
