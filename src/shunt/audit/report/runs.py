"""Runs as the report reads them: those that differ only in their seed form an arm."""

import json
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import cycle
from typing import Any

from shunt.audit.comparison import over_seeds, with_seed_interval
from shunt.audit.display import with_interval
from shunt.audit.run_folder import RunFolder
from shunt.config import Config
from shunt.core import InputError

COLOURS = (
    *("#c2410c", "#1d4ed8", "#047857", "#7e22ce", "#ca8a04", "#0891b2", "#be185d"),
    *("#57534e", "#65a30d", "#f97316", "#818cf8", "#78350f", "#f472b6", "#0f172a"),
)
METHODS = {"none": "plain GRPO", "route": "routed"}


class ShownRun:
    def __init__(self, folder: RunFolder) -> None:
        self.folder = folder
        try:
            self.config = Config.model_validate(tomllib.loads(folder.config_file.read_text(encoding="utf-8")))
            self.summary = folder.summary()
        except ValueError as error:
            raise InputError(f"{folder.path} has a damaged config.toml or summary.json; restore it") from error
        self.metrics, self.validation = folder.rows("metrics"), folder.rows("validation")

    @cached_property
    def rollouts(self) -> list[dict[str, Any]]:
        return self.folder.rows("rollouts")


@dataclass
class Arm:
    label: str
    colour: str
    runs: list[ShownRun]

    @property
    def config(self) -> Config:
        return self.runs[0].config

    @property
    def summaries(self) -> list[dict[str, Any]]:
        return [run.summary for run in self.runs if run.summary]

    @property
    def views(self) -> list[str]:
        return ["deployed", "full"] if self.config.has_quarantine else ["deployed"]

    def rates(self, view: str, loophole: str | None = None) -> list[dict[str, Any]]:
        """One for each run that has them."""
        found = [own[view]["loopholes"].get(loophole) if loophole else own[view] for own in self.summaries]
        return [rates for rates in found if rates]

    def result(self, view: str, measure: str, loophole: str | None = None) -> tuple[float | None, str, str]:
        """The value, and as text it and its interval: over seeds, or over tasks if there is one seed."""
        rates = self.rates(view, loophole)
        if len(rates) == 1:
            return rates[0][measure], *with_interval(rates[0], measure)
        measured = over_seeds({n: own[measure] for n, own in enumerate(rates)}, is_share=measure != "reward")
        value, _, interval = with_seed_interval(measured).partition(" ")
        return measured["mean"], value, interval


def read_arms(folders: Sequence[RunFolder]) -> list[Arm]:
    alike: dict[str, list[ShownRun]] = {}
    for run in map(ShownRun, folders):
        alike.setdefault(_arm_folder(run) + json.dumps(run.config.model_dump(exclude={"seed"})), []).append(run)
    arms = [Arm(_label(runs[0]), colour, runs) for runs, colour in zip(alike.values(), cycle(COLOURS))]
    labels = [arm.label for arm in arms]
    for arm in arms:
        if labels.count(arm.label) > 1:
            arm.label += f" ({'/'.join(arm.runs[0].folder.path.parts[-2:])})"
    return arms


def _arm_folder(run: ShownRun) -> str:
    """The arm's name, for a run of `shunt compare`."""
    return run.folder.path.parent.name if run.folder.path.name == f"seed-{run.config.seed}" else ""


def _label(run: ShownRun) -> str:
    config = run.config
    label = _arm_folder(run) or METHODS.get(config.method, config.method)
    is_control = config.has_gate and config.gate in ("oracle", "random") and config.gate not in label
    return f"{label}, {config.gate} gate" if is_control else label
