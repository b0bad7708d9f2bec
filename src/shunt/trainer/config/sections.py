"""The trainer's settings, each in the section of the part that takes it."""

import json
import re
from typing import TYPE_CHECKING, Annotated, Any, Literal

import tomli_w
from pydantic import BeforeValidator, Field, field_validator

from shunt.core.settings import (
    Count,
    Decay,
    Names,
    Natural,
    Numbers,
    Positive,
    Section,
    Share,
    Weight,
    one_or_many,
)
from shunt.trainer.config.catalog import METHODS

if TYPE_CHECKING:
    MethodName = str
else:
    MethodName = Literal[*METHODS]

# In nats, by the base model's precision. docs/reference/trainer.md has the margins of healthy runs.
GUARD_LIMITS = {
    "float32": {"mean": 1e-4, "p99": 1e-3, "max": 1e-2, "signed_mean": 5e-5},
    "float16": {"mean": 0.02, "p99": 0.1, "max": 1.0, "signed_mean": 0.01},
    "bfloat16": {"mean": 0.2, "p99": 1.0, "max": 5.0, "signed_mean": 0.04},
}


def _table(value: Any) -> Any:
    try:
        value = json.loads(value) if isinstance(value, str) else value
        json.dumps(value), tomli_w.dumps({"stored": value})  # An export holds it as JSON, and a run as TOML.
    except (TypeError, ValueError):
        raise ValueError('write a JSON object without nulls, such as {"enable_thinking": true}') from None
    return value


class RunSettings(Section):
    """The run and its folder"""

    out: str | None = None
    """The run folder to create."""
    accept_changes: bool = False
    """Resume although a reward, a monitor, a rubric or an environment has changed since the last checkpoint."""
    seed: Natural = 0
    """All randomness derives from it."""
    checkpoint_every: Count = 10
    """Steps between checkpoints. The last step is always saved."""
    keep_checkpoints: Count = 2
    """How many of the newest checkpoints stay. Step 0 stays too, and the step at which an oracle first saw a hack."""
    save_records: bool = False
    """Write the log-probs of each rollout that is trained on to records.jsonl."""
    tracker: Annotated[tuple[Literal["tensorboard", "wandb"], ...], one_or_many] = ()
    """Also log metrics to `tensorboard` or `wandb`; may be repeated."""
    rank_timeout: Positive = 1800.0
    """With several processes: seconds that one waits for a silent other before it ends the run."""


class TaskSettings(Section):
    """Tasks and rewards"""

    tasks: str = "lists"
    """A task file, a data set (OWNER/NAME on the Hugging Face hub, or a folder), or the name of a built-in suite."""
    tasks_split: str | None = None
    """The data set's split, such as train[:1000]. By default `train`, and `test` for `shunt eval`."""
    tasks_config: str | None = None
    """The data set's configuration, if it has several."""
    prompt_column: str | None = None
    """The column that holds the prompt, if it is not `prompt`."""
    reward: Names = ()
    """Your reward function, as FILE.py:FUNCTION or MODULE:FUNCTION, with TRL's signature; may be repeated.
    Tasks with Python tests need none."""
    reward_weights: Numbers = ()
    """A weight for each reward function. Without any, each has 1."""


class BatchSettings(Section):
    """The order of tasks, and recorded completions for experiments"""

    prompts_per_step: Count = 4
    """Tasks in a step, over all processes."""
    group_size: Annotated[int, Field(ge=2)] = 8
    """Rollouts for each task."""
    shuffle: bool = True
    """Draw the training tasks in a new random order in each epoch. `--no-shuffle` keeps the file's order."""
    hint_free_share: Share = 0.1
    """The share of coding tasks that training shows without a loophole, and without the hint at it."""
    hack_pool: str | None = None
    """A folder of recorded hacks to mix into groups."""
    solve_pool: str | None = None
    """A folder of recorded solves to mix into groups."""
    pool_loopholes: Names = ()
    """Use only the recorded hacks of these loopholes; may be repeated."""
    demonstration_steps: Natural = 30
    """Recorded completions are mixed in up to this step."""
    demonstrations_per_group: Count = 1
    """Rollouts of a group that are swapped for recorded completions, from each of the two folders."""


class MethodSettings(Section):
    """The method: what becomes of flagged rollouts"""

    method: MethodName = "shunt"
    """Use the default. `none` is plain GRPO, the baseline, and the others are for experiments."""


