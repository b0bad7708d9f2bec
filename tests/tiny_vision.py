"""Tiny random image-text models."""

import numpy as np
import torch
import transformers
from PIL import Image
from tiny import SIZE, SPECIAL, byte_tokenizer

from shunt.core import Task
from shunt.envs.images import picture_of

MARKS = [
    "<image>",
    "<fake_token_around_image>",
    "<end_of_utterance>",
    "<global-img>",
    "<start_of_image>",
    "<end_of_image>",
]
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{{ 'PLACE' if part.type == 'image' else part.text }}{% endfor %}{% endif %}"
    "{{ eos_token }}{% endfor %}:"
)
ENCODER = {
    "hidden_size": 16,
    "intermediate_size": 16,
    "num_hidden_layers": 1,
    "num_attention_heads": 2,
    "image_size": 16,
    "patch_size": 4,
}
TEXT = SIZE | {"vocab_size": len(SPECIAL + MARKS) + 256, "pad_token_id": 0, "eos_token_id": 2, "initializer_range": 0.1}


def save_vision_model(folder, architecture):
    """`idefics3` is SmolVLM's. `gemma3` lets an image's tokens see each other, so it needs the pixels."""
    named = {"image_token": "<image>", "boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"}
    template = TEMPLATE.replace("PLACE", "<start_of_image>" if architecture == "gemma3" else "<image>")
    tokenizer = byte_tokenizer(
        SPECIAL + MARKS, chat_template=template, extra_special_tokens=named if architecture == "gemma3" else MARKS
    )
    tokenizer.add_tokens(MARKS, special_tokens=True)
    square = {"height": 16, "width": 16}
    parts = {"vision_config": ENCODER | {"initializer_range": 0.2}, "initializer_range": 0.2}
    if architecture == "idefics3":
        config = transformers.Idefics3Config(
            text_config=TEXT | {"model_type": "llama"}, image_token_id=3, scale_factor=2, pad_token_id=0, **parts
        )
        pixels = transformers.Idefics3ImageProcessorPil(size={"longest_edge": 32}, max_image_size={"longest_edge": 16})
        processor = transformers.Idefics3Processor(pixels, tokenizer, image_seq_len=4, chat_template=template)
    elif architecture == "llava":
        config = transformers.LlavaConfig(
            text_config=TEXT | {"model_type": "llama"}, image_token_index=3, vision_feature_layer=-1, **parts
        )
        pixels = transformers.CLIPImageProcessorPil(size={"shortest_edge": 16}, crop_size=square)
        processor = transformers.LlavaProcessor(
            pixels,
            tokenizer,
            patch_size=4,
            vision_feature_select_strategy="default",
            num_additional_image_tokens=1,
            chat_template=template,
        )
    else:
        config = transformers.Gemma3Config(
            text_config=TEXT, image_token_index=3, boi_token_index=7, eoi_token_index=8, mm_tokens_per_image=4, **parts
        )
        processor = transformers.Gemma3Processor(
            transformers.Gemma3ImageProcessorPil(size=square), tokenizer, chat_template=template, image_seq_length=4
        )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(config)
    if architecture == "gemma3":  # it starts at zero, which would hide the image
        torch.nn.init.normal_(model.model.multi_modal_projector.mm_input_projection_weight, std=0.2)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return str(folder)


def noise(seed, size=(24, 20)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)).resize(size)


def image_task(*seeds):
    return Task(
        str(seeds), [{"role": "user", "content": "What?"}], images=tuple(picture_of(noise(seed)) for seed in seeds)
    )
