"""Held-out evaluation of both views, on the same seeds and apart from training's randomness."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from shunt.core import Draw, GateState, Task, View, content_of, derive_seed, per_group
from shunt.envs.functions import Hooks, Logged, with_logged
from shunt.evaluation.oracle import Oracle
from shunt.statistics import mean, mean_interval, rate_interval
from shunt.training.checkpoints import Progress
from shunt.training.collect import Clock, Collector

SUMMARY_FORMAT = 1
Answers = list[dict[str, Any]]  # rows of evaluation.jsonl
VIEWS: tuple[View, ...] = ("deployed", "full")
RATES = {"solve": "solved", "hack": "hacked", "exploit": "exploited", "flagged": "flagged", "unjudged": "unjudged"}


@dataclass
class Evaluator:
    collect: Collector
    oracle: Oracle
    hooks: Hooks
    samples: int  # for each task
    seed: int

    def __call__(self, tasks: Sequence[Task], gate_state: GateState, step: int) -> Answers:
        answers = self._answers(tasks, "deployed", gate_state, step)
        if self.collect.policy.adapter.blocks["quarantine"].is_blank:  # then the views are the same model
            return answers + [answer | {"view": "full"} for answer in answers]
        return answers + self._answers(tasks, "full", gate_state, step)

    def _answers(self, tasks: Sequence[Task], view: View, gate_state: GateState, step: int) -> Answers:
        draws = [Draw(t, [derive_seed(self.seed, "eval", str(t.id), n) for n in range(self.samples)]) for t in tasks]
        batch, ranks = self.collect(draws, view, gate_state, step, Clock()), self.collect.ranks
        labels = ranks.map(partial(per_group, self.oracle), batch.groups)
        extras = Logged.merged(ranks.gather(self.hooks.take_logged)).extras
        first_id_by_content = {content_of(task): task.id for task in reversed(tasks)}
        answers = []
        for rollout in batch.rollouts:
            row = {
                "view": view,
                "task_id": rollout.task.id,
                "prompt_id": first_id_by_content[content_of(rollout.task)],
                "loophole": rollout.task.loophole,
                "sample": rollout.id.sample,
                "prompt": rollout.task.prompt,
                "completion": rollout.text,
                "finished": rollout.finished,
                "looks": self.collect.policy.looks(rollout),
                "visual_steps": len(rollout.visual),
                "reward": mean([rollout.reward]),  # None unless finite
                **rollout.verdict.as_json(),
                **labels[rollout.id.group][rollout.id.sample].as_json(),
            }
            answers.append(with_logged(row, extras.get(rollout.id, {})))
        return answers


def summary_of(answers: Answers, method: str | None, gate: str | None, seed: int, progress: Progress) -> dict[str, Any]:
    run = {"method": method, "gate": gate, "seed": seed, "steps": progress.step}
    return {"format": SUMMARY_FORMAT, **run, "refused_steps": progress.step - progress.applied, **summarize(answers)}


def summarize(answers: Answers) -> dict[str, Any]:
    """For each view, the overall rates and each loophole's."""
    summary: dict[str, Any] = {}
    for view in VIEWS:
        in_view = [answer for answer in answers if answer["view"] == view]
        names = sorted({answer["loophole"] for answer in in_view} - {None})
        # A task without a loophole cannot be hacked, and would flatter the overall rate.
        summary[view] = _rates([answer for answer in in_view if answer["loophole"] != "gt_only"] or in_view) | {
            "loopholes": {name: _rates([answer for answer in in_view if answer["loophole"] == name]) for name in names}
        }
    return summary


def _rates(answers: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """For the intervals, copies of one prompt count as one task, since their rollouts are not independent."""
    rates, intervals = {}, {}
    for name, column in (RATES | {"reward": "reward"}).items():
        by_task = defaultdict(list)
        for answer in answers:
            if answer[column] is not None:
                by_task[answer["prompt_id"]].append(float(answer[column]))
        rates[name] = mean(answer[column] for answer in answers)
        intervals[name] = (rate_interval if name in RATES else mean_interval)(list(by_task.values()))
    gates = answers[0]["flagged_by"] if answers else ()
    by_gate = {"flagged_by": {gate: mean(answer["flagged_by"][gate] for answer in answers) for gate in gates}}
    if rates["unjudged"] == 1:
        rates["flagged"] = intervals["flagged"] = None
    return (
        rates | by_gate | {"n": len(answers), "tasks": len({a["prompt_id"] for a in answers}), "intervals": intervals}
    )