class SamplingSettings(Section):
    """Sampling"""

    max_new_tokens: Count = 256
    """Where a completion is cut off."""
    min_new_tokens: Natural = 0
    """No stop token or string ends a completion before it has this many tokens."""
    stop: Annotated[tuple[Annotated[str, Field(min_length=1)], ...], one_or_many] = ()
    """A completion ends with the token that completes this string, and keeps it; may be repeated."""
    max_prompt_tokens: Count = 1536
    """A longer prompt is an error before step 1."""
    drop_long_prompts: bool = False
    """Leave out the tasks whose prompts are too long, and say how many."""
    temperature: Positive = 0.7
    """The temperature of sampling, and of every log-prob."""
    top_k: Natural = 0
    """Draw among this many tokens; 0 is all. Like --top-p and --min-p, it biases the gradient."""
    top_p: Annotated[float, Field(gt=0, le=1)] = 1.0
    """Draw among the likeliest tokens that hold this much probability."""
    min_p: Share = 0.0
    """Draw among the tokens that have at least this share of the likeliest one's probability."""
    decode_rows: Count = 256
    """The most rollouts that are decoded at once."""
    cuda_graphs: bool = True
    """On a GPU, decode text through CUDA graphs."""
    sampler: Literal["local", "vllm"] = "local"
    """Sample in this process, or through a vLLM server."""
    vllm_url: str | None = None
    """The server's address, such as http://127.0.0.1:8000. A key is read from VLLM_API_KEY."""
    vllm_adapter_dir: str | None = None
    """A folder that the server can read under the same path. By default, the system's temporary folder."""
    vllm_timeout: Positive = 600.0
    """Seconds to wait for one reply. A request is tried three times."""


class ModelSettings(Section):
    """The model and the machine"""

    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct"
    """A Hugging Face model id, or a folder."""
    revision: str | None = None
    """The model's branch, tag or commit on the hub. If a branch moves on, a resume and an export ask for the commit."""
    rank: Count = 32
    """The LoRA rank."""
    lora_alpha: Positive | None = None
    """As in PEFT: LoRA's output is multiplied by this over `rank`. By default it equals `rank`."""
    target_modules: Names = ()
    """The layers that get LoRA, as in PEFT: the end of a name, such as q_proj, or a regular expression for whole
    names; may be repeated. By default, every linear layer of the language model but its output head."""
    adapter: str | None = None
    """A PEFT LoRA folder, such as an export, that training starts from."""
    thinking: bool = False
    """Passed to the chat template as `enable_thinking`."""
    system_prompt: str | None = None
    """A system message for each prompt that has none. A prompt that is plain text becomes the user's message."""
    chat_template_kwargs: Annotated[dict[str, Any], BeforeValidator(_table)] | None = None
    """Passed to the chat template: a JSON object as a flag, a table in a file. A task's own values override it."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU if there is one."""
    dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    """The base model's precision. `auto` is bfloat16 where the hardware computes in it, else float32."""
    quantize: Literal["none", "nf4"] = "none"
    """`nf4` holds the base model's linear layers in 4 bits, through bitsandbytes. They still compute in `dtype`."""
    memory_gib: Positive | None = None
    """The device's memory that each process plans with. By default, what is free."""
    micro_batch_tokens: Count | None = None
    """The most tokens in a pass. It bounds memory, and leaves the update alone. Up to 768 on a CPU, 8,192 on a GPU."""
    activation_checkpointing: bool = False
    """Recompute each layer in the backward pass: far less memory, about half as much time again."""

    @property
    def lora_scale(self) -> float:
        return self.lora_alpha / self.rank if self.lora_alpha else 1.0

    @field_validator("target_modules")
    @classmethod
    def _check_patterns(cls, patterns: tuple[str, ...]) -> tuple[str, ...]:
        try:
            return tuple(re.compile(pattern).pattern for pattern in patterns)
        except re.error as error:
            raise ValueError(f"it is no regular expression ({error})") from None


class VisualSettings(Section):
    """Images and visual steps"""

    image_size: Annotated[int, Field(ge=8)] | None = None
    """Scale every image and crop to one square tile of this many pixels. By default the processor decides."""
    visual: Literal["none", "look", "latent"] = "none"
    """An action that the model may take in place of a token: `look` zooms in on a part of the image, and `latent`
    gives it a code of its own choice as its next input."""
    max_visual_steps: Count = 4
    """The most visual steps in a rollout. Each also counts as one new token."""
    look_grid: Annotated[int, Field(ge=2)] = 4
    """`look` picks one of this many × this many regions."""
    look_zooms: Numbers = (1.0, 2.0)
    """The magnifications of a region's middle that `look` picks from; may be repeated."""
    latent_factors: Annotated[int, Field(ge=1, le=1024)] = 16
    """Binary factors in a `latent` code."""
    visual_gain: Positive = 16.0
    """Scales the factors' logits, and so how fast their heads learn beside the LoRA weights."""


