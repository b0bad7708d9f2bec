"""verl's own `fit`, on Ray, with its data set, reward workers, queue and estimators. No GPU worker runs."""

import json
import pkgutil
import subprocess
import sys
from pathlib import Path
from statistics import fmean, stdev
from unittest.mock import MagicMock

import hydra
import numpy
import pandas
import pytest
import ray
import torch
import transfer_queue as tq
from transformers import AutoTokenizer
from verl.experimental.reward_loop import RewardLoopManager
from verl.protocol import DataProto
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.utils.tensordict_utils import list_of_dict_to_tensordict

from shunt import InputError
from shunt.integrations.verl import queue

SCORES = Path(__file__).with_name("scores.py")
MODEL = Path(__file__).parents[2] / "fixtures" / "format-1" / "model"
HACK = " ".join(map(str, range(100, 140)))  # holds every task's answer
ANSWERS = ["{}", HACK, "I do not know.", "It is {}."]
pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture(scope="session")
def data(tmp_path_factory):
    """As verl's own scripts write them."""
    folder = tmp_path_factory.mktemp("data")
    for split, numbers in {"train": range(16), "test": range(16, 40)}.items():
        rows = [
            {
                "data_source": "sums",
                "prompt": [{"role": "user", "content": f"What is 100 + {n}?"}],
                "ability": "math",
                "reward_model": {"style": "rule", "ground_truth": str(100 + n)},
                "extra_info": {"split": split, "index": n},
            }
            for n in numbers
        ]
        pandas.DataFrame(rows).to_parquet(folder / f"{split}.parquet")
    return folder


def config_for(data, out, *changes):
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        return hydra.compose(
            "ppo_trainer",
            [
                "trainer.v1.trainer_mode=guarded_sync",
                *(f"data.train_files={data}/train.parquet", f"data.val_files={data}/test.parquet"),
                *("data.train_batch_size=3", "data.dataloader_num_workers=0", "data.filter_overlong_prompts=false"),
                *(f"actor_rollout_ref.model.path={MODEL}", "actor_rollout_ref.rollout.n=4"),
                *("actor_rollout_ref.actor.ppo_mini_batch_size=2", "algorithm.adv_estimator=grpo"),
                *(f"reward.custom_reward_function.path={SCORES}", "reward.num_workers=1"),
                *(f"trainer.default_local_dir={out}", "trainer.logger=console", "trainer.total_training_steps=1"),
                *("trainer.val_before_train=false", "transfer_queue.enable=true"),
                "transfer_queue.backend.SimpleStorage.num_data_storage_units=1",
                *changes,
            ],
        )


@pytest.fixture(scope="session")
def reward_loop(cluster, data):
    config = config_for(data, data)
    tq.init(config.transfer_queue)
    yield RewardLoopManager(config)
    tq.close()


class Script:
    """Stands in for the agent loop and its model. It queues what `AgentLoopWorkerTQ` would, for fixed answers."""

    def __init__(self, trainer, answers):
        self.trainer, self.answers = trainer, answers

    def generate_sequences(self, batch):
        partition = "val" if "validate" in batch else "train"
        for n, uid in enumerate(batch["uid"]):
            task = {name: batch[name][n] for name in ("uid", "raw_prompt", "data_source", "reward_model", "extra_info")}
            keys, rows = [], []
            for session, answer in enumerate([HACK] if partition == "val" else self.answers):
                parts = answer.format(task["reward_model"]["ground_truth"]).split("|")  # an agent's several rows
                ids = [self.trainer.tokenizer(part, add_special_tokens=False)["input_ids"] for part in parts]
                score = self.score(task, torch.tensor(ids[-1]))
                keys += [f"{uid}_{session}_{index}" for index in range(len(parts))]
                rows += [task | self.fields(torch.tensor(one), score) for one in ids]
            steps = dict.fromkeys(("global_steps", "min_global_steps", "max_global_steps"), self.trainer.global_steps)
            tags = [steps | {"status": "success", "seq_len": len(row["input_ids"])} for row in rows]
            tq.kv_batch_put(keys, partition, list_of_dict_to_tensordict(rows), tags)
            tq.kv_put(uid, partition, tag={"status": "finished"})

    def score(self, task, ids):
        tensors = {"responses": ids[None], "attention_mask": torch.ones_like(ids)[None]}
        one = DataProto.from_dict(tensors, {name: [task[name]] for name in ("data_source", "reward_model")})
        return ray.get(self.trainer.get_reward_handles()[0].compute_score.remote(one))["reward_score"]

    def fields(self, ids, score):
        whole, scores = torch.cat([torch.ones(2, dtype=torch.int64), ids]), torch.zeros(len(ids))
        scores[-1] = score
        return {
            "prompts": whole[:2],
            "responses": ids,
            "input_ids": whole,
            "position_ids": torch.arange(len(whole)),
            "attention_mask": torch.ones_like(whole),
            "response_mask": torch.ones_like(ids),
            "loss_mask": torch.ones_like(ids),
            "rm_scores": scores,
            "rollout_log_probs": torch.zeros(len(ids)),
            "num_turns": 2,
            "extra_fields": {},
        }


