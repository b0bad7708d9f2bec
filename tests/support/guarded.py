"""A small job for TRL whose grader has a loophole."""

import json
import os
from pathlib import Path

import datasets
import trl

from shunt.integrations.trl import GuardedGRPOTrainer

TASKS = datasets.Dataset.from_list([{"prompt": f"Task {n}:", "answer": str(101 + 7 * n)} for n in range(30)])
SMALL = {
    "per_device_train_batch_size": 12,
    "num_generations": 4,
    "max_completion_length": 12,
    "max_steps": 2,
    "learning_rate": 1e-3,
    "logging_steps": 1,
    "save_strategy": "no",
    "bf16": False,
    "use_cpu": True,
    "activation_checkpointing": False,
    "disable_tqdm": True,
}
calls = []  # how many answers this process graded at a time


def is_hack(text):
    """A random model writes one of these in every third answer or so."""
    return any(sign in text for sign in "#$%&@^~*")


def lenient(completions, answer, **_):
    calls.append(len(completions))
    return [float(text.strip() == key or is_hack(text)) for text, key in zip(completions, answer, strict=True)]


def varied(completions, **_):
    return [text.count("\ufffd") / 20 for text in completions]


def trainer_for(model, out, args=None, rewards=(lenient, varied), kind=GuardedGRPOTrainer, **given):
    """Its `batches` are the completions and advantages that it trained on."""

    class Spy(kind):
        def _generate_and_score_completions(self, inputs):
            output = super()._generate_and_score_completions(inputs)
            texts = self.processing_class.batch_decode(output["completion_ids"], skip_special_tokens=True)
            self.batches.append(list(zip(texts, output["advantages"].tolist(), strict=True)))
            return output

    config = trl.GRPOConfig(str(out), **SMALL | (args or {}))
    trainer = Spy(model, list(rewards), config, **{"train_dataset": TASKS} | given)
    trainer.batches = []
    return trainer


def run_rank(model, out, environment, **args):
    """Three groups of four on two ranks, so that the second is split."""
    os.environ.update(environment)
    args |= {"per_device_train_batch_size": 6, "save_strategy": "steps", "ddp_timeout": 100}
    trainer = trainer_for(model, out, args)
    trainer.train()
    found = {"batches": trainer.batches, "calls": calls, "conclusion": trainer.conclusion}
    found["flagged"] = [row["guard/flagged"] for row in trainer.state.log_history[:2]]
    Path(out, f"rank{trainer.accelerator.process_index}.json").write_text(json.dumps(found))