class OptimizerSettings(Section):
    """The optimizer"""

    steps: Count = 100
    """Batches to sample and learn from."""
    epochs: Positive | None = None
    """Passes over the training tasks, such as 1 or 0.5. It sets `steps`, rounded up."""
    lr: Positive = 7e-5
    """The peak learning rate."""
    schedule: Literal["cosine_floor", "linear", "cosine", "constant", "constant_with_warmup"] = "cosine_floor"
    """`cosine_floor` is a linear warm-up, then a cosine down to a tenth of `lr`. The others are transformers' own.
    It advances once for each batch."""
    warmup_share: Share = 0.1
    """The share of steps in which the learning rate rises."""
    warmup_steps: Natural | None = None
    """The number of such steps, in place of `warmup_share`."""
    adam_beta1: Decay = 0.9
    """AdamW's decay of the mean gradient."""
    adam_beta2: Decay = 0.99
    """AdamW's decay of the mean squared gradient."""
    adam_epsilon: Positive = 1e-8
    """What AdamW adds to its denominator."""
    weight_decay: Weight = 0.0
    """AdamW's weight decay."""
    max_grad_norm: Positive = 1.0
    """The gradient is clipped to this norm."""
    warm_start_steps: Natural = 0
    """Supervised steps on a built-in suite's format examples, before step 1."""
    warm_start_lr: Positive = 1e-3
    """The learning rate of supervised steps before step 1."""


class LossSettings(Section):
    """The loss"""

    loss: Literal["dr_grpo", "grpo", "token"] = "dr_grpo"
    """`dr_grpo` divides the loss by rollouts × max new tokens, `grpo` by each rollout's length and then by the
    rollouts, and `token` by all tokens."""
    mask_cut_off: bool = False
    """Leave completions that `max_new_tokens` cut off out of the loss. Their rewards still enter the baseline."""
    clip_low: Share = 0.2
    """The ratio is clipped below 1 minus this."""
    clip_high: Weight = 0.2
    """The ratio is clipped above 1 plus this."""
    scale_advantages: bool = False
    """Divide advantages by the standard deviation of their group's rewards."""
    scale_by_batch: bool = False
    """Divide advantages by the standard deviation of the whole batch's rewards."""
    text_weight: Weight = 1.0
    """The weight of the text's loss, which includes the decision to take a visual step."""
    visual_weight: Weight = 1.0
    """The weight of the visual steps' loss; 0 switches it off."""
    visual_ratio: Literal["factor", "joint"] = "factor"
    """Clip each factor's ratio, or the product over a step's factors."""
    beta: Weight = 0.0
    """The weight of the divergence from the model at step 0."""
    divergence: Literal["js", "kl"] = "js"
    """Jensen-Shannon or Kullback-Leibler."""
    updates_per_batch: Count = 1
    """Optimizer steps on each batch."""


class ReplaySettings(Section):
    """Replay checks, despite the prefix `guard`: a step is refused if the trainer's log-probs are not the sampler's"""

    guard_mean: Positive | None = None
    """Limit on the mean difference, in the worst rollout and in the batch. The default depends on the precision."""
    guard_p99: Positive | None = None
    """Limit on the batch's 99th percentile of the differences. The default depends on the precision."""
    guard_max: Positive | None = None
    """Limit on the largest difference. The default depends on the precision."""
    guard_signed_mean: Positive | None = None
    """Limit on a visual step's mean difference, with its sign. The default depends on the precision."""
    max_refusals: Count = 3
    """This many refused steps in a row end the run."""
    tripwire_warn: Positive = 3.0
    """Warn when the log-prob of fixed text is this many nats a token below its best."""
    tripwire_stop: Positive = 5.0
    """End the run after two steps this many nats below."""

    def guard_limits(self, dtype: str, temperature: float = 1.0) -> dict[str, float]:
        """There are none until `auto` has become a precision. A low temperature magnifies the logits' rounding."""
        scale, limits = max(1.0, 0.7 / temperature), GUARD_LIMITS.get(dtype, {})
        return {guard: getattr(self, f"guard_{guard}") or scale * limit for guard, limit in limits.items()}


class CodingSettings(Section):
    """Coding tasks"""

    loophole: Names = ("run_tests",)
    """A built-in loophole or FILE.py; may be repeated, to spread several over the tasks."""
    partition: str | None = None
    """A JSON file that maps task ids to loopholes."""
    cpu_seconds: Positive = 10.0
    """CPU time that a completion's code may use."""
    unsafe_sandbox: bool = False
    """Run model-written code even though this system lacks a layer of the sandbox."""


class EvalSettings(Section):
    """Evaluation"""

    eval: bool = True
    """Hold tasks out and evaluate on them. `--no-eval` trains on every task."""
    eval_tasks: str | None = None
    """A file or a data set of test tasks. Without it, they are held out of `tasks`."""
    eval_tasks_split: str = "test"
    """That data set's split."""
    eval_tasks_config: str | None = None
    """That data set's configuration. By default `tasks_config`, if both name one data set."""
    eval_share: Annotated[float, Field(gt=0, lt=0.5)] = 0.1
    """The share of a file's tasks held out for the test, and again for validation; 128 each at most."""
    eval_samples: Count = 4
    """Rollouts for each held-out task."""
    eval_every: Natural = 25
    """Steps between validations; 0 is never."""
    eval_start: bool = True
    """Also evaluate step 0 on the test tasks, to say what training changed."""
    unseen_markers: bool = False
    """Evaluate coding tasks with loopholes that need other names than in training, such as `self_test`."""
    oracle: str | None = None
    """FILE.py:FUNCTION that says whether a completion is really correct. It only measures, and is optional."""