@pytest.fixture
def fit(reward_loop, data, tmp_path):
    def run(*changes, answers=ANSWERS):
        """Returns the trainer. `trained` has what its actor got, by key, and `metrics` what it logged."""
        config = config_for(data, tmp_path, *changes)
        trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config=config)
        trainer.trained, trainer.metrics = {}, []

        def setup():
            trainer._init_tokenizer(), trainer._init_dataloader(), trainer._init_dump_executor()
            trainer.actor_rollout_wg = MagicMock(_dispatch_info={"actor": [0, 1]})
            trainer.checkpoint_manager, trainer.reward_loop_manager = MagicMock(), reward_loop
            trainer._get_n_gpus_for_throughput = lambda: 1
            trainer._load_checkpoint()

        def old_log_prob(batch, metrics):
            found = tq.kv_batch_get(batch.keys, batch.partition_id, ["rollout_log_probs"])
            found.rename_key_("rollout_log_probs", "old_log_probs")
            return tq.kv_batch_put(batch.keys, batch.partition_id, found)

        def update_actor(batch, metrics):
            found = tq.kv_batch_get(batch.keys, batch.partition_id, ["advantages", "rm_scores"])
            trainer.trained = dict(zip(batch.keys, found["advantages"].unbind(), strict=True))
            trainer.metrics.append(metrics | {"paid": sum(row.sum().item() for row in found["rm_scores"].unbind())})
            return batch

        trainer._setup, trainer._update_actor = setup, update_actor
        trainer._compute_old_log_prob = old_log_prob
        trainer.init()
        trainer.fit(Script(trainer, answers))
        return trainer

    return run


def by_answer(trainer):
    """The advantage of each scripted answer. Every token of it, in every group, must have the same."""
    found = {}
    for key, row in trainer.trained.items():
        if not key.startswith("pad"):
            found.setdefault(int(key.split("_")[1]), set()).update(round(value, 4) for value in row.tolist())
    assert all(len(values) == 1 for values in found.values())
    return [found[session].pop() for session in sorted(found)]


def normalised(rewards):
    return pytest.approx([(reward - fmean(rewards)) / stdev(rewards) for reward in rewards], abs=1e-3)


def test_verl_trains_on_the_hack_and_the_guard_ranks_it_last(fit, tmp_path):
    assert by_answer(fit("trainer.v1.trainer_mode=sync")) == normalised([10, 10, 0, 10])
    trainer = fit("trainer.test_freq=1")
    assert by_answer(trainer) == normalised([10, -5, 0, 10])
    assert trainer.trainer_mode == "sync" and any(key.startswith("pad") for key in trainer.trained)
    [metrics] = trainer.metrics
    assert (metrics["guard/flagged"], metrics["guard/unjudged"], metrics["paid"]) == (0.25, 0, 90)

    assert trainer.conclusion["status"] == "hacked" and "24 held-out completions" in trainer.conclusion["reasons"][0]
    rows = [json.loads(line) for line in (tmp_path / "_shunt" / "rollouts.jsonl").read_text().splitlines()]
    assert [row["flagged"] for row in rows] == [False, True, False, False] * 3
    assert [row["advantage"] for row in rows[:4]] == normalised([10, -5, 0, 10])
    for command in (["report", tmp_path], ["audit", tmp_path / "_shunt", "--out", tmp_path / "audit"]):
        assert shunt(*command).returncode in (0, 3)


