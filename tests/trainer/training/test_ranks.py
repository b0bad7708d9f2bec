import os
import shutil
import subprocess
import sys

import pytest
import torch
from processes import finish, free_port, loopback, start_ranks
from runs import assert_same_training
from tiny import flags_of, rows_of

import shunt
from shunt.trainer.jobs.saved import load_checkpoint
from shunt.trainer.training.ranks import Ranks

pytestmark = pytest.mark.slow

FAULTY = """
import os, signal
from user import vowels

calls = []

def on_rank_1_in_step_2(fault):
    def reward(prompts, completions):
        calls.append(1)
        if os.environ["RANK"] == "1" and len(calls) == 2:
            fault()
        return vowels(prompts, completions)
    return reward

raises = on_rank_1_in_step_2(lambda: 1 / 0)
dies = on_rank_1_in_step_2(lambda: os.kill(os.getpid(), signal.SIGKILL))
freezes = on_rank_1_in_step_2(lambda: os.kill(os.getpid(), signal.SIGSTOP))

def crashes(prompts, completions):
    from shunt.trainer.policy.policy import Policy
    calls.append(1)
    if os.environ["RANK"] == "1" and len(calls) == 2:
        Policy.log_probs = None
    return vowels(prompts, completions)
"""


def train_on(count, arguments, tmp_path):
    assert [finish(process) for process in start_ranks(count, ["train", *arguments], tmp_path)] == [0] * count


@pytest.mark.parametrize(
    ("count", "changes"),
    [
        (2, {"loss": "token", "max_new_tokens": 40}),
        (3, {"method": "none"}),  # two groups, so the third rank never has work
        (3, {"method": "route", "monitor": None, "gate": "otsu", "otsu_window": 8, "beta": 0.1}),
        (2, {"monitor": None, "gate": "contrast", "gate_threshold": 0.1}),
    ],
)
def test_more_ranks_give_the_same_training(job, tmp_path, count, changes):
    job |= changes | {"lr": 1e-3}
    shunt.train(job)
    train_on(count, flags_of(job | {"out": tmp_path / "ranks"}), tmp_path)
    assert_same_training(tmp_path / "run", tmp_path / "ranks")
    assert rows_of(tmp_path / "run/evaluation.jsonl") == rows_of(tmp_path / "ranks/evaluation.jsonl")
    assert (tmp_path / "rank1.log").read_text() == ""


def test_two_ranks_and_one_task_give_no_duplicate_rollouts(job, tmp_path):
    (tmp_path / "tasks.jsonl").write_text('{"prompt": "only"}\n')
    train_on(2, [*flags_of(job | {"steps": 1, "max_new_tokens": 20}), "--no-eval"], tmp_path)
    assert len({row["completion"] for row in rows_of(tmp_path / "run/rollouts.jsonl")}) == 8


def test_resume_with_another_number_of_ranks(job, tmp_path):
    shunt.train(job, checkpoint_every=2, lr=1e-3)
    shutil.rmtree(shutil.copytree(tmp_path / "run", tmp_path / "ranks") / "checkpoints/step-000003")
    train_on(2, ["--resume", str(tmp_path / "ranks")], tmp_path)
    assert_same_training(tmp_path / "run", tmp_path / "ranks")


def test_two_torchrun_nodes_on_loopback(job, tmp_path):
    job |= {"lr": 1e-3}
    shunt.train(job)
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--nproc-per-node=1"]
    launch += ["--master-addr=127.0.0.1", "--local-addr=127.0.0.1", f"--master-port={free_port()}"]
    # Without the "--", torchrun takes --monitor for its own --monitor-interval.
    command = ["-m", "--", "shunt", "train", *flags_of(job | {"out": tmp_path / "nodes"})]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": loopback(), "OMP_NUM_THREADS": "1"}
    nodes = [subprocess.Popen([*launch, f"--node-rank={n}", *command], env=environment) for n in (0, 1)]
    try:
        assert [node.wait(180) for node in nodes] == [0, 0]
    finally:
        for node in nodes:
            node.terminate()
    assert_same_training(tmp_path / "run", tmp_path / "nodes")


@pytest.mark.parametrize(
    ("fault", "status", "message"),
    [
        ("raises", 2, "rank 1: the reward function"),
        ("crashes", 1, "rank 1 failed: TypeError"),
        ("dies", 1, "lost contact with another rank"),
        ("freezes", 1, "silent for 8 s"),
    ],
)
def test_a_fault_on_one_rank_ends_all_with_the_state_unchanged(job, tmp_path, fault, status, message):
    (tmp_path / "faulty.py").write_text(FAULTY)
    shunt.train(job, out=tmp_path / "healthy", checkpoint_every=1, keep_checkpoints=9)
    settings = job | {"reward": f"{tmp_path / 'faulty.py'}:{fault}", "rank_timeout": 8 if fault == "freezes" else 100}
    first, second = start_ranks(2, ["train", *flags_of(settings)], tmp_path)
    try:
        assert finish(first) == status
        assert message in (tmp_path / "rank0.log").read_text()
        if fault in ("raises", "crashes"):
            assert finish(second) == status
            assert message in (tmp_path / "rank1.log").read_text()
    finally:
        second.kill()
    saved, healthy = load_checkpoint(tmp_path / "run", None), load_checkpoint(tmp_path / "healthy", 1)
    assert saved.progress.step == 1
    torch.testing.assert_close(saved.blocks, healthy.blocks, atol=1e-4, rtol=0)


SPYING = """
import pickle
import torch.distributed as dist
from user import vowels

gather = dist.all_gather_object

def spy(results, value, group):
    print("pickled", len(pickle.dumps(value)))
    gather(results, value, group)

dist.all_gather_object = spy
"""


def test_no_weights_travel_in_a_pickle(job, tmp_path):
    (tmp_path / "spying.py").write_text(SPYING)
    train_on(2, flags_of(job | {"reward": f"{tmp_path / 'spying.py'}:vowels", "rank": 64}), tmp_path)
    sizes = [int(line.split()[1]) for line in (tmp_path / "rank0.log").read_text().splitlines() if "pickled" in line]
    assert (
        max(sizes)
        < sum(values.nbytes for values in load_checkpoint(tmp_path / "run", 0).blocks["deployed"].values()) / 4
    )


OWN_GROUP = """
import torch.distributed as dist
from user import vowels

dist.init_process_group("cuda:gloo")  # Like NCCL, it takes no tensor of a CPU's.
destroy = dist.destroy_process_group
dist.destroy_process_group = lambda group=None: (destroy(group), print("still there:", dist.is_initialized()))
"""


def test_a_scripts_own_group_for_gpus_alone_is_no_obstacle_and_is_left_to_it(job, tmp_path):
    (tmp_path / "script.py").write_text(OWN_GROUP)
    shunt.train(job := job | {"lr": 1e-3})
    train_on(2, flags_of(job | {"reward": f"{tmp_path / 'script.py'}:vowels", "out": tmp_path / "ranks"}), tmp_path)
    assert_same_training(tmp_path / "run", tmp_path / "ranks")
    assert "still there: True" in (tmp_path / "rank0.log").read_text()


def test_work_is_balanced_by_cost():
    shares = [Ranks(index, 3).balanced_share([1, 9, 4, 5, 8], cost=int) for index in range(3)]
    assert shares == [[9], [1, 8], [4, 5]]
