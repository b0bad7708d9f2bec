"""Tiny models for the scripts in examples/trl. As a program, it makes them in the current folder."""

from pathlib import Path

import transformers
from tiny import save_model
from tiny_vision import save_vision_model

EXAMPLES = Path(__file__).parents[2] / "examples" / "trl"


def save_reward_model(folder, base):
    transformers.set_seed(0)
    transformers.AutoModelForSequenceClassification.from_pretrained(base, num_labels=1).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(base).save_pretrained(folder)
    return str(folder)


if __name__ == "__main__":
    save_reward_model(Path("reward-model"), save_model(Path("text-model")))
    save_vision_model(Path("vision-model"), "idefics3")
