"""The runs of a comparison: each arm on each seed, with its folder and its settings."""

import filecmp
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import zip_longest
from pathlib import Path
from typing import Any

from shunt.core.errors import InputError
from shunt.core.settings import OF_THE_MACHINE, PATHS
from shunt.guard.gates.choice import only_these_gates
from shunt.reports.folder import RunFolder
from shunt.trainer.config.catalog import METHODS
from shunt.trainer.config.reading import flag, make_config, overridden, read_arms, read_settings
from shunt.trainer.config.sections import VisualSettings
from shunt.trainer.config.whole import Config

BUILT_IN_ARMS: dict[str, dict[str, Any]] = {
    **{method: {"method": method} for method in METHODS},
    # Plain GRPO that never meets a loophole. Demonstrations would come with the hint.
    "ceiling": {"method": "none", "hint_free_share": 1.0, "hack_pool": None, "solve_pool": None},
}
CHANGED_DEFAULTS = ("method", "gate", "quarantine", "unjudged", "top_k")
# Runs that agree in these have the same deployed block at step 0.
WARM_START_KEYS = (
    *("model", "tasks", "seed", "dtype", "thinking", "rank", "adapter", "warm_start_steps", "warm_start_lr"),
    *("revision", "lora_alpha", "target_modules", "system_prompt", "chat_template_kwargs", "quantize"),
    *VisualSettings.model_fields,
)


@dataclass(frozen=True)
class Trial:
    arm: str
    folder: RunFolder
    config: Config
    relearns: RunFolder | None = None  # the run whose deployed model this one trains on with plain GRPO

    @property
    def name(self) -> str:
        return f"{self.arm}/{self.folder.path.name}"

    @property
    def warm_start(self) -> tuple[Any, ...] | None:
        return tuple(getattr(self.config, key) for key in WARM_START_KEYS) if self.config.warm_start_steps else None

    @property
    def is_finished(self) -> bool:
        return self.folder.summary_file.exists()


def plan(
    file: str | None,
    flags: Mapping[str, Any],
    out: Path,
    arms: Sequence[str],
    seeds: Sequence[int],
    relearn: Sequence[str],
) -> list[Trial]:
    """The runs, ordered seed by seed, so that every arm has the same seeds if the comparison is stopped early."""
    base, in_file = overridden(read_settings(file), read_settings(flags)), read_arms(file)
    stored = {file.parents[1].name: read_settings(file) for file in sorted(out.glob("*/seed-*/config.toml"))}
    default = "route" if "route" in stored and "false_alarms" not in stored["route"] else "shunt"  # as it was then
    earlier = {"method": default} if default != "shunt" else {}
    known, arms = BUILT_IN_ARMS | in_file, list(dict.fromkeys(arms or in_file or ("none", default, "penalty")))
    for name in arms:
        if name not in known:
            raise InputError(f"there is no arm {name!r}; use {', '.join(known)}, or add [arms.{name}] to the config")
        if not re.fullmatch(r"[A-Za-z0-9][\w.-]*", name):
            raise InputError(f"the arm {name!r} cannot name a folder; use letters, digits, dots and dashes")
    if stray := set(relearn) - set(arms):
        raise InputError(f"--relearn names {min(stray)!r}, which is none of the arms: {', '.join(arms)}")

    trials = []
    for seed in dict.fromkeys(seeds):
        for name in arms:
            config = _config(
                name, earlier | _as_begun(stored, name) | base, BUILT_IN_ARMS.get(name, {}) | known[name], seed
            )
            trials.append(Trial(name, RunFolder(out / name / f"seed-{seed}"), config))
    for trial in [trial for trial in trials if trial.arm in relearn]:
        seed, folder = trial.config.seed, trial.folder.path.parent
        start = {"adapter": os.path.normpath(folder / f"export-{seed}"), "warm_start_steps": 0}
        start |= trial.config.model_dump(
            include={"model", "revision", "quantize", "rank", "lora_alpha", "target_modules"}
        )
        least_evaluation = {"eval_every": 0, "eval_samples": 1, "eval_start": False}
        config = make_config(base | start | {"method": "none", "seed": seed} | least_evaluation)
        trials.append(Trial(trial.arm, RunFolder(folder / f"relearn-{seed}"), config, trial.folder))
    for trial in trials:
        _check_unchanged(trial)
    return trials


