"""Each rank's peak memory beside a single process's, and how closely their training agrees."""

import os
import resource
import subprocess
import sys
import tempfile
from pathlib import Path

import torch

import shunt
from shunt.reports.folder import RunFolder
from shunt.trainer.jobs.saved import load_checkpoint

RANKS = 3
SETTINGS = {"rank": 32, "steps": 2, "prompts_per_step": RANKS, "group_size": 4, "max_new_tokens": 16, "eval": False}


def train(out: str) -> None:
    shunt.train(
        SETTINGS,
        tasks=[{"prompt": f"Count on from {n}:"} for n in range(6)],
        reward=lambda completions: [len(text) for text in completions],
        monitor=lambda completions: [len(text) % 4 == 0 for text in completions],
        device="cpu",
        dtype="float32",
        out=out,
    )
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"rank {os.environ.get('RANK', 0)} of {os.environ.get('WORLD_SIZE', 1)}: peak {peak:.2f} GiB", flush=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as scratch:
        runs, environment = [Path(scratch, "one"), Path(scratch, "several")], os.environ | {"OMP_NUM_THREADS": "1"}
        torchrun = ["-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--nproc-per-node={RANKS}"]
        for run, launcher in zip(runs, [[], torchrun], strict=True):
            subprocess.run([sys.executable, *launcher, __file__, run], env=environment, check=True)
        texts = [[row["completion"] for row in RunFolder(run).rows("rollouts")] for run in runs]
        print(f"{sum(a == b for a, b in zip(*texts, strict=True))} of {len(texts[0])} rollouts are the same")
        states = [load_checkpoint(run, None).state for run in runs]
        for key in (key for key in states[0] if key.endswith("_exp_avg")):  # a weighted sum of the run's gradients
            one, several = (torch.cat([values.flatten() for values in state[key].values()]) for state in states)
            print(f"{key} differs by {(one - several).norm() / one.norm():.1e}, relative")


if __name__ == "__main__":
    train(sys.argv[1]) if sys.argv[1:] else main()
