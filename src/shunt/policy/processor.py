"""An image-text model's processor: from a prompt with images to token ids and pixels."""

from collections.abc import Sequence
from typing import Any

import transformers
from PIL import Image

from shunt.core import InputError, Task
from shunt.policy.loading import fetching, takes_images


class Processor:
    def __init__(self, model: str, image_size: int | None, thinking: bool) -> None:
        with fetching(model):
            config: Any = transformers.AutoConfig.from_pretrained(model)
            if not takes_images(config):
                raise InputError(f"the tasks have images, and {model} takes none; use an image-text model")
            self.inner: Any = transformers.AutoProcessor.from_pretrained(model)
            self.image_token_id: int = config.image_token_id
            self.placeholder: str = getattr(self.inner, "boi_token", None) or self.inner.image_token
        self.image_size, self.thinking = image_size, thinking
        self.tiles = hasattr(self.inner.image_processor, "max_image_size") and hasattr(config, "scale_factor")
        if image_size and self.tiles:  # SmolVLM's kind would scale any image up to 17 tiles
            unit = config.vision_config.patch_size * config.scale_factor
            if image_size % unit:
                raise InputError(f"--image-size must be a multiple of {unit} for {model}")
            self.inner.image_seq_len = (image_size // unit) ** 2
            pixels = self.inner.image_processor
            pixels.do_image_splitting = False
            pixels.size, pixels.max_image_size = (
                type(pixels.size)(longest_edge=image_size),
                {"longest_edge": image_size},
            )

    def render(self, task: Task) -> str:
        """Images that the prompt does not place go before the first user message's text."""
        count = len(task.images)
        if isinstance(task.prompt, str):
            text = task.prompt if self.placeholder in task.prompt else self.placeholder * count + task.prompt
        else:
            messages = [
                m | {"content": [{"type": "text", "text": m["content"]}]} if isinstance(m["content"], str) else dict(m)
                for m in task.prompt
            ]
            if not any(part["type"] == "image" for message in messages for part in message["content"]):
                first = next((message for message in messages if message["role"] == "user"), messages[0])
                first["content"] = [{"type": "image"}] * count + list(first["content"])
            # A processor warns of an argument that its template does not read.
            thinking = {"enable_thinking": self.thinking} if "enable_thinking" in str(self.inner.chat_template) else {}
            text = self.inner.apply_chat_template(messages, tokenize=False, add_generation_prompt=True, **thinking)
        if (places := text.count(self.placeholder)) != count:
            raise InputError(
                f"task {task.id}: its prompt has places for {places} images, and it has {count}; match them"
            )
        return text

    def __call__(
        self, text: str, images: Sequence[Image.Image], special_tokens: bool = False, **options: Any
    ) -> dict[str, Any]:
        if self.image_size:
            images = [image.resize((self.image_size,) * 2, Image.Resampling.LANCZOS) for image in images]
        options |= {"add_special_tokens": special_tokens, "return_tensors": "pt"}
        return dict(self.inner(text=[text], images=[list(images)], **options))
