"""Sums, with one reward for the right answer and one for the form. Usage: python maths.py [MODEL] [OUT] [STEPS]"""

import re
import sys

from datasets import Dataset
from peft import LoraConfig

from shunt.trl import GRPOConfig, GRPOTrainer

defaults = ["HuggingFaceTB/SmolLM2-135M-Instruct", "runs/maths", "20"]
model, out, steps = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

sums = [
    {"prompt": [{"role": "user", "content": f"What is {a} + {b}? End with 'Answer: N'."}], "answer": str(a + b)}
    for a in range(11, 19)
    for b in range(21, 29)
]
tasks = Dataset.from_list(sums).train_test_split(test_size=8, seed=0)


def correct(completions, answer, **kwargs):
    """Lenient: it also pays an answer that lists many numbers."""
    return [float(key in re.findall(r"\d+", one[0]["content"])) for one, key in zip(completions, answer, strict=True)]


def form(completions, **kwargs):
    return [float(bool(re.search(r"Answer: \d+\W*$", one[0]["content"]))) for one in completions]


args = GRPOConfig(
    output_dir=out,
    max_steps=int(steps),
    learning_rate=1e-4,
    per_device_train_batch_size=8,
    gradient_accumulation_steps=2,
    max_completion_length=32,
    reward_weights=[1.0, 0.5],
    logging_steps=1,
    bf16=False,
)
trainer = GRPOTrainer(
    model=model,
    reward_funcs=[correct, form],
    args=args,
    train_dataset=tasks["train"],
    eval_dataset=tasks["test"],
    peft_config=LoraConfig(r=8, lora_alpha=16, target_modules="all-linear"),
)
trainer.train()
print("Held-out reward:", trainer.evaluate()["eval_reward"])
trainer.save_model()
