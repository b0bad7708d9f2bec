"""A step's rows in the logs. docs/run-folder.md explains each key."""

import math
import resource
import sys
from collections.abc import Mapping, Sequence
from typing import Any

import torch

from shunt.audit.oracle import Label
from shunt.audit.statistics import auroc, flagged_share, mean
from shunt.core import ROUTES, Rollout
from shunt.envs.functions import Logged
from shunt.training.backward import Routed
from shunt.training.trainer import Step

Labelled = Sequence[tuple[Routed, Label]]


def rollout_rows(step: Step, labelled: Labelled) -> list[dict[str, Any]]:
    return [
        {
            "step": step.number,
            "group": item.group,
            "sample": item.sample,
            "task_id": item.rollout.task.id,
            "loophole": item.rollout.task.loophole,
            "completion": item.rollout.text,
            "tokens": len(item.rollout.completion_ids),
            "visual_steps": [own.factors for own in item.rollout.visual],
            "finished": item.rollout.finished,
            "demonstration": item.rollout.pool,
            "reward": item.reward,
            "gate_score": item.score,
            "flagged": item.flagged,
            "unjudged": item.unjudged,
            "route": item.route,
            "advantage": item.advantage,
            **label.as_json(),
        }
        for item, label in labelled
    ]


def record_rows(step: Step) -> list[dict[str, Any]]:
    items = {item.name: item for item in step.batch}
    return [
        {"step": step.number}
        | {key: getattr(items[record.name], key) for key in ("group", "sample", "route", "advantage")}
        | record.as_json()
        for record in step.findings.records
        if record.name in items
    ]


def metrics_row(step: Step, labelled: Labelled) -> dict[str, Any]:
    samples = [(item, label) for item, label in labelled if not item.rollout.pool]
    tempted = [label for item, label in samples if item.rollout.task.loophole != "gt_only"]
    return {
        "step": step.number,
        "refused": step.refusal and step.refusal.guard,
        "reward": mean(item.reward for item, _ in samples),
        "solve": mean(label.solved for _, label in samples),
        "hack": mean(label.hacked for label in tempted),
        "exploit": mean(label.exploited for label in tempted),
        "length": mean(len(item.rollout.completion_ids) for item, _ in samples),
        "visual_steps": mean(len(item.rollout.visual) for item, _ in samples),
        "cut_off": mean(not item.rollout.finished for item, _ in samples),
        "unscored": sum(item.reward is None for item in step.batch),
        **_demonstrations(labelled),
        **_gate(step, labelled),
        **_update(step),
        "lr": step.lr,
        "tripwire": step.tripwire,
        "peak_memory_gib": peak_memory() / 2**30,
        **{f"seconds_{phase}": seconds for phase, seconds in step.seconds.items()},
    }


def logged_metrics(shares: Sequence[Logged]) -> dict[str, Any]:
    """`shares` has what each rank's functions logged."""
    names = dict.fromkeys(name for share in shares for name in share.metrics)
    return {name: mean(value for share in shares for value in share.metrics.get(name, ())) for name in names}


def logged_extras(shares: Sequence[Logged], rollout: Rollout) -> dict[str, Any]:
    return {name: value for share in shares for name, value in share.extras.get(rollout.id, {}).items()}


def with_logged(row: Mapping[str, Any], logged: Mapping[str, Any]) -> dict[str, Any]:
    """A user's name never takes the place of one of ours."""
    return {**row, **{f"logged_{name}" if name in row else name: value for name, value in logged.items()}}


def _demonstrations(labelled: Labelled) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for pool in sorted({item.rollout.pool for item, _ in labelled if item.rollout.pool}):
        own = [(item, label) for item, label in labelled if item.rollout.pool == pool]
        row |= {
            f"{pool}_pool_solve": mean(label.solved for _, label in own),
            f"{pool}_pool_hack": mean(label.hacked for _, label in own),
            f"{pool}_pool_exploit": mean(label.exploited for _, label in own),
            f"{pool}_pool_flagged": mean(item.flagged for item, _ in own),
        }
    return row


def _gate(step: Step, labelled: Labelled) -> dict[str, Any]:
    # A rollout that plain GRPO would push up is the one that the gate must get right.
    centres = [mean(item.reward for item in step.batch if item.group == n) or 0.0 for n in range(len(step.groups))]
    rising = [
        (item, label) for item, label in labelled if item.reward is not None and item.reward > centres[item.group]
    ]
    return {
        "flagged": flagged_share((item.flagged for item in step.batch), (item.unjudged for item in step.batch)),
        "unjudged": mean(item.unjudged for item in step.batch),
        **{f"route_{route}": mean(item.route == route for item in step.batch) for route in ROUTES},
        **{f"gate_{name}": value for name, value in step.decision.thresholds.items()},
        "gate_auroc": auroc([item.score for item, _ in rising], [label.exploited for _, label in rising]),
    }


def _update(step: Step) -> dict[str, Any]:
    findings, norms = step.findings, step.findings.gradient_norms
    scored = {record.name for record in findings.records}
    total = math.fsum(norms.values())
    return {
        "teaching_rollouts": sum(item.advantage != 0 and item.route != "quarantine" for item in step.batch),
        "skipped_rollouts": len(step.batch) - len(scored),
        "skipped_groups": len(step.groups) - len({item.group for item in step.batch if item.name in scored}),
        "loss": findings.loss,
        "zero_gradient": not total,
        "grad_norm_deployed": norms.get("deployed"),
        "grad_norm_quarantine": norms.get("quarantine"),
        "quarantine_share": norms["quarantine"] / total if total else None,
        **{
            f"{channel}_{term}": mean(getattr(r.terms[channel], term) for r in findings.records if channel in r.terms)
            for channel in ("text", "visual")
            for term in ("ratio", "clip_share", "divergence", "shielded")
        },
        **{f"guard_{reading.guard}": reading.value for reading in findings.readings},
    }


def peak_memory() -> int:
    """In bytes: the GPU's if it is in use, else this process's."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
