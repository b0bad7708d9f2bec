"""Tiny random image-text models."""

import json

import numpy as np
import torch
import transformers
from PIL import Image
from tiny import ARCHITECTURES, SIZE, SPECIAL, byte_tokenizer

from shunt.core.data.images import picture_of
from shunt.core.records import Task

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


def save_qwen_model(folder, architecture):
    """`qwen2_5_vl` or `qwen3_5`. Both give an image's tokens positions in three dimensions."""
    marks = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    template = TEMPLATE.replace("PLACE", "<|vision_start|><|image_pad|><|vision_end|>")
    byte_tokenizer(SPECIAL + marks, chat_template=template, extra_special_tokens=marks).save_pretrained(folder)
    pixels = {"patch_size": 4, "min_pixels": 256, "max_pixels": 1024}
    processor = {"qwen2_5_vl": "Qwen2_5_VLProcessor", "qwen3_5": "Qwen3VLProcessor"}[architecture]
    (folder / "preprocessor_config.json").write_text(
        json.dumps(pixels | {"image_processor_type": "Qwen2VLImageProcessor", "processor_class": processor})
    )
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 1, 1], "partial_rotary_factor": 1.0}
    text = TEXT | {"vocab_size": len(SPECIAL + marks) + 256, "bos_token_id": 1, "rope_parameters": rope}
    encoder = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "patch_size": 4}
    config = transformers.AutoConfig.for_model(
        architecture,
        text_config=(ARCHITECTURES["qwen3_5_text"] if architecture == "qwen3_5" else {}) | text,
        vision_config=encoder | {"out_hidden_size": 32, "initializer_range": 0.2},
        image_token_id=3,
        video_token_id=4,
        vision_start_token_id=5,
        vision_end_token_id=6,
    )
    torch.manual_seed(0)
    transformers.AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def noise(seed, size=(24, 20)):
    return Image.fromarray(np.random.default_rng(seed).integers(0, 256, (4, 4, 3), dtype=np.uint8)).resize(size)


def image_task(*seeds):
    return Task(
        str(seeds), [{"role": "user", "content": "What?"}], images=tuple(picture_of(noise(seed)) for seed in seeds)
    )
