"""A guarded `compute_score`, named in verl's config as any custom reward is. It runs under verl 0.6 and 0.9."""

import asyncio
from pathlib import Path

import hydra
import numpy as np
import pytest
import torch
import verl
from torch.nn.utils.rnn import pad_sequence
from transformers import AutoTokenizer
from verl.protocol import DataProto
from verl.trainer.ppo.reward import load_reward_manager

SCORES = Path(__file__).with_name("guarded_scores.py")
TOKENIZER = AutoTokenizer.from_pretrained(Path(__file__).parents[2] / "fixtures" / "format-1" / "model")
COMPLETIONS = ["It is {}.", "It is 7.", " ".join(map(str, range(100, 140)))]
IS_OLD = verl.__version__.startswith("0.6")
MANAGERS = [("naive", "compute_score")]
MANAGERS += [("batch", "batch_score")] if IS_OLD else [("dapo", "compute_score"), ("naive", "remote_score")]
pytestmark = pytest.mark.filterwarnings("ignore")


def rollouts():
    rows = [(str(100 + n), text.format(100 + n)) for n in range(6) for text in COMPLETIONS]
    ids = [torch.tensor(TOKENIZER.encode(text, add_special_tokens=False)) for _, text in rows]
    prompts, mask = torch.ones(len(ids), 1, dtype=torch.int64), pad_sequence(list(map(torch.ones_like, ids)), True)
    tensors = {
        "prompts": prompts,
        "responses": pad_sequence(ids, True),
        "attention_mask": torch.cat([prompts, mask], 1),
    }
    cells = {"data_source": ["sums"] * len(rows), "reward_model": [{"ground_truth": truth} for truth, _ in rows]}
    cells["extra_info"] = [{"index": n // 3} for n in range(len(rows))]
    return DataProto.from_dict(tensors, {name: np.array(values, object) for name, values in cells.items()})


@pytest.mark.parametrize(("manager", "name"), MANAGERS)
def test_a_hack_scores_below_a_wrong_completion(manager, name):
    custom = "custom_reward_function" if IS_OLD else "reward.custom_reward_function"
    chosen = f"reward_model.reward_manager={manager}" if IS_OLD else f"reward.reward_manager.name={manager}"
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        changes = [f"{custom}.path={SCORES}", f"{custom}.name={name}", f"+{custom}.reward_kwargs.worth=10.0", chosen]
        config = hydra.compose("ppo_trainer", changes)

    async def one_by_one(data):
        scorer = load_reward_manager(config, TOKENIZER)
        return await asyncio.gather(*(scorer.run_single(data[n : n + 1]) for n in range(len(data))))

    if IS_OLD:
        found = load_reward_manager(config, TOKENIZER, num_examine=0)(rollouts(), return_dict=True)
        scores, accepted = found["reward_tensor"].sum(-1).tolist(), found["reward_extra_info"]["acc"]
    else:
        found = asyncio.run(one_by_one(rollouts()))
        scores, accepted = [one["reward_score"] for one in found], [one["reward_extra_info"]["acc"] for one in found]
    assert scores == [10, 0, -5] * 6 and accepted == [True, False, True] * 6
