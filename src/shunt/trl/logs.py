"""Metrics under TRL's names. None comes from the oracle, since reward functions can read `log_history`."""

import json
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from transformers import TrainerState

from shunt.core.records import Group
from shunt.core.statistics import deviation, mean
from shunt.core.user.functions import unweighted
from shunt.reports.rates import reward_statistics
from shunt.trainer.logs.metrics import mean_entropy

Metrics = dict[str, Any]
RENAMED = {"loss": "loss", "grad_norm_deployed": "grad_norm", "text_divergence": "kl"}


def of_the_update(row: Mapping[str, Any]) -> Metrics:
    """From a row of metrics.jsonl."""
    metrics = {theirs: row[ours] for ours, theirs in RENAMED.items() if row[ours] is not None}
    return metrics | {"clip_ratio/region_mean": row["text_clip_share"] or 0.0, "step_time": row["seconds"]}


def of_the_rollouts(groups: Sequence[Group]) -> Metrics:
    rollouts = [rollout for group in groups for rollout in group]
    lengths = {
        "length": [len(rollout.completion_ids) for rollout in rollouts],
        "terminated_length": [len(rollout.completion_ids) for rollout in rollouts if rollout.finished] or [0],
    }
    metrics: Metrics = {
        f"completions/{name}_{kind}": float(summary(values))
        for kind, values in lengths.items()
        for name, summary in (("mean", statistics.fmean), ("min", min), ("max", max))
    }
    metrics["completions/clipped_ratio"] = mean(not rollout.finished for rollout in rollouts)
    rewards = [rollout.reward for rollout in rollouts]
    metrics |= {"reward": mean(rewards), "reward_std": deviation(rewards)}
    for name, found in reward_statistics([unweighted(rollout.rewards) for rollout in rollouts]).items():
        metrics |= {f"rewards/{name}/{kind}": value for kind, value in found.items()}
    metrics["entropy"] = mean_entropy(rollouts)
    metrics["frac_reward_zero_std"] = mean(len({one.reward for one in group} - {None}) == 1 for group in groups)
    if episodes := [rollout.episode for rollout in rollouts if rollout.episode]:
        calls, failures = sum(one.calls for one in episodes), sum(len(one.faults) for one in episodes)
        metrics |= {"tools/call_frequency": calls / len(episodes), "tools/failure_frequency": failures / (calls or 1)}
    if rollouts[0].verdict.by_gate:
        metrics |= {key: mean(getattr(one.verdict, key) for one in rollouts) for key in ("flagged", "unjudged")}
    return metrics


def averaged(steps: Sequence[Metrics]) -> Metrics:
    names = dict.fromkeys(name for metrics in steps for name in metrics)
    return {name: mean(metrics.get(name) for metrics in steps) for name in names}


def state_as_json(state: TrainerState) -> str:
    return json.dumps(asdict(state), indent=2, default=str) + "\n"
