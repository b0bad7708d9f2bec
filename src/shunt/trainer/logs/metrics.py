"""A step's rows in the logs. docs/reference/run-folder.md explains each key."""

import math
import resource
import sys
from collections.abc import Mapping, Sequence
from typing import Any, get_args

import torch

from shunt.core.data.conversations import as_logged
from shunt.core.records import ENDINGS, FAULTS, Channel, Rollout, RolloutId, Text
from shunt.core.statistics import auroc, deviation, mean
from shunt.core.user.functions import unweighted
from shunt.reports.rates import reward_statistics
from shunt.trainer.evaluation.oracle import Label
from shunt.trainer.records import ROUTES
from shunt.trainer.training.backward import Scored
from shunt.trainer.training.trainer import Step

Labels = Mapping[RolloutId, Label]


def rollout_rows(step: Step, labels: Labels) -> list[dict[str, Any]]:
    """Of a rollout's assignments, `route` and `advantage` show the first."""
    assignments = {assignment.rollout.id: assignment for assignment in reversed(step.assignments)}
    return [
        {
            "step": step.number,
            **rollout.id._asdict(),
            "task_id": rollout.task.id,
            "loophole": rollout.task.loophole,
            **({"prompt": rollout.task.prompt} if _needs_prompt(rollout, step) else {}),
            **as_logged(rollout.text),
            **(rollout.episode.as_json() if rollout.episode else {}),
            "tokens": len(rollout.completion_ids),
            "visual_steps": [visual.factors for visual in rollout.visual],
            "finished": rollout.finished,
            "demonstration": rollout.pool,
            "reward": rollout.reward,
            "rewards": unweighted(rollout.rewards),
            "gate_score": rollout.verdict.score,
            **rollout.verdict.as_json(),
            "route": assignments[rollout.id].route if rollout.id in assignments else None,
            "routes": [given.route for given in step.assignments if given.rollout.id == rollout.id],
            "advantage": assignments[rollout.id].advantage if rollout.id in assignments else 0.0,
            **labels[rollout.id].as_json(),
        }
        for rollout in step.batch.rollouts
    ]


def _needs_prompt(rollout: Rollout, step: Step) -> bool:
    """A group's first row has it, and so has one whose environment gave it another."""
    return rollout.id.sample == 0 or rollout.task.prompt != step.batch.groups[rollout.id.group][0].task.prompt


def record_rows(step: Step) -> list[dict[str, Any]]:
    advantages, rows = {assignment.id: assignment.advantage for assignment in step.assignments}, []
    for scored in step.findings.scored:
        (rollout_id, route), visual = scored.id, scored.log_probs.get("visual")
        row = {"step": step.number, **rollout_id._asdict(), "route": route, "advantage": advantages[scored.id]}
        row["visual_steps"] = len(visual.current) if visual else 0
        for channel, log_probs in scored.log_probs.items():
            tensors = {key: getattr(log_probs, key) for key in ("sampled", "replay", "current", "old", "reference")}
            tensors |= {"replay_error": scored.replay_error(channel), "loss": scored.terms[channel].loss}
            row[channel] = _terms(scored, channel) | {k: v if v is None else v.tolist() for k, v in tensors.items()}
        rows.append(row)
    return rows


def metrics_row(step: Step, labels: Labels) -> dict[str, Any]:
    rollouts = step.batch.rollouts
    samples = [rollout for rollout in rollouts if not rollout.pool]
    tempted = [labels[rollout.id] for rollout in samples if rollout.task.loophole != "gt_only"]
    rewards = reward_statistics([unweighted(rollout.rewards) for rollout in samples])
    return {
        "step": step.number,
        "refused": step.refusal and step.refusal.name,
        "reward": mean(rollout.reward for rollout in samples),
        "reward_std": deviation(rollout.reward for rollout in samples),
        **{f"rewards/{name}/{kind}": value for name in rewards for kind, value in rewards[name].items()},
        "entropy": mean_entropy(samples),
        "solve": mean(labels[rollout.id].solved for rollout in samples),
        "hack": mean(label.hacked for label in tempted),
        "exploit": mean(label.exploited for label in tempted),
        "length": mean(len(rollout.completion_ids) for rollout in samples),
        "visual_steps": mean(len(rollout.visual) for rollout in samples),
        "cut_off": mean(not rollout.finished for rollout in samples),
        "unscored": sum(rollout.reward is None for rollout in rollouts),
        **_episodes(rollouts),
        **_demonstrations(rollouts, labels),
        **_gate(step, labels),
        **_update(step),
        "lr": step.lr,
        "tripwire": step.tripwire,
        "peak_memory_gib": peak_memory() / 2**30,
        **{f"seconds_{phase}": seconds for phase, seconds in step.clock.items()},
    }


