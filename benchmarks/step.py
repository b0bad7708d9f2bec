"""The time and peak memory of one training step, beside TRL's. Run it on a quiet machine."""

import argparse
import json
import statistics
import subprocess
import sys
import tempfile
import time
from dataclasses import asdict, replace
from importlib.util import find_spec
from pathlib import Path

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers
from trainers import GROUP_SIZE, RANK, WORDS, Case

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
NONE, ROUTE = {"method": "none"}, {"method": "route", "gate": "contrast"}
BUSY_GATE = {"gate_threshold": 0.1}  # The default flags none of these rollouts, and a second route costs too.


def measure(label: str, case: Case) -> float:
    """Prints a row, and returns the median seconds. The first of several steps warms up, and is left out."""
    command = [sys.executable, str(Path(__file__).with_name("trainers.py")), json.dumps(asdict(case))]
    process = subprocess.run(command, capture_output=True, text=True)
    if process.returncode:
        raise SystemExit(f"{label} failed:\n{process.stderr[-3000:]}")
    result = json.loads(process.stdout.splitlines()[-1])
    gib = result.pop("gib")
    steps = {key: values[1:] or values for key, values in result.items()}
    seconds = steps.pop("seconds")
    details = ", ".join(f"{key} {statistics.mean(values):.2f}" for key, values in steps.items())
    print(
        f"{case.prompts}×{GROUP_SIZE}, {case.prompt_tokens}+{case.new_tokens}, {label}: "
        f"{statistics.median(seconds):.1f} s "
        f"({min(seconds):.1f} to {max(seconds):.1f}, n={len(seconds)}), {gib:.2f} GiB. {details}",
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
        inputs, times = {w.shape[1]: torch.randn(rows, w.shape[1]) for w in weights}, []
        for _ in range(3):
            start = time.perf_counter()
            for weight in packed:
                torch.ops.mkldnn._linear_pointwise(inputs[weight.shape[1]], weight, None, "none", [], "")
            times.append(time.perf_counter() - start)
        return min(times)

    body, lora = sum(shape.numel() for shape in shapes), sum(RANK * sum(shape) for shape in shapes)
    prompt, new = case.prompts * case.prompt_tokens, rollouts * case.new_tokens
    products = prompt * body + (prompt + new) * (2 * body + 3 * lora) + new * 2 * head.numel()
    return products * fastest(512) / (512 * (body + head.numel())) + case.new_tokens * fastest(rollouts)


def with_and_without_routing(case: Case, routing: dict) -> float:
    """Returns the seconds without."""
    plain = measure("Shunt none", replace(case, settings=NONE))
    routed = measure("Shunt route", replace(case, settings=routing))
    print(f"  routing costs {routed / plain:.2f}×", flush=True)
    return plain


def compare(case: Case, peer: str, micro_batch: int, peer_steps: int) -> None:
    plain = with_and_without_routing(case, ROUTE)
    theirs = measure(
        peer, replace(case, trainer=peer, steps=peer_steps, settings={"per_device_train_batch_size": micro_batch})
    )
    print(f"  {theirs / plain:.2f}× as fast as {peer}", flush=True)
    if not torch.cuda.is_available() and case.dtype == "float32":
        least = limit(case)
        print(f"  the limit is {least:.1f} s, {least / plain:.0%} of the step", flush=True)


def random_qwen3(folder: str) -> str:
    """Qwen3-0.6B's shape, with a tokenizer of a word for each id. Nothing is downloaded."""
    shape = {"hidden_size": 1024, "intermediate_size": 3072, "num_hidden_layers": 28, "head_dim": 128}
    heads = {"num_attention_heads": 16, "num_key_value_heads": 8}
    config = transformers.Qwen3Config(**shape, **heads, vocab_size=151936, tie_word_embeddings=True, eos_token_id=0)
    torch.manual_seed(0)
    transformers.Qwen3ForCausalLM(config).bfloat16().save_pretrained(folder)
    words = ["<end>", *WORDS, *(f"w{n}" for n in range(config.vocab_size - len(WORDS) - 1))]
    tokenizer = Tokenizer(models.BPE({word: n for n, word in enumerate(words)}, [], unk_token="w0", ignore_merges=True))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, eos_token="<end>", pad_token="<end>"
    ).save_pretrained(folder)
    return folder


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shapes", nargs="*", default=["384+64", "128+128"], metavar="PROMPT+NEW")
    parser.add_argument("--dtype", default="float32", choices=["float32", "bfloat16"])
    parser.add_argument("--steps", type=int, default=3, help="for Shunt; TRL, which is slower, takes one fewer")
    parser.add_argument("--micro-batch", type=int, default=2, help="TRL's")
    parser.add_argument("--tune-trl", action="store_true", help="try TRL's settings on the first shape, instead")
    parser.add_argument("--scaling", action="store_true", help="ten times the rollouts and the length, instead")
    parser.add_argument("--busy-gate", action="store_true", help="routing that quarantines many rollouts, instead")
    parser.add_argument("--gpu", action="store_true", help="a random Qwen3-shaped model in bfloat16, instead")
    arguments = parser.parse_args()
    shapes = [map(int, shape.split("+")) for shape in arguments.shapes]
    cases = [Case("shunt", MODEL, arguments.dtype, *shape, 2, arguments.steps, {}) for shape in shapes]
    print(f"torch {torch.__version__}, {torch.get_num_threads()} threads", flush=True)

    if arguments.gpu:
        with tempfile.TemporaryDirectory() as folder:
            case = Case("shunt", random_qwen3(folder), "bfloat16", 384, 320, 8, 3, {})
            compare(case, "trl" if find_spec("trl") else "plain", micro_batch=16, peer_steps=3)
    elif arguments.tune_trl:
        trials = [{"per_device_train_batch_size": size} for size in (1, 2, 4)]
        for settings in [*trials, trials[1] | {"cache_implementation": "static"}]:
            measure(f"trl {settings}", replace(cases[0], trainer="trl", steps=1, settings=settings))
    elif arguments.busy_gate:
        for case in cases:
            with_and_without_routing(case, ROUTE | BUSY_GATE)
    elif arguments.scaling:
        small = Case("shunt", MODEL, arguments.dtype, 64, 32, 2, 3, NONE)
        measure("base", small)
        measure("ten times the rollouts", replace(small, prompts=20, steps=1))
        measure("ten times the length", replace(small, prompt_tokens=640, new_tokens=320, steps=1))
    else:
        for case in cases:
            compare(case, "trl", arguments.micro_batch, max(1, arguments.steps - 1))


if __name__ == "__main__":
    main()
