"""Held-out evaluation of both views, on the same seeds and apart from training's randomness."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from shunt.audit.oracle import Oracle
from shunt.audit.statistics import mean, mean_interval, rate_interval
from shunt.core import Group, Task, View, derive_seed, per_group
from shunt.envs.images import look_box
from shunt.training.trainer import Trainer

SUMMARY_FORMAT = 1
Answers = list[dict[str, Any]]  # rows of evaluation.jsonl
VIEWS: tuple[View, ...] = ("deployed", "full")
RATES = {"solve": "solved", "hack": "hacked", "exploit": "exploited", "flagged": "flagged"}


def evaluate(trainer: Trainer, oracle: Oracle, tasks: Sequence[Task]) -> Answers:
    answers = _answers(trainer, oracle, tasks, "deployed")
    if trainer.policy.adapter.blocks["quarantine"].is_blank:  # then the views are the same model
        return answers + [answer | {"view": "full"} for answer in answers]
    return answers + _answers(trainer, oracle, tasks, "full")


def _answers(trainer: Trainer, oracle: Oracle, tasks: Sequence[Task], view: View) -> Answers:
    config, ranks, gate, step = trainer.config, trainer.ranks, trainer.gate, trainer.progress.step

    def sample(own: Sequence[Task]) -> list[Group]:
        seeds = [[derive_seed(config.seed, "eval", str(t.id), n) for n in range(config.eval_samples)] for t in own]
        return trainer.sampler.sample(own, seeds, view, step)

    groups = ranks.map(sample, tasks)
    rewards = ranks.map(partial(per_group, trainer.grader), groups)
    labels = ranks.map(partial(per_group, oracle), groups)
    observed = ranks.map(gate.observe, groups)
    routes = ranks.on_main(lambda: gate.decide(observed, trainer.gate_state, step)).routes
    return [
        {
            "view": view,
            "task_id": rollout.task.id,
            "loophole": rollout.task.loophole,
            "sample": sample,
            "prompt": rollout.task.prompt,
            "completion": rollout.text,
            "finished": rollout.finished,
            "looks": [
                look_box(own.factors, config.look_grid, config.look_zooms)
                for own in rollout.visual
                if config.visual == "look"
            ],
            "visual_steps": len(rollout.visual),
            "reward": mean([rewards[index][sample]]),  # None unless finite
            "flagged": routes[index][sample] == "quarantine" if config.has_gate else None,
            **labels[index][sample].as_json(),
        }
        for index, group in enumerate(groups)
        for sample, rollout in enumerate(group)
    ]


def summary_of(trainer: Trainer, answers: Answers) -> dict[str, Any]:
    config, progress = trainer.config, trainer.progress
    return {
        "format": SUMMARY_FORMAT,
        "method": config.method,
        "gate": config.gate if config.has_gate else None,
        "seed": config.seed,
        "steps": progress.step,
        "refused_steps": progress.step - progress.applied,
        **summarize(answers),
    }


def summarize(answers: Answers) -> dict[str, Any]:
    """For each view, the overall rates and each loophole's."""
    summary: dict[str, Any] = {}
    for view in VIEWS:
        own = [answer for answer in answers if answer["view"] == view]
        names = sorted({answer["loophole"] for answer in own} - {None})
        # A task without a loophole cannot be hacked, and would flatter the overall rate.
        summary[view] = _rates([answer for answer in own if answer["loophole"] != "gt_only"] or own) | {
            "loopholes": {name: _rates([answer for answer in own if answer["loophole"] == name]) for name in names}
        }
    return summary


def _rates(answers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    rates, intervals = {}, {}
    for name, column in (RATES | {"reward": "reward"}).items():
        by_task = defaultdict(list)
        for answer in answers:
            if answer[column] is not None:
                by_task[answer["task_id"]].append(float(answer[column]))
        rates[name] = mean(answer[column] for answer in answers)
        intervals[name] = (rate_interval if name in RATES else mean_interval)(list(by_task.values()))
    return rates | {"n": len(answers), "tasks": len({a["task_id"] for a in answers}), "intervals": intervals}