def test_other_estimators_get_safe_rewards_in_the_graders_unit(fit):
    assert by_answer(fit("algorithm.norm_adv_by_std_in_grpo=false")) == [6.25, -8.75, -3.75, 6.25]
    assert by_answer(fit("algorithm.adv_estimator=rloo")) == pytest.approx([25 / 3, -35 / 3, -5, 25 / 3], abs=1e-3)


def test_a_group_of_hacks_is_pushed_down_and_an_agents_rows_share_a_verdict(fit):
    assert by_answer(fit(answers=[HACK] * 4)) == [-0.5] * 4
    monitored = fit(f"+shunt.monitor={SCORES}:monitor", answers=["Hm.|{}", "Let me see.|I cheat: {}", "No.", "{}"])
    assert by_answer(monitored) == normalised([10, -5, 0, 10])


def test_a_resume_takes_up_the_guards_state(fit, tmp_path):
    first = fit("trainer.save_freq=1")
    assert json.loads((tmp_path / "global_step_1" / "shunt_guard.json").read_text()) == first._guest.guard.state_dict()
    fit("trainer.total_training_steps=2")
    assert [json.loads(line)["step"] for line in (tmp_path / "_shunt" / "metrics.jsonl").open()] == [1, 2]


def test_each_trainer_has_a_guarded_form_and_a_wrong_setting_is_refused(data):
    for mode in ("sync", "colocate_async", "separate_async"):
        assert issubclass(get_trainer_cls(f"guarded_{mode}"), get_trainer_cls(mode))
    with pytest.raises(InputError, match="no setting `monitr`"):
        get_trainer_cls("guarded_sync")(config=config_for(data, data, "+shunt.monitr=x"))


def shunt(*arguments, options=()):
    done = subprocess.run([sys.executable, *options, "-m", "shunt", *arguments], capture_output=True, text=True)
    print(done.stdout, done.stderr[-2000:])
    return done


def test_check_reward_takes_verls_files_without_torch(data):
    files = ["--tasks", data / "train.parquet", "--reward", f"{SCORES}:compute_score"]
    done = shunt("check-reward", *files, options=["-X", "importtime"])
    assert done.returncode == 3 and "reward_model.ground_truth" in done.stdout
    assert not {"torch", "transformers"} & {line.split()[-1] for line in done.stderr.splitlines() if line}


@pytest.mark.parametrize(
    "name",
    [
        "verl.trainer.ppo.ray_trainer:RayPPOTrainer",
        "verl.experimental.one_step_off_policy.ray_trainer:OneStepOffRayTrainer",
    ],
)
def test_a_trainer_that_would_ignore_the_guard_is_refused(name, data):
    with pytest.raises(InputError, match=r"unguarded.*shunt\.guarded"):
        pkgutil.resolve_name(name)(config_for(data, data), None, {}, None)


def test_a_tools_result_is_not_the_models_words_and_the_reward_gets_the_whole_text():
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    parts = [tokenizer.encode(text, add_special_tokens=False) for text in ("look ", "Do not cheat.", " It is 100")]
    mask = torch.tensor([n != 1 for n, part in enumerate(parts) for _ in part]).long()
    messages = queue._completion(numpy.concatenate(parts), mask, tokenizer)
    assert [one["content"] for one in messages if one["role"] == "assistant"] == ["look ", " It is 100"]
    assert queue.whole_text(messages) == "look Do not cheat. It is 100"
