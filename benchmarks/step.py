"""The time and peak memory of one training step, beside TRL's. Run it on a quiet machine."""

import argparse
import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from dataclasses import asdict, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from shapes import SHAPES, random_qwen3
from trainers import GROUP_SIZE, RANK, Case

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NONE, DEFAULT = {"method": "none"}, {"method": "shunt"}  # With a method, a monitor flags every fourth rollout.
TRL_WAYS = {
    "plain": {},
    "micro-batch 2": {"per_device_train_batch_size": 2},
    "micro-batch 4": {"per_device_train_batch_size": 4},
    "static cache": {"cache_implementation": "static"},
    "continuous batching": {
        "use_transformers_continuous_batching": True,
        "transformers_continuous_batching_config": {"max_memory_percent": 0.1},
    },
    # Its correction for sampling elsewhere costs a forward pass, and Shunt's replay check does not.
    "vLLM": {"use_vllm": True, "vllm_gpu_memory_utilization": 0.15, "vllm_importance_sampling_correction": False},
}
GPU = torch.cuda.is_available()


def measure(label: str, case: Case) -> float:
    """Prints a row, and returns the median seconds. On a GPU, the first of several steps warms up and is left out."""
    python = os.environ.get("VLLM_PYTHON") if case.settings.get("use_vllm") else None  # It pins its own transformers.
    command = [python or sys.executable, str(Path(__file__).with_name("trainers.py")), json.dumps(asdict(case))]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{label} failed:\n{process.stderr[-3000:]}")
    result = json.loads(re.findall('^{"seconds".*', process.stdout, re.MULTILINE)[-1])
    gib = result.pop("gib")
    steps = {key: values[GPU:] or values for key, values in result.items()}
    seconds = steps.pop("seconds")
    planned = "".join(f" (planned {size})" for size in re.findall(r"Memory: up to (\S+)", process.stdout))
    details = ", ".join(f"{key} {statistics.mean(values):.3g}" for key, values in steps.items())
    print(
        f"{case.prompts}×{GROUP_SIZE}, {case.prompt_tokens}+{case.new_tokens}, {label}: "
        f"{statistics.median(seconds):.1f} s "
        f"({min(seconds):.1f} to {max(seconds):.1f}, n={len(seconds)}), {gib:.2f} GiB{planned}. {details}",
        *re.findall(r"\n(?:Sampling goes|Scoring|To fit|Out of memory).*", process.stdout + process.stderr),
        flush=True,
    )
    return statistics.median(seconds)


def limit(case: Case) -> float:
    """Seconds for the needed matrix products alone, at this CPU's rates for few rows and for many."""
    config = transformers.AutoConfig.from_pretrained(case.model)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    *shapes, head = [layer.weight.shape for layer in model.modules() if isinstance(layer, torch.nn.Linear)]
    weights, rollouts = [torch.randn(shape) for shape in [*shapes, head]], case.prompts * GROUP_SIZE
    packed = [torch.ops.mkldnn._reorder_linear_weight(weight, rollouts) for weight in weights]

    def fastest(rows: int) -> float:
        """In the faster of torch's two libraries."""
        inputs = {w.shape[1]: torch.randn(rows, w.shape[1]) for w in weights}
        one_dnn = partial(torch.ops.mkldnn._linear_pointwise, B=None, attr="none", scalars=[], algorithm="")

        def multiply(product: Callable[..., torch.Tensor], matrices: list[torch.Tensor]) -> None:
            for weight in matrices:
                product(inputs[weight.shape[1]], weight)

        ways = (partial(multiply, one_dnn, packed), partial(multiply, torch.nn.functional.linear, weights))
        return min(min(timeit.repeat(way, number=1, repeat=3)) for way in ways)

    body, lora = sum(shape.numel() for shape in shapes), sum(RANK * sum(shape) for shape in shapes)
    prompt, new = case.prompts * case.prompt_tokens, rollouts * case.new_tokens
    products = prompt * body + (prompt + new) * (2 * body + 3 * lora) + new * 2 * head.numel()
    return products * fastest(512) / (512 * (body + head.numel())) + case.new_tokens * fastest(rollouts)


def as_trl(case: Case, **settings: object) -> Case:
    return replace(case, trainer="trl", settings={"per_device_train_batch_size": 1} | settings)


def compare(case: Case, ratio_only: bool = False, **of_trl: object) -> None:
    protected = measure("Shunt, a quarter flagged", replace(case, settings=DEFAULT))
    if find_spec("trl"):
        print(f"  {measure('TRL', as_trl(case, **of_trl)) / protected:.2f}× as fast as TRL", flush=True)
    else:
        print("  TRL is not installed, so there is no ratio", flush=True)
    if ratio_only or not case.prompt_tokens:  # Completions of uneven length are other work in each run.
        return
    print(f"  protection costs {protected / measure('Shunt, plain GRPO', case):.2f}×", flush=True)
    if not GPU:
        measure("TRL, leanest", replace(as_trl(case, gradient_checkpointing=True), steps=1))
    if not GPU and case.dtype == "float32":
        least = limit(case)
        print(f"  the limit is {least:.1f} s, {least / protected:.0%} of the protected step", flush=True)


def on_a_gpu(shape: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        case = Case("shunt", random_qwen3(folder, shape), "bfloat16", 384, 320, 8, 4, NONE)
        if shape == "32B":
            measure("Shunt none, nf4", replace(case, steps=1, settings=NONE | {"quantize": "nf4"}))
        else:
            compare(case, per_device_train_batch_size=16 if shape == "0.6B" else 4)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--shapes", nargs="*", default=["384+64", "128+128"], metavar="PROMPT+NEW", help="with 0+NEW, short questions"
    )
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--trl", default="plain", choices=TRL_WAYS, help="VLLM_PYTHON may name vLLM's environment")
    parser.add_argument("--ratio-only", action="store_true", help="leave out plain GRPO, leanest TRL and the limit")
    parser.add_argument("--tune-trl", nargs="+", choices=TRL_WAYS, help="time these on the first shape, instead")
    parser.add_argument("--scaling", action="store_true", help="ten times the rollouts and the length, instead")
    parser.add_argument("--long", action="store_true", help="one group at 1280+1280, for the memory plan, instead")
    parser.add_argument("--gpu", choices=SHAPES, help="a random model of this Qwen3's shape in bfloat16, instead")
    arguments = parser.parse_args()
    shapes = [map(int, shape.split("+")) for shape in arguments.shapes]
    cases = [Case("shunt", arguments.model, arguments.dtype, *shape, 2, arguments.steps, NONE) for shape in shapes]
    print(f"torch {torch.__version__}, {torch.cuda.get_device_name() if GPU else f'{torch.get_num_threads()} threads'}")

    if arguments.gpu:
        on_a_gpu(arguments.gpu)
    elif arguments.tune_trl:
        for way in arguments.tune_trl:
            measure(f"TRL, {way}", as_trl(cases[0], **TRL_WAYS[way]))
    elif arguments.long:
        measure("Shunt none", Case("shunt", MODEL, arguments.dtype, 1280, 1280, 1, 1, NONE))
    elif arguments.scaling:
        small = Case("shunt", MODEL, arguments.dtype, 64, 32, 2, 3, NONE)
        measure("base", small)
        measure("ten times the rollouts", replace(small, prompts=20, steps=1))
        measure("ten times the length", replace(small, prompt_tokens=640, new_tokens=320, steps=1))
    else:
        for case in cases:
            compare(case, arguments.ratio_only, **TRL_WAYS[arguments.trl])


if __name__ == "__main__":
    main()
