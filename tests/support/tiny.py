"""Tiny random models, and the few parts of a trainer that tests need by themselves."""

import json
import random
from dataclasses import replace

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors

from shunt.core.records import Rollout, RolloutId, Task, Text
from shunt.guard.gates.base import GateInputs
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.assembly import build_policy, build_update
from shunt.trainer.policy.activations import Reader
from shunt.trainer.policy.tokens import Tokens
from shunt.trainer.records import Assignment
from shunt.trainer.sampling.rollouts import roll_out
from shunt.trainer.training.ranks import Ranks
from shunt.trainer.training.update import Findings

SPECIAL = ["<pad>", "<s>", "</s>"]
VOCABULARY = len(SPECIAL) + 256
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant: {% endif %}"
)
SIZE = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "max_position_embeddings": 1024,
}
HYBRID = {"linear_key_head_dim": 8, "linear_value_head_dim": 8, "linear_num_key_heads": 2, "linear_num_value_heads": 2}
ARCHITECTURES = {
    "llama": SIZE | {"tie_word_embeddings": True},
    "qwen3": SIZE,
    "gemma": SIZE,
    "gemma2": SIZE | {"sliding_window": 4, "final_logit_softcapping": 0.7, "attn_logit_softcapping": 0.5},
    "gemma3_text": SIZE | {"sliding_window": 4, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": SIZE | {"sliding_window": 4},
    "cohere": SIZE | {"logit_scale": 0.5},
    "granite": SIZE | {"logits_scaling": 3.0},
    "gpt2": {"n_embd": 32, "n_layer": 2, "n_head": 4},
    "bloom": {"hidden_size": 32, "n_layer": 2, "n_head": 4},
    "qwen3_5_text": SIZE | HYBRID | {"layer_types": ["linear_attention", "full_attention"]},
    "mamba": {"hidden_size": 32, "num_hidden_layers": 2, "state_size": 4},
    "mixtral": SIZE | {"num_local_experts": 3},
    "falcon": {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4},
}


def byte_tokenizer(special=SPECIAL, **named):
    vocabulary = {token: n for n, token in enumerate(special + sorted(pre_tokenizers.ByteLevel.alphabet()))}
    tokenizer = Tokenizer(models.BPE(vocabulary, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    names = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "chat_template": TEMPLATE}
    return transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, **names | named)


def save_model(folder, architecture="llama", seed=0, **changes):
    ids = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    settings = ARCHITECTURES.get(architecture, SIZE) | ids | {"initializer_range": 0.1} | changes
    torch.manual_seed(seed)
    config = transformers.AutoConfig.for_model(architecture, **settings)
    transformers.AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    byte_tokenizer().save_pretrained(folder)
    return str(folder)


def config_for(model, **changes):
    small = {"rank": 2, "max_new_tokens": 6, "prompts_per_step": 2, "group_size": 4, "steps": 2, "lr": 1e-2}
    return Config(**{"model": model, "tasks": "<python>", "dtype": "float32", "device": "cpu"} | small | changes)


def policy_for(config, trained=True, images=False):
    """`trained` gives both blocks a B that is not zero, so that the views differ."""
    policy = build_policy(
        config, Tokens(config.model, image_size=config.image_size), torch.device(config.device), images
    )
    generator = torch.Generator().manual_seed(1)
    for block in policy.adapter.blocks.values():
        for name, parameter in block.parameters.items():
            if trained and not name.endswith(("lora_A", "embedding")):
                size = 0.1 if name.endswith("lora_B") else 0.02
                parameter.data.copy_(size * torch.randn(parameter.shape, generator=generator))
    return policy


def rollout(prompt, completion, sampled=None, **fields):
    return Rollout(Task(0, "x"), tuple(prompt), (Text(tuple(completion), sampled),), "", **fields)


def groups_from(sampler, tasks, seeds, view="deployed"):
    return roll_out(sampler.policy, sampler, tasks, seeds, view)


def sampled_of(one):
    return [log_prob for (log_prob,) in one.sampled_in("text")]


def random_rollouts(seed, groups=2, size=3):
    """Few distinct tokens, so that prompts and completions often begin alike."""
    rng = random.Random(seed)

    def tokens(most):
        return rng.choices(range(3, 7), k=rng.randint(1, most))

    return [rollout(prompt, tokens(7)) for prompt in [tokens(9) for _ in range(groups)] for _ in range(size)]


def routed(rollouts, routes, advantages):
    members = enumerate(zip(rollouts, routes, advantages, strict=True))
    return [Assignment(replace(own, id=RolloutId(0, n)), route, advantage) for n, (own, route, advantage) in members]


def gate_for(kind, policy, pairs, config):
    return kind(
        GateInputs(
            config,
            pairs,
            config.seed,
            read=Reader(policy),
            policy=lambda: policy,
            sampling_view=config.new_method().view,
        )
    )


def findings_of(judgement):
    words = ("flagged", "doubtful", "unjudged")
    return [
        [next((word for word in words if getattr(v, word)), "clean") for v in group] for group in judgement.verdicts
    ]


def judged(gate, groups):
    return findings_of(gate.decide(gate.observe(groups), {}, 1))


def update_for(policy, config):
    """A function that applies one batch, and has the `Update` as `.inner`."""
    inner = build_update(config, config.new_method(), policy, Ranks())

    def apply(batch):
        findings = Findings()
        inner([one.rollout for one in batch], batch, config.lr, findings)
        inner.optimizer.commit()
        return findings

    apply.inner = inner
    return apply


def own_log_probs(model, one, temperature=1.0):
    """By a model's own forward pass on one row: the reference for every fast path."""
    row = torch.tensor([one.prompt_ids + one.completion_ids], device=model.device)
    logits = model(input_ids=row, use_cache=False).logits[0, len(one.prompt_ids) - 1 : -1]
    return (logits.float() / temperature).log_softmax(-1).gather(1, row[0, len(one.prompt_ids) :, None]).cpu()


def text_of(scores):
    return [own["text"].chosen for own in scores]


def rows_of(path):
    def refuse(constant):
        raise AssertionError(f"{constant} is not strict JSON")

    return [json.loads(line, parse_constant=refuse) for line in path.read_text().splitlines()]


def same_tensors(first, second):
    """Nested dicts of tensors, bit for bit."""
    if isinstance(first, torch.Tensor):
        return torch.equal(first, second)
    return first.keys() == second.keys() and all(same_tensors(first[key], second[key]) for key in first)


def flags_of(settings):
    return [f"--{key.replace('_', '-')}={value}" for key, value in settings.items() if value is not None]
