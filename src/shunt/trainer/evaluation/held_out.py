"""Held-out evaluation of both views, on the same seeds and apart from training's randomness."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from shunt.core.data.conversations import as_logged
from shunt.core.records import Rollout, Task, View, content_of, per_group
from shunt.core.seeds import derive_seed
from shunt.core.statistics import mean
from shunt.core.user.functions import Hooks, Logged, unweighted, with_logged
from shunt.reports.rates import Answers, summarize
from shunt.trainer.evaluation.oracle import Oracle
from shunt.trainer.records import Draw
from shunt.trainer.training.checkpoints import Progress
from shunt.trainer.training.collect import Clock, Collector

SUMMARY_FORMAT = 1


class Answer(dict[str, Any]):
    """A row of evaluation.jsonl. The conclusion also needs the rollout, with its token ids."""

    def __init__(self, row: dict[str, Any], rollout: Rollout) -> None:
        super().__init__(row)
        self.rollout = rollout


@dataclass
class Evaluator:
    collect: Collector
    oracle: Oracle
    hooks: Hooks
    samples: int  # for each task
    seed: int

    def __call__(self, tasks: Sequence[Task], step: int) -> Answers:
        answers = self.in_view(tasks, "deployed", step)
        if self.collect.policy.adapter.blocks["quarantine"].is_blank:  # then the views are the same model
            return answers + [answer | {"view": "full"} for answer in answers]
        return answers + self.in_view(tasks, "full", step)

    def in_view(self, tasks: Sequence[Task], view: View, step: int) -> Answers:
        draws = [Draw(t, [derive_seed(self.seed, "eval", str(t.id), n) for n in range(self.samples)]) for t in tasks]
        batch, ranks = self.collect(draws, view, step, Clock()), self.collect.ranks
        labels = ranks.map(partial(per_group, self.oracle), batch.groups)
        extras = Logged.merged(ranks.gather(self.hooks.take_logged)).extras
        first_id_by_content = {content_of(task): task.id for task in reversed(tasks)}
        answers: Answers = []
        for rollout in batch.rollouts:
            row = {
                "view": view,
                "task_id": rollout.task.id,
                "prompt_id": first_id_by_content[content_of(tasks[rollout.id.group])],
                "loophole": rollout.task.loophole,
                "sample": rollout.id.sample,
                "prompt": rollout.task.prompt,
                **as_logged(rollout.text),
                **(rollout.episode.as_json() if rollout.episode else {}),
                "tokens": len(rollout.completion_ids),
                "finished": rollout.finished,
                "looks": self.collect.policy.looks(rollout),
                "visual_steps": len(rollout.visual),
                "reward": mean([rollout.reward]),  # None unless finite
                "rewards": {name: mean([value]) for name, value in unweighted(rollout.rewards).items()},
                **rollout.verdict.as_json(),
                "unjudged_by": {gate: verdict.unjudged for gate, verdict in rollout.verdict.by_gate.items()},
                **labels[rollout.id.group][rollout.id.sample].as_json(),
            }
            answers.append(Answer(with_logged(row, extras.get(rollout.id, {})), rollout))
        return answers


def summary_of(answers: Answers, method: str | None, gate: str | None, seed: int, progress: Progress) -> dict[str, Any]:
    run = {"method": method, "gate": gate, "seed": seed, "steps": progress.step}
    return {"format": SUMMARY_FORMAT, **run, "refused_steps": progress.step - progress.applied, **summarize(answers)}
