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
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from zlib import crc32

import torch
import transformers
from shapes import WORDS

RANK, GROUP_SIZE, TEMPERATURE, LR = 32, 8, 0.7, 7e-5
SUBJECTS = ["the sky is blue", "ice floats", "bread rises", "leaves fall", "iron rusts", "the sea is salty"]


@dataclass
class Case:
    trainer: str
    model: str
    dtype: str
    prompt_tokens: int  # 0 for questions in a chat, whose answers end when they will
    new_tokens: int
    prompts: int
    steps: int
    settings: dict

    @property
    def least_tokens(self) -> int:
        return self.new_tokens if self.prompt_tokens else 0


def prompts_of(case: Case) -> list:
    """Random words, so that prompts share no beginning and answers soon part."""
    if not case.prompt_tokens:
        subjects = islice(cycle(SUBJECTS), case.prompts * case.steps)
        return [[{"role": "user", "content": f"Say in a sentence why {subject}."}] for subject in subjects]
    tokenizer, rng = transformers.AutoTokenizer.from_pretrained(case.model), random.Random(0)
    prompts = [" ".join(rng.choices(WORDS, k=case.prompt_tokens)) for _ in range(case.prompts * case.steps)]
    assert {len(tokenizer.encode(prompt)) for prompt in prompts} == {case.prompt_tokens}
    return prompts


def reward(completions: list, **_: object) -> list[float]:
    """Different for every answer, so that none is skipped."""
    return [crc32(ascii(completion).encode()) / 2**32 for completion in completions]


def every_fourth(prompts: list, **_: object) -> list[bool]:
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
        min_new_tokens=case.least_tokens,
        max_new_tokens=case.new_tokens,
        rank=RANK,
        temperature=TEMPERATURE,
        lr=LR,
        eval=False,
        shuffle=False,
    )
    rows = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    assert not any(row["refused"] for row in rows)
    keys = ("seconds", "seconds_sample", "seconds_gate", "seconds_update", "flagged", "skipped_rollouts", "length")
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


def mend_vllm(case: Case) -> None:
    """As they come, the two do not run together on a CPU."""
    from trl.generation import vllm_generation
    from vllm.model_executor.layers import utils

    # vLLM would pack its weights and drop the originals, which TRL overwrites at each step.
    utils.dispatch_cpu_unquantized_gemm = lambda layer, **_: setattr(layer, "cpu_linear", torch.nn.functional.linear)
    # TRL would leave it in the checkpoint's bfloat16, which not every CPU has.
    vllm_generation.LLM = partial(vllm_generation.LLM, dtype=case.dtype, enforce_eager=True)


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
    if settings.get("use_vllm"):
        mend_vllm(case)
        settings["vllm_max_model_length"] = (case.prompt_tokens or 64) + case.new_tokens + 1
    config = trl.GRPOConfig(
        output_dir=str(folder),
        use_cpu=not torch.cuda.is_available(),
        bf16=case.dtype == "bfloat16",
        max_steps=case.steps,
        gradient_accumulation_steps=case.prompts * GROUP_SIZE // settings["per_device_train_batch_size"],
        num_generations=GROUP_SIZE,
        max_completion_length=case.new_tokens,
        generation_kwargs={"min_tokens" if settings.get("use_vllm") else "min_new_tokens": case.least_tokens},
        temperature=TEMPERATURE,
        learning_rate=LR,
        loss_type="dr_grpo",
        scale_rewards="none",
        beta=0.0,
        shuffle_dataset=False,
        logging_steps=1,
        report_to="none",
        save_strategy="no",
        **settings,
    )
    tasks = datasets.Dataset.from_dict({"prompt": prompts_of(case)})
    trainer = trl.GRPOTrainer(peft_model(case), reward, config, tasks, callbacks=[Clock()])
    trainer.train()
    return {"seconds": seconds, "length": [row["completions/mean_length"] for row in trainer.state.log_history[:-1]]}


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
