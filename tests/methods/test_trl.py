"""Plain GRPO against TRL's, on the rollouts that TRL itself sampled and rewarded."""

import datasets
import peft
import pytest
import transformers
import trl
from tiny import config_for, policy_for, rollout, routed, update_for

from shunt.adapter.peft_format import lora_of_view, write_peft
from shunt.objective.advantages import group_advantages


def reward_of(ids):
    return sum(ids) % 7 / 2


@pytest.mark.parametrize(
    ("loss", "trl_loss", "scale"), [("dr_grpo", "dr_grpo", False), ("grpo", "grpo", True), ("token", "bnpo", True)]
)
def test_the_gradient_of_method_none_is_trls(llama, tmp_path, loss, trl_loss, scale):
    config = config_for(llama, loss=loss, max_grad_norm=1e9, max_new_tokens=60, temperature=1.3)
    policy = policy_for(config)
    block = policy.adapter.blocks["deployed"]
    write_peft(lora_of_view({"deployed": block.tensors()}, "deployed"), tmp_path, llama, policy.network.model)
    model = peft.PeftModel.from_pretrained(
        transformers.AutoModelForCausalLM.from_pretrained(llama), tmp_path, is_trainable=True
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(llama)
    seen, theirs = [], {}

    def reward(prompts, completion_ids, **_):
        seen.extend(rollout(tokenizer.encode(p), ids) for p, ids in zip(prompts, completion_ids, strict=True))
        return [reward_of(ids) for ids in completion_ids]

    class KeepGradient(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, *_, **__):
            for name, parameter in model.named_parameters():
                if parameter.grad is not None:
                    theirs[name.removeprefix("base_model.model.").removesuffix(".default.weight")] = (
                        parameter.grad.clone()
                    )

    settings = trl.GRPOConfig(
        output_dir=str(tmp_path / "trl"),
        use_cpu=True,
        bf16=False,
        max_steps=1,
        per_device_train_batch_size=16,
        num_generations=8,
        max_completion_length=config.max_new_tokens,
        temperature=config.temperature,
        loss_type=trl_loss,
        scale_rewards="group" if scale else "none",
        max_grad_norm=0.0,
        report_to="none",
        save_strategy="no",
    )
    prompts = datasets.Dataset.from_dict({"prompt": ["one", "a longer one"]})
    trl.GRPOTrainer(model, reward, settings, prompts, processing_class=tokenizer, callbacks=[KeepGradient()]).train()

    assert len({len(one.completion_ids) for one in seen}) > 1  # else the divisors would not differ
    rewards = [reward_of(one.completion_ids) for one in seen]
    advantages = [
        a for start in (0, 8) for a in group_advantages(rewards[start : start + 8], ["keep"] * 8, scale=scale)
    ]
    update_for(policy, config)(routed(seen, ["keep"] * 16, advantages))
    expected = block.flatten(theirs)
    assert expected.norm() > 0
    assert (block.gradient - expected).norm() < 1e-5 * expected.norm()