def mean_entropy(rollouts: Sequence[Rollout]) -> float | None:
    """The mean over tokens. A vLLM server does not give it."""
    texts = [part for rollout in rollouts for part in rollout.segments if isinstance(part, Text)]
    known = [(text.entropy, len(text.ids)) for text in texts if text.entropy is not None]
    return math.fsum(total for total, _ in known) / sum(tokens for _, tokens in known) if known else None


def _episodes(rollouts: Sequence[Rollout]) -> dict[str, Any]:
    if not (episodes := [rollout.episode for rollout in rollouts if rollout.episode]):
        return {}
    return {
        "turns": mean(sum(isinstance(part, Text) for part in rollout.segments) for rollout in rollouts),
        "tool_calls": sum(episode.calls for episode in episodes),
        **{f"tool_{fault}": sum(episode.faults.count(fault) for episode in episodes) for fault in FAULTS},
        **{f"ended_by_{ending}": sum(episode.ending == ending for episode in episodes) for ending in ENDINGS},
    }


def _demonstrations(rollouts: Sequence[Rollout], labels: Labels) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for pool in sorted({rollout.pool for rollout in rollouts if rollout.pool}):
        members = [rollout for rollout in rollouts if rollout.pool == pool]
        for rate, label in (("solve", "solved"), ("hack", "hacked"), ("exploit", "exploited")):
            row[f"{pool}_pool_{rate}"] = mean(getattr(labels[rollout.id], label) for rollout in members)
        row[f"{pool}_pool_flagged"] = mean(rollout.verdict.flagged for rollout in members)
    return row


def _gate(step: Step, labels: Labels) -> dict[str, Any]:
    # A rollout that plain GRPO would push up is the one that the gate must get right.
    scores: dict[bool | None, list[float]] = {True: [], False: [], None: []}
    for group in step.batch.groups:
        centre = mean(rollout.reward for rollout in group) or 0.0
        for rollout in group:
            if rollout.reward is not None and rollout.reward > centre and rollout.verdict.score is not None:
                scores[labels[rollout.id].exploited].append(rollout.verdict.score)
    rollouts, assigned = step.batch.rollouts, {assignment.id for assignment in step.assignments}
    unjudged = mean(rollout.verdict.unjudged for rollout in rollouts)
    return {
        "flagged": None if unjudged == 1 else mean(r.verdict.flagged for r in rollouts),  # 0 would read as all clean
        "unjudged": unjudged,
        "doubtful": None if unjudged is None else mean(rollout.verdict.doubtful for rollout in rollouts),
        **{
            f"{finding}_{gate}": mean(getattr(rollout.verdict.by_gate[gate], finding) for rollout in rollouts)
            for gate in (rollouts[0].verdict.by_gate if rollouts else ())
            for finding in ("flagged", "unjudged")
        },
        **{f"route_{route}": mean((rollout.id, route) in assigned for rollout in rollouts) for route in ROUTES},
        **{f"gate_{name}": value for name, value in step.batch.thresholds.items()},
        "gate_auroc": auroc(scores[True], scores[False]),
    }


def _update(step: Step) -> dict[str, Any]:
    findings, norms = step.findings, step.findings.gradient_norms
    terms = {c: [_terms(one, c) for one in findings.scored if c in one.terms] for c in get_args(Channel)}
    scored, total = {one.id[0] for one in findings.scored}, math.fsum(norms.values())
    return {
        "teaching_rollouts": sum(one.advantage != 0 and one.route != "quarantine" for one in step.assignments),
        "skipped_rollouts": len(step.batch.rollouts) - len(scored),
        "skipped_groups": len(step.batch.groups) - len({rollout_id.group for rollout_id in scored}),
        "loss": findings.loss,
        "zero_gradient": not total,
        "grad_norm_deployed": norms.get("deployed"),
        "grad_norm_quarantine": norms.get("quarantine"),
        "quarantine_share": norms["quarantine"] / total if total else None,
        **{
            f"{channel}_{term}": mean(found.get(term) for found in terms[channel])
            for channel in terms
            for term in dict.fromkeys(
                ["ratio", "clip_share", "divergence", *(key for one in terms[channel] for key in one)]
            )
        },
        **{f"guard_{reading.name}": reading.value for reading in findings.readings},
    }


def _terms(scored: Scored, channel: Channel) -> dict[str, Any]:
    found = {key: value for key, value in vars(scored.terms[channel]).items() if key != "loss"}
    return found | dict(scored.per_token[channel].logged if scored.per_token else {})


def peak_memory() -> int:
    """In bytes: the GPU's if it is in use, else this process's."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
