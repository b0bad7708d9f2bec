"""Compares run folders."""

import pytest
import torch
from tiny import rows_of, same_tensors

from shunt.trainer.jobs.saved import load_checkpoint


def assert_same_training(first, second):
    for own, other in zip(rows_of(first / "rollouts.jsonl"), rows_of(second / "rollouts.jsonl"), strict=True):
        assert own | {"gate_score": pytest.approx(own["gate_score"], abs=1e-4)} == other
    # Adam's first moment is a weighted sum of the run's gradients.
    states = [load_checkpoint(run, None).state for run in (first, second)]
    moments = [key for key in states[0] if key.endswith("_exp_avg")]
    assert moments
    for key in moments:
        own, other = (torch.cat([values.flatten() for values in state[key].values()]) for state in states)
        assert (own - other).norm() < 1e-4 * own.norm()


def assert_same_run(first, second):
    def without_costs(row):
        return {key: value for key, value in row.items() if not key.startswith(("seconds", "peak_memory"))}

    ends = [load_checkpoint(run, None) for run in (first, second)]
    assert ends[0].progress == ends[1].progress
    assert same_tensors(ends[0].blocks, ends[1].blocks)
    assert same_tensors(ends[0].state, ends[1].state)
    assert {log.name for log in first.glob("*.json*")} == {log.name for log in second.glob("*.json*")}
    for log in first.glob("*.jsonl"):
        assert list(map(without_costs, rows_of(log))) == list(map(without_costs, rows_of(second / log.name)))
