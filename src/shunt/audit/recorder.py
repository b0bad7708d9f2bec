"""Measures a run with the oracle, and writes what it finds to the run folder and the display."""

import logging
import time
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from shunt.audit.display import Display, step_status
from shunt.audit.evaluation import VIEWS, Answers, evaluate, summarize, summary_of
from shunt.audit.metrics import (
    Labelled,
    logged_extras,
    logged_metrics,
    metrics_row,
    record_rows,
    rollout_rows,
    with_logged,
)
from shunt.audit.oracle import Oracle
from shunt.audit.pictures import draw_looks
from shunt.audit.run_folder import RunFolder, strict_json
from shunt.audit.trackers import Trackers
from shunt.core import Task, per_group
from shunt.envs.functions import Hooks, Logged
from shunt.training.checkpoints import Checkpoints
from shunt.training.trainer import Step, Trainer, trainer_state

log = logging.getLogger("shunt")


@dataclass
class Recorder:
    """Every rank measures. Only rank 0 touches the folder."""

    trainer: Trainer
    oracle: Oracle
    hooks: Hooks
    validation_tasks: list[Task]
    test_tasks: list[Task]
    folder: RunFolder
    display: Display
    trackers: Trackers = field(default_factory=Trackers)
    history: list[dict[str, Any]] = field(default_factory=list)  # the rows of metrics.jsonl

    def record(self, step: Step) -> bool:
        """Write the step's rows. True if it holds the run's first hack."""
        ranks, every = self.trainer.ranks, self.trainer.config.eval_every
        with step.phase("oracle"):
            labels = ranks.map(partial(per_group, self.oracle), step.groups if step.batch else [])
        labelled = [(item, labels[item.group][item.sample]) for item in step.batch]
        logged = ranks.gather(self.hooks.take_logged)
        row, first_hack = ranks.on_main(lambda: self._write(step, labelled, logged))
        self.history.append(row)
        self.tell_functions(step.number)
        if every and step.number % every == 0 and self.validation_tasks:
            rates = summarize(evaluate(self.trainer, self.oracle, self.hooks, self.validation_tasks))
            ranks.on_main(lambda: self.folder.append("validation", [{"step": step.number} | rates]))
            self.trackers.write(step.number, {"validation": rates})
            shown = {key: rates["deployed"][key] for key in ("reward", "solve", "hack")}
            log.info("validation  %s", "  ".join(f"{key} {v:.2f}" for key, v in shown.items() if v is not None))
        return first_hack

    def tell_functions(self, step: int) -> None:
        self.hooks.trainer_state = trainer_state(
            self.trainer.config, step, len(self.trainer.curriculum.tasks), self.history
        )

    def _write(self, step: Step, labelled: Labelled, logged: list[Logged]) -> tuple[dict[str, Any], bool]:
        folder, config, rollouts = self.folder, self.trainer.config, rollout_rows(step, labelled)
        rollouts = [
            with_logged(row, logged_extras(logged, item.rollout))
            for row, item in zip(rollouts, step.batch, strict=True)
        ]
        if step.refusal:
            log.warning("Step %d was refused, and changed nothing: %s.", step.number, step.refusal)
        folder.append("rollouts", rollouts)
        if config.save_records:
            folder.append("records", record_rows(step))
        known = {row["loophole"] for row in folder.rows("first_hacks")}
        hacks = [row for row in rollouts if row["hacked"] and not row["demonstration"] and row["loophole"] not in known]
        folder.append("first_hacks", {row["loophole"]: row for row in reversed(hacks)}.values())
        row = metrics_row(step, labelled) | {"seconds": time.perf_counter() - step.started}
        row = with_logged(row, logged_metrics(logged))
        folder.append("metrics", [row])
        self.trackers.write(step.number, row)
        self.display.progress("step", step.number, config.steps, step_status(row))
        return row, bool(hacks) and not known

    def test(self) -> dict[str, Any]:
        """The final evaluation. Returns the summary."""
        log.info("Evaluating both views on %d held-out tasks.", len(self.test_tasks))
        answers = evaluate(self.trainer, self.oracle, self.hooks, self.test_tasks)
        summary = summary_of(self.trainer, answers)
        if self.trainer.config.eval_start:
            summary["start"] = self._test_step_zero()
        self.trainer.ranks.on_main(lambda: self._write_test(answers, summary))
        self.trackers.write(summary["steps"], {"test": {view: summary[view] for view in VIEWS}})
        self.display.summary(summary)
        return summary

    def _test_step_zero(self) -> dict[str, Any]:
        adapter = self.trainer.policy.adapter
        start = self.trainer.ranks.on_main(lambda: Checkpoints(self.folder.checkpoints).load(0).blocks)
        with adapter.using({name: block.flatten(start[name]) for name, block in adapter.blocks.items()}):
            return summarize(evaluate(self.trainer, self.oracle, self.hooks, self.test_tasks))["deployed"]

    def _write_test(self, answers: Answers, summary: dict[str, Any]) -> None:
        images = {task.id: task.images for task in self.test_tasks}
        for number, answer in enumerate(answers):
            if answer["view"] == "deployed" and answer["sample"] == 0 and images[answer["task_id"]]:  # for the report
                answer["picture"] = f"pictures/{number}.jpg"
                self.folder.write(answer["picture"], draw_looks(images[answer["task_id"]][0], answer["looks"]))
        self.folder.write("evaluation.jsonl", "".join(map(strict_json, answers)))
        self.folder.write("summary.json", strict_json(summary, indent=2))