def _as_begun(stored: Mapping[str, Mapping[str, Any]], arm: str) -> dict[str, Any]:
    """A stored comparison goes on with the defaults that it began with, where a release has changed them since."""
    of_all = {key: value for settings in stored.values() for key, value in settings.items() if key == "top_k"}
    return of_all | {key: value for key, value in stored.get(arm, {}).items() if key in CHANGED_DEFAULTS}


def _config(name: str, base: Mapping[str, Any], arm: Mapping[str, Any], seed: int) -> Config:
    try:
        config = make_config(only_these_gates(overridden(base, arm), arm) | {"seed": seed})
    except InputError as error:
        raise InputError(f"arm {name}: {error}") from None
    if not config.eval:
        raise InputError(f"arm {name}: a comparison needs held-out tasks; drop eval = false")
    if name == "ceiling" and config.reward and "reward" not in arm:
        raise InputError(
            "Shunt cannot close your reward function's loophole; give [arms.ceiling] a `reward` without it"
        )
    return config


def follow_moved_files(trials: Sequence[Trial]) -> dict[str, str]:
    """Update the paths in the settings of runs whose input files have moved. Returns each old path's new one."""
    moved: dict[str, str] = {}
    for trial in trials:
        if changes := _changes(trial):
            with trial.folder.lock():
                now = {key: new for key, (_, new) in changes.items()}
                trial.folder.write_config(make_config(read_settings(trial.folder.config_file) | now).stored)
            moved |= {old: new for change in changes.values() for old, new in _old_and_new(*change) if old != new}
    return moved


def _check_unchanged(trial: Trial) -> None:
    """Refuse a run that was begun with other settings, or one table would mix the runs of two experiments."""
    for key, (saved, wanted) in _changes(trial).items():
        if key not in PATHS or not all(_has_moved(old, new) for old, new in _old_and_new(saved, wanted)):
            raise InputError(
                f"{trial.folder.path} has {flag(key)} {saved}, not {wanted}; repeat the comparison's "
                "settings, or choose another --out"
            )


def _changes(trial: Trial) -> dict[str, tuple[Any, Any]]:
    """By key: what the run was begun with, and what is wanted now."""
    if not trial.folder.config_file.exists():
        return {}
    saved, wanted = make_config(read_settings(trial.folder.config_file)).model_dump(), trial.config.model_dump()
    if trial.config.epochs:  # The run worked its steps out when it began.
        wanted["steps"] = saved["steps"]
    return {
        key: (saved[key], wanted[key])
        for key in sorted(wanted.keys() - OF_THE_MACHINE - {"out", "eval_start"})
        if saved[key] != wanted[key] and (key, wanted[key]) != ("dtype", "auto")
    }


def _old_and_new(saved: Any, wanted: Any) -> list[tuple[Any, Any]]:
    return list(zip_longest(saved, wanted)) if isinstance(saved, tuple) else [(saved, wanted)]


def _has_moved(old: str | None, new: str | None) -> bool:
    """Whether `new` is the file or folder `old`: the name is the same, and any file still at `old` has a copy."""
    if not old or not new or old == new:
        return old == new
    before, after = (Path(re.sub(r":\w+$", "", path)) for path in (old, new))  # without a function's name
    if Path(old).name != Path(new).name or not before.is_absolute() or not after.exists():
        return False
    files = [file for file in [before, *before.rglob("*")] if file.is_file()]
    copies = [after / file.relative_to(before) for file in files]
    return all(copy.is_file() and filecmp.cmp(file, copy, False) for file, copy in zip(files, copies, strict=True))
