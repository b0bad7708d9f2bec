"""Naming a picture's colour. Usage: python images.py [MODEL] [OUT] [STEPS]"""

import sys

from datasets import Dataset
from peft import LoraConfig
from PIL import Image
from transformers import AutoProcessor

from shunt.trl import GRPOConfig, GRPOTrainer

defaults = ["HuggingFaceTB/SmolVLM-256M-Instruct", "runs/images", "10"]
model, out, steps = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

question = [{"role": "user", "content": "Which colour is this? Answer with one word."}]
colours = ["red", "green", "blue", "yellow", "purple", "orange", "black", "white"]
tasks = Dataset.from_list([{"prompt": question, "image": Image.new("RGB", (64, 64), c), "colour": c} for c in colours])


def names_it(completions, colour, **kwargs):
    """Each further character costs a little."""
    texts = [one[0]["content"].lower() for one in completions]
    return [(name in text) - 0.01 * len(text) for text, name in zip(texts, colour, strict=True)]


args = GRPOConfig(
    output_dir=out,
    max_steps=int(steps),
    learning_rate=1e-4,
    num_generations=4,
    max_completion_length=8,
    logging_steps=1,
    bf16=False,
)
trainer = GRPOTrainer(
    model=model,
    reward_funcs=names_it,
    args=args,
    train_dataset=tasks,
    processing_class=AutoProcessor.from_pretrained(model, do_image_splitting=False),
    peft_config=LoraConfig(r=8, target_modules=["q_proj", "v_proj"]),
)
trainer.train()
trainer.save_model()
