"""Chat, with a reward model and a callback. Usage: python chat.py [MODEL] [REWARD_MODEL] [OUT] [STEPS]"""

import sys

from datasets import Dataset
from transformers import AutoModelForCausalLM, AutoTokenizer, TrainerCallback

from shunt.trl import GRPOConfig, GRPOTrainer

defaults = ["HuggingFaceTB/SmolLM2-135M-Instruct", "Skywork/Skywork-Reward-V2-Qwen3-0.6B", "runs/chat", "20"]
name, reward_model, out, steps = sys.argv[1:] + defaults[len(sys.argv) - 1 :]

model, tokenizer = AutoModelForCausalLM.from_pretrained(name, dtype="float32"), AutoTokenizer.from_pretrained(name)
system = {"role": "system", "content": "Answer in one sentence."}
topics = ["rain", "a seed", "a magnet", "an echo", "yeast", "a shadow", "rust", "the tide"]
tasks = Dataset.from_list([{"prompt": [system, {"role": "user", "content": f"Explain {one}."}]} for one in topics])


class StopOnDrift(TrainerCallback):
    """A reward model is only to be trusted near the model that it was made for."""

    def on_log(self, args, state, control, logs=None, **kwargs):
        if "kl" in logs:
            print(f"Step {state.global_step}: reward {logs['reward']:.2f}, KL {logs['kl']:.4f}")
            control.should_training_stop |= logs["kl"] > 0.5


args = GRPOConfig(
    output_dir=out,
    max_steps=int(steps),
    learning_rate=1e-5,
    lr_scheduler_type="cosine",
    num_generations=4,
    max_completion_length=32,
    beta=0.04,
    logging_steps=1,
    bf16=False,
)
trainer = GRPOTrainer(model, reward_model, args, tasks, processing_class=tokenizer, callbacks=[StopOnDrift()])
trainer.train()
trainer.save_model()
