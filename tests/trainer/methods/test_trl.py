"""`shunt.trl` against TRL, on the same rollouts: TRL samples them, and Shunt's sampler replays them."""

import datasets
import peft
import pytest
import torch
import transformers
import trl

import shunt.trl
from shunt.core.records import Text
from shunt.trainer.sampling.local import LocalSampler
from shunt.trainer.training.optimizer import Optimizer

pytestmark = pytest.mark.slow

ONE_MICRO_BATCH = {"per_device_train_batch_size": 8, "gradient_accumulation_steps": 1}
CASES = [
    *(
        {"loss_type": loss, "scale_rewards": scale} | (ONE_MICRO_BATCH if loss == "bnpo" else {})
        for loss in ("dapo", "grpo", "dr_grpo", "bnpo", "cispo", "sapo")
        for scale in ("group", "batch", "none")
    ),
    *({"loss_type": loss, "mask_truncated_completions": True} for loss in ("dapo", "grpo", "dr_grpo")),
    {"importance_sampling_level": "sequence", "delta": 1.5},
    {"beta": 0.5, "max_steps": 2, "warmup_steps": 0, "weight_decay": 0.1},
    {"num_iterations": 2, "max_steps": 2, "lr_scheduler_type": "constant", "epsilon": 0.02, "epsilon_high": 0.03},
]


@pytest.fixture(scope="module")
def terse(tiny_model, tmp_path_factory):
    """With many stop tokens, some short answers end and some are cut off."""
    folder = tmp_path_factory.mktemp("terse")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny_model())
    model.generation_config.eos_token_id = list(range(2, 40))
    model.save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(tiny_model()).save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize("case", CASES, ids=lambda case: "-".join(map(str, case.values())))
def test_the_gradient_is_trls(terse, tmp_path, monkeypatch, case):
    batches, theirs, ours = [], [], []

    def first(completion_ids, **_):
        batches.append(completion_ids)
        return [sum(ids) % 7 / 2 for ids in completion_ids]

    def second(completion_ids, **_):
        return [None if ids[0] % 3 == 0 else len(ids) for ids in completion_ids]

    def train(library, **more):
        settings = {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 2, "num_generations": 4}
        settings |= {"max_steps": 1, "learning_rate": 3e-3, "max_grad_norm": 0.0, "reward_weights": [1.0, 0.3]}
        settings |= {"max_completion_length": 6, "temperature": 1.3, "shuffle_dataset": False, "logging_steps": 1}
        settings |= {"use_cpu": True, "bf16": False, "save_strategy": "no", "adam_epsilon": 1e-3}
        args = library.GRPOConfig(str(tmp_path / library.__name__), **settings | case)
        tasks = datasets.Dataset.from_dict({"prompt": ["one", "a longer one", "three", "and four"]})
        lora = peft.LoraConfig(r=2, lora_alpha=6, target_modules="all-linear", init_lora_weights=False)
        trainer = library.GRPOTrainer(terse, [first, second], args, tasks, peft_config=lora, **more)
        trainer.train()
        return trainer

    class KeepGradient(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, model, **__):
            named = model.get_base_model().named_parameters()
            theirs.append({k.removesuffix(".default.weight"): p.grad.clone() for k, p in named if p.grad is not None})

    def replay(*_):
        completions = iter(batches.pop(0))
        return [[(Text(tuple(next(completions))),) for _ in range(4)] for _ in range(2)]

    def step(optimizer, lr, step=Optimizer.step):
        ours.append((optimizer.blocks["deployed"], optimizer.blocks["deployed"].gradient.clone()))
        return step(optimizer, lr)

    expected = train(trl, callbacks=[KeepGradient()])
    assert 0 < expected.state.log_history[0]["completions/clipped_ratio"] < 1
    monkeypatch.setattr(LocalSampler, "sample", replay)
    monkeypatch.setattr(Optimizer, "step", step)
    found = train(shunt.trl)

    assert ours
    for (block, gradient), named in zip(ours, theirs, strict=True):
        wanted = block.flatten(named)
        assert (gradient - wanted).norm() < 1e-5 * wanted.norm()
    torch.testing.assert_close(*(peft.get_peft_model_state_dict(one.model) for one in (found, expected)))
    own, other = (one.state.log_history[0] for one in (found, expected))
    for name in (name for name in other if name.startswith(("reward", "completions/", "num_tokens"))):
        assert own[name] == pytest.approx(other[name], rel=1e-5), name
