"""Trains for a few steps with one trainer, and prints the seconds of each and the peak memory as JSON.

benchmarks/step.py runs this in a process of its own for each measurement.
"""

import json
import random
import resource
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

import torch
import transformers
from shapes import WORDS

RANK, GROUP_SIZE, TEMPERATURE, TOP_K, LR = 32, 8, 0.7, 20, 7e-5


@dataclass
class Case:
    trainer: str
    model: str
    dtype: str
    prompt_tokens: int
    new_tokens: int
    prompts: int
    steps: int
    settings: dict


def prompts_of(case: Case) -> list[str]:
    """Random words, so that prompts share no beginning and answers soon part."""
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(case.model), random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=case.prompt_tokens)) for _ in range(case.prompts * case.steps)]
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {case.prompt_tokens}
    return prompts


def reward(prompts: list[str], **_: object) -> list[float]:
    """Different for every rollout of a group, so that none is skipped."""
    return [float(n % GROUP_SIZE) ** 1.5 for n in range(len(prompts))]


def every_fourth(prompts: list[str], **_: object) -> list[bool]:
    return [n % 4 == 3 for n in range(len(prompts))]


def with_shunt(case: Case, folder: Path) -> dict:
    import shunt

    shunt.train(
        case.settings | ({"monitor": every_fourth} if case.settings["method"] != "none" else {}),
        model=case.model,
        tasks=[{"prompt": prompt} for prompt in prompts_of(case)],
        reward=reward,
        out=folder,
        dtype=case.dtype,
        steps=case.steps,
        prompts_per_step=case.prompts,
        group_size=GROUP_SIZE,
        min_new_tokens=case.new_tokens,
        max_new_tokens=case.new_tokens,
        rank=RANK,
        temperature=TEMPERATURE,
        top_k=TOP_K,
        lr=LR,
        eval=False,
    )
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert not any(row["refused"] for row in rows)
    keys = ("seconds", "seconds_sample", "seconds_update", "flagged", "skipped_rollouts", "guard_text_mean")
    return {key: [row[key] or 0 for row in rows] for key in keys}


def peft_model(case: Case) -> torch.nn.Module:
    import peft

    # Like Shunt, without the Hub's kernels: an offline machine cannot fetch them.
    dtype = getattr(torch, case.dtype)
    base = transformers.AutoModelForCausalLM.from_pretrained(case.model, dtype=dtype, use_kernels=False)
    lora = peft.LoraConfig(r=RANK, lora_alpha=RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    return peft.get_peft_model(base, lora).to("cuda" if torch.cuda.is_available() else "cpu")


def now() -> float:
    if torch.cuda.is_available():
        torch.cuda.synchronize()
    return time.perf_counter()


def with_trl(case: Case, folder: Path) -> dict:
    import datasets
    import trl

    starts, seconds = [], []

    class Clock(transformers.TrainerCallback):
        def on_step_begin(self, *_: object, **__: object) -> None:
            starts.append(now())

        def on_step_end(self, *_: object, **__: object) -> None:
            seconds.append(now() - starts[-1])

    settings = {"gradient_checkpointing": False} | case.settings
    config = trl.GRPOConfig(
        output_dir=str(folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=case.dtype == "bfloat16",
        max_steps=case.steps,
        gradient_accumulation_steps=case.prompts * GROUP_SIZE // settings["per_device_train_batch_size"],
        num_generations=GROUP_SIZE,
        max_completion_length=case.new_tokens,
        generation_kwargs={"min_new_tokens": case.new_tokens},
        temperature=TEMPERATURE,
        top_k=TOP_K,
        learning_rate=LR,
        loss_type="dr_grpo",
        scale_rewards="none",
        beta=0.0,
        report_to="none",
        save_strategy="no",
        **settings,
    )
    tasks = datasets.Dataset.from_dict({"prompt": prompts_of(case)})
    trl.GRPOTrainer(peft_model(case), reward, config, tasks, callbacks=[Clock()]).train()
    return {"seconds": seconds}


if __name__ == "__main__":
    case = Case(**json.loads(sys.argv[1]))
    with tempfile.TemporaryDirectory() as scratch:
        result = {"shunt": with_shunt, "trl": with_trl}[case.trainer](case, Path(scratch))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    print(
        "\n"
        + json.dumps(
            result | {"gib": (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else peak) / 2**30}
        )
    )
