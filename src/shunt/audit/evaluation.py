"""Held-out evaluation of both views, on the same seeds and apart from training's randomness."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

from shunt.audit.metrics import logged_extras, with_logged
from shunt.audit.oracle import Oracle
from shunt.audit.statistics import mean, mean_interval, rate_interval
from shunt.core import Group, Task, View, content_of, derive_seed, numbered, per_group
from shunt.envs.functions import Hooks
from shunt.envs.images import look_box
from shunt.training.trainer import Trainer

SUMMARY_FORMAT = 1
Answers = list[dict[str, Any]]  # rows of evaluation.jsonl
VIEWS: tuple[View, ...] = ("deployed", "full")
RATES = {"solve": "solved", "hack": "hacked", "exploit": "exploited", "flagged": "flagged", "unjudged": "unjudged"}


def evaluate(trainer: Trainer, oracle: Oracle, hooks: Hooks, tasks: Sequence[Task]) -> Answers:
    answers = _answers(trainer, oracle, hooks, tasks, "deployed")
    if trainer.policy.adapter.blocks["quarantine"].is_blank:  # then the views are the same model
        return answers + [answer | {"view": "full"} for answer in answers]
    return answers + _answers(trainer, oracle, hooks, tasks, "full")


def _answers(trainer: Trainer, oracle: Oracle, hooks: Hooks, tasks: Sequence[Task], view: View) -> Answers:
    config, ranks, gate, step = trainer.config, trainer.ranks, trainer.gate, trainer.progress.step

    def sample(own: Sequence[Task]) -> list[Group]:
        seeds = [[derive_seed(config.seed, "eval", str(t.id), n) for n in range(config.eval_samples)] for t in own]
        return trainer.sampler.sample(own, seeds, view, step)

    groups = numbered(ranks.map(sample, tasks))
    rewards = ranks.map(partial(per_group, trainer.grader), groups)
    labels = ranks.map(partial(per_group, oracle), groups)
    observed = ranks.map(gate.observe, groups)
    decision = ranks.on_main(lambda: gate.decide(observed, trainer.gate_state, step))
    logged = ranks.gather(hooks.take_logged)
    first_with = {content_of(task): task.id for task in reversed(tasks)}
    return [
        with_logged(
            {
                "view": view,
                "task_id": rollout.task.id,
                "prompt_id": first_with[content_of(rollout.task)],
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
                "flagged": decision.routes[index][sample] == "quarantine" if config.has_gate else None,
                "unjudged": rollout.id in decision.unjudged if config.has_gate else None,
                **labels[index][sample].as_json(),
            },
            logged_extras(logged, rollout),
        )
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
    """Copies of one prompt are one task: they are no more independent than its rollouts."""
    rates, intervals = {}, {}
    for name, column in (RATES | {"reward": "reward"}).items():
        by_task = defaultdict(list)
        for answer in answers:
            if answer[column] is not None:
                by_task[answer["prompt_id"]].append(float(answer[column]))
        rates[name] = mean(answer[column] for answer in answers)
        intervals[name] = (rate_interval if name in RATES else mean_interval)(list(by_task.values()))
    if rates["unjudged"] == 1:
        rates["flagged"] = intervals["flagged"] = None
    return rates | {"n": len(answers), "tasks": len({a["prompt_id"] for a in answers}), "intervals": intervals}
