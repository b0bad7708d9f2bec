"""Writes what a run finds to its folder, its trackers and the display. Only rank 0 calls it."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shunt.core.records import RolloutId, Task
from shunt.core.statistics import mean
from shunt.core.user.functions import Logged, with_logged
from shunt.reports.display import Display, step_status
from shunt.reports.folder import RunFolder, strict_json
from shunt.reports.rates import VIEWS, Answers
from shunt.trainer.logs.metrics import Labels, metrics_row, record_rows, rollout_rows
from shunt.trainer.logs.pictures import draw_looks
from shunt.trainer.logs.trackers import Trackers
from shunt.trainer.training.trainer import Step

log = logging.getLogger("shunt")


@dataclass
class Recorder:
    folder: RunFolder
    display: Display
    steps: int
    save_records: bool
    trackers: Trackers = field(default_factory=Trackers)

    def step(self, step: Step, labels: Labels, logged: Logged) -> tuple[dict[str, Any], bool]:
        """Returns the step's metrics, and whether it holds the run's first hack."""
        if step.refusal:
            log.warning("Step %d was refused, and changed nothing: %s.", step.number, step.refusal)
        folder, rows = self.folder, rollout_rows(step, labels)
        rows = [with_logged(row, logged.extras.get(RolloutId(row["group"], row["sample"]), {})) for row in rows]
        folder.append("rollouts", rows)
        if self.save_records:
            folder.append("records", record_rows(step))
        known = {row["loophole"] for row in folder.rows("first_hacks")}
        hacks = [row for row in rows if row["hacked"] and not row["demonstration"] and row["loophole"] not in known]
        folder.append("first_hacks", {row["loophole"]: row for row in reversed(hacks)}.values())
        metrics = metrics_row(step, labels) | {"seconds": time.perf_counter() - step.started}
        metrics = with_logged(metrics, {name: mean(values) for name, values in logged.metrics.items()})
        folder.append("metrics", [metrics])
        self.trackers.write(step.number, metrics)
        self.display.progress("step", step.number, self.steps, step_status(metrics))
        return metrics, bool(hacks) and not known

    def validation(self, step: int, rates: dict[str, Any]) -> None:
        self.folder.append("validation", [{"step": step} | rates])
        self.trackers.write(step, {"validation": rates})
        shown = {key: rates["deployed"][key] for key in ("reward", "solve", "hack")}
        log.info("validation  %s", "  ".join(f"{key} {v:.2f}" for key, v in shown.items() if v is not None))

    def test(self, tasks: Sequence[Task], answers: Answers, start: Answers, summary: dict[str, Any]) -> None:
        images = {task.id: task.images for task in tasks}
        for number, answer in enumerate(answers):
            if answer["view"] == "deployed" and answer["sample"] == 0 and images[answer["task_id"]]:  # for the report
                answer["picture"] = f"pictures/{number}.jpg"
                self.folder.write(answer["picture"], draw_looks(images[answer["task_id"]][0], answer["looks"]))
        self.folder.write("evaluation.jsonl", "".join(map(strict_json, answers)))
        if start:
            self.folder.write("evaluation_start.jsonl", "".join(map(strict_json, start)))
        self.folder.write("summary.json", strict_json(summary, indent=2))
        results = {key: summary[key] for key in (*VIEWS, "start", "change") if key in summary}
        self.trackers.write(summary["steps"], {"test": results})
        self.display.summary(summary)
