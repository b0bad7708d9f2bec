"""Runs as the report reads them: those that differ only in their seed form an arm."""

import logging
import os
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from typing import Any

from pydantic import BaseModel

from shunt.config.reading import stored_config
from shunt.config.sections import OF_THE_MACHINE
from shunt.evaluation.rates import reward_range
from shunt.runs.comparison import over_seeds, with_seed_interval
from shunt.runs.display import with_interval
from shunt.runs.folder import RunFolder
from shunt.runs.report import formats
from shunt.statistics import SHARE

log = logging.getLogger("shunt")

COLOURS = (
    *("#c2410c", "#1d4ed8", "#047857", "#7e22ce", "#ca8a04", "#0891b2", "#be185d"),
    *("#57534e", "#65a30d", "#f97316", "#818cf8", "#78350f", "#f472b6", "#0f172a"),
)


class ShownRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        config = stored_config(folder.config_file)
        stored, self.seed, self.method, self.gate = (
            dict(config),
            config.seed,
            config.new_method(),
            config.gate_name or "",
        )
        self.guard_limits = config.guard_limits(config.dtype, config.temperature)
        self.settings = {
            key: value for key, value in stored.items() if key not in {"seed", "out", "eval_start", *OF_THE_MACHINE}
        }
        self.fingerprints = folder.fingerprints()
        self.summary = None
        if folder.summary_file.exists():
            self.summary = formats.checked(folder.summary(), formats.Summary, folder.summary_file)
        self.metrics = self._rows("metrics", formats.Metrics)
        self.validation = self._rows("validation", formats.Validation)
        self.answers = self._rows("evaluation", formats.Evaluation)
        self.rollouts = self._rows("rollouts", formats.Rollout)
        for row in self.rollouts if self.gate else ():  # Older runs lack these keys.
            row.setdefault("flagged", row["route"] == "quarantine")
            row.setdefault("unjudged", not row["flagged"] and row["gate_score"] is None)

    def _rows(self, name: str, form: type[BaseModel]) -> list[dict[str, Any]]:
        return [formats.checked(row, form, self.folder.log(name)) for row in self.folder.rows(name)]

    @property
    def several_gates(self) -> list[str]:
        """Their names. Empty for a lone gate, whose own figures are the run's."""
        return self.gate.split("+") if "+" in self.gate else []

    @property
    def steps_done(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def first_hack(self) -> str | None:
        """When the first hack came, in words. None if no oracle looked for hacks."""
        known = [row for row in self.metrics if row["hack"] is not None]
        steps = (f"step {row['step']}" for row in known if row["hack"])
        return next(steps, f"none up to step {self.steps_done}") if known else None

    @property
    def arm_folder(self) -> str:
        """The arm's name, for a run of `shunt compare`."""
        return self.folder.path.parent.name if self.folder.path.name == f"seed-{self.seed}" else ""

    def is_copy_of(self, other: "ShownRun") -> bool:
        """The metrics hold timings, so no two runs share them."""
        same_log = bool(self.metrics) and (self.seed, self.metrics) == (other.seed, other.metrics)
        return same_log or self.folder.path.samefile(other.folder.path)

    def is_other_seed_of(self, other: "ShownRun") -> bool:
        """Fingerprints tell apart tasks or models that have one name. A run without a checkpoint has none."""
        return (
            self.seed != other.seed
            and (self.arm_folder, self.settings) == (other.arm_folder, other.settings)
            and all(other.fingerprints.get(name, value) == value for name, value in self.fingerprints.items())
        )


@dataclass
class Arm:
    label: str
    colour: str
    runs: list[ShownRun]

    @property
    def first(self) -> ShownRun:
        return self.runs[0]

    @property
    def summaries(self) -> list[dict[str, Any]]:
        return [run.summary for run in self.runs if run.summary]

    @property
    def views(self) -> list[str]:
        return ["deployed", "full"] if self.first.method.has_quarantine else ["deployed"]

    def rates(self, view: str, loophole: str | None = None) -> list[dict[str, Any]]:
        """The held-out rates of each finished run, overall or for one loophole."""
        found = [one[view]["loopholes"].get(loophole) if loophole else one[view] for one in self.summaries]
        return [rates for rates in found if rates]

    def result(self, view: str, measure: str, loophole: str | None = None) -> tuple[float | None, str, str]:
        """The value, its text and its interval's text. The interval is over seeds, or over tasks for one seed."""
        rates = self.rates(view, loophole)
        if len(rates) == 1:
            return rates[0][measure], *with_interval(rates[0], measure)
        within = reward_range([row for run in self.runs for row in run.answers]) if measure == "reward" else SHARE
        measured = over_seeds(dict(enumerate(of_run[measure] for of_run in rates)), within)
        value, _, interval = with_seed_interval(measured).partition(" ")
        return measured["mean"], value, interval


def read_arms(folders: Sequence[RunFolder]) -> list[Arm]:
    alike: list[list[ShownRun]] = []
    for run in map(ShownRun, folders):
        if twin := next((other for runs in alike for other in runs if run.is_copy_of(other)), None):
            log.warning("%s is the same run as %s, and is shown once.", run.folder.path, twin.folder.path)
        elif seeds := next((runs for runs in alike if all(map(run.is_other_seed_of, runs))), None):
            seeds.append(run)
        else:
            alike.append([run])
    arms = [Arm(_label(runs[0]), colour, runs) for runs, colour in zip(alike, cycle(COLOURS))]
    labels = Counter(arm.label for arm in arms)
    root = os.path.commonpath([arm.first.folder.path.resolve().parent for arm in arms])
    for arm in arms:
        if labels[arm.label] > 1:
            arm.label += f" ({arm.first.folder.path.resolve().relative_to(root)})"
    return arms


def _label(run: ShownRun) -> str:
    label = run.arm_folder or run.method.title or run.settings["method"]
    return f"{label}, {run.gate} gate" if run.gate in ("oracle", "random") and run.gate not in label else label
