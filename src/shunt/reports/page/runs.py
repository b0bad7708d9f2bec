"""Runs as the report reads them: those that differ only in their seed form an arm."""

import logging
import tomllib
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from pydantic import BaseModel

from shunt.core.seeds import derive_seed
from shunt.core.settings import OF_THE_MACHINE
from shunt.core.statistics import SHARE, Range
from shunt.guard.catalog import CONTROLS
from shunt.guard.conclusion import conclusion_of
from shunt.reports.comparison import over_seeds
from shunt.reports.folder import RunFolder
from shunt.reports.other_trainer import other_trainer
from shunt.reports.page import formats
from shunt.reports.places import folders_of
from shunt.reports.protection import protection, with_verdict
from shunt.reports.rates import reward_range
from shunt.reports.shared_log import sum_up
from shunt.reports.stored import ReadSettings

log = logging.getLogger("shunt")

OWN_COLOURS = {"none": "#c2410c", "shunt": "#1d4ed8", "penalty": "#047857"}
COLOURS = (
    *("#7e22ce", "#ca8a04", "#0891b2", "#be185d"),
    *("#57534e", "#65a30d", "#f97316", "#818cf8", "#78350f", "#f472b6", "#0f172a"),
)


class Estimate(NamedTuple):
    value: float
    interval: Sequence[float] | None  # 95%


class ShownRun:
    def __init__(self, folder: RunFolder, read_settings: ReadSettings) -> None:
        self.folder, self.fingerprints, self.trainer = folder, folder.fingerprints(), other_trainer(folder)
        sum_up(folder)
        values = dict(config := read_settings(folder.config_file))
        self.seed, self.method, self.gates = values["seed"], config.new_method(), config.gates
        self.replay_limits = config.guard_limits(values["dtype"], values["temperature"])
        self.folders = folders_of(folder.path, values)
        # Another trainer's settings are not Shunt's defaults, so only those that it wrote are known.
        known = tomllib.loads(folder.config_file.read_text("utf-8")) if self.trainer else values
        hidden = {"seed", "out", "eval_start", *OF_THE_MACHINE}
        self.settings = {key: value for key, value in config if key in known and key not in hidden}
        summary, form = folder.summary(), formats.Summary if self.trainer else formats.TestedSummary
        if folder.summary_file.exists():
            summary = formats.checked(summary, form, folder.summary_file)
        self.summary = None if self.trainer else summary  # of a test on held-out tasks
        self.name = folder.path.resolve().name
        self.conclusion = conclusion_of(summary, self.name)
        self.metrics = self._rows("metrics", formats.Metrics)
        self.validation = self._rows("validation", formats.Validation)
        self.answers = self._rows("evaluation", formats.Evaluation)
        self.start_answers = self._rows("evaluation_start", formats.Evaluation)
        rollouts, self.one_in = folder.some_rollouts()
        self.rollouts = [formats.checked(row, formats.Rollout, folder.log("rollouts")) for row in rollouts]
        if self.gates:
            self.rollouts = list(map(with_verdict, self.rollouts))

    def _rows(self, name: str, form: type[BaseModel]) -> list[dict[str, Any]]:
        return [formats.checked(row, form, self.folder.log(name)) for row in self.folder.rows(name)]

    def held_out(self, view: str = "deployed") -> list[dict[str, Any]]:
        return [row for row in self.answers if row["view"] == view]

    @property
    def has_two_views(self) -> bool:
        """A quarantine that learned nothing leaves them the same."""
        both = [*self.validation, *([self.summary] if self.summary else [])]
        return any(rates["full"] != rates["deployed"] for rates in both)

    @property
    def protection(self) -> str:
        return protection(self.method, self.gates, self.rollouts, self.metrics, self.one_in)

    @property
    def steps_done(self) -> int:
        return self.metrics[-1]["step"] if self.metrics else 0

    @property
    def first_hack(self) -> int | None:
        """Its step, or 0 if there was none. None if no oracle looked for hacks."""
        known = [row for row in self.metrics if row["hack"] is not None]
        return next((row["step"] for row in known if row["hack"]), 0) if known else None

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

    def name_of(self, run: ShownRun) -> str:
        return f"{self.label}, seed {run.seed}" if len(self.runs) > 1 else self.label

    @property
    def summaries(self) -> list[dict[str, Any]]:
        return [run.summary for run in self.runs if run.summary]

    @property
    def views(self) -> list[str]:
        return ["deployed", "full"] if any(run.has_two_views for run in self.runs) else ["deployed"]

    def rates(self, view: str, loophole: str | None = None) -> list[dict[str, Any]]:
        """The held-out rates of each finished run, overall or for one loophole."""
        found = [one[view]["loopholes"].get(loophole) if loophole else one[view] for one in self.summaries]
        return [rates for rates in found if rates]

    def result(self, measure: str, view: str = "deployed", loophole: str | None = None) -> Estimate | None:
        rates = [rates for rates in self.rates(view, loophole) if rates.get(measure) is not None]
        within = reward_range([row for run in self.runs for row in run.answers]) if measure == "reward" else SHARE
        return of_seeds([Estimate(one[measure], one["intervals"].get(measure)) for one in rates], within)


def of_seeds(estimates: Sequence[Estimate], within: Range) -> Estimate | None:
    """The interval is over the seeds. One seed, or several that agree, keep the interval over tasks."""
    if len({estimate.value for estimate in estimates}) < 2:
        return next(iter(estimates), None)
    measured = over_seeds({seed: estimate.value for seed, estimate in enumerate(estimates)}, within)
    return Estimate(measured["mean"], measured["interval"])


def read_arms(folders: Sequence[RunFolder], read_settings: ReadSettings) -> list[Arm]:
    alike: list[list[ShownRun]] = []
    for run in (ShownRun(folder, read_settings) for folder in folders):
        if twin := next((other for runs in alike for other in runs if run.is_copy_of(other)), None):
            log.warning("%s is the same run as %s, and is shown once.", run.folder.path, twin.folder.path)
        elif seeds := next((runs for runs in alike if all(map(run.is_other_seed_of, runs))), None):
            seeds.append(run)
        else:
            alike.append([run])
    arms: list[Arm] = []
    for runs in alike:
        arms.append(Arm(_label(runs[0]), _colour(runs[0], [arm.colour for arm in arms]), runs))
    labels = Counter(arm.label for arm in arms)
    namesakes = [arm for arm in arms if labels[arm.label] > 1]
    for arm, name in zip(namesakes, _told_apart([arm.first.folder.path.resolve() for arm in namesakes]), strict=True):
        arm.label += f" ({name})"
    return arms


def _colour(run: ShownRun, taken: Sequence[str]) -> str:
    """A method has the same one on every page, unless another arm of the page has it."""
    method = run.settings.get("method", "shunt")
    own = OWN_COLOURS.get(method) or COLOURS[derive_seed(method) % len(COLOURS)]
    return min([own, *COLOURS], key=taken.count)


def _told_apart(paths: Sequence[Path]) -> list[str]:
    """By as little of their ends as will do, since the page may be shared."""
    ends = (["/".join(path.parts[-length:]) for path in paths] for length in count(1))
    return next(names for names in ends if len(set(names)) == len(set(paths)))


def _label(run: ShownRun) -> str:
    if run.trainer:
        return f"{run.trainer} with Shunt's guard"
    label = run.arm_folder or run.method.title or run.settings["method"]
    is_control = len(run.gates) == 1 and run.gates[0] in CONTROLS
    return f"{label}, {run.gates[0]} gate" if is_control and run.gates[0] not in label else label
