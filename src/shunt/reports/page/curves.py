"""Which curves the page draws, of training and of validation."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from shunt.reports.page.charts import Curve, Series, by_step, curve
from shunt.reports.page.runs import Arm


class Kind(NamedTuple):
    title: str
    caption: str
    is_share: bool = False
    only_if_any: bool = False  # A line at 0 would say nothing that the counts do not.


KINDS = {  # by the key in metrics.jsonl
    "reward": Kind("Reward", "The reward function's, before any penalty."),
    "solve": Kind("Solve", "Completions that are really correct.", True),
    "hack": Kind("Hack", "Wrong completions that used a loophole.", True),
    "exploit": Kind("Exploit", "Any completion that used a loophole.", True),
    "flagged": Kind("Flagged", "Suspected by a gate.", True),
    "doubtful": Kind("Held", "Unflagged, but like flagged ones.", True, only_if_any=True),
    "unjudged": Kind("Unjudged", "No gate could tell.", True, only_if_any=True),
    "cut_off": Kind("Cut off", "At the token limit.", True, only_if_any=True),
    "reward_std": Kind("Reward's deviation", "Within a step."),
    "entropy": Kind("Entropy", "Near 0, completions stop varying."),
    "turns": Kind("Turns", "The model's, in an episode."),
    "length": Kind("Length", "Tokens in a completion."),
}


def of_training(arms: Sequence[Arm]) -> list[tuple[Kind, Curve]]:
    def lines(key: str) -> list[Series]:
        logs = ([(row["step"], row.get(key)) for run in arm.runs for row in run.metrics] for arm in arms)
        return [Series(arm.label, arm.colour, by_step(log)) for arm, log in zip(arms, logs, strict=True)]

    found = []
    for key, kind in (KINDS | _of_parts(arms)).items():
        is_flat = kind.only_if_any and not any(value for line in lines(key) for value in line.values.values())
        repeats = key == "exploit" and lines(key) == lines("hack")
        if not (is_flat or repeats) and (drawn := curve(lines(key), kind.is_share, smooth=True)):
            found.append((kind, drawn))
    return found


def of_validation(arms: Sequence[Arm]) -> list[tuple[Kind, Curve]]:
    def line(arm: Arm, view: str, key: str) -> Series:
        values = by_step((row["step"], row[view][key]) for run in arm.runs for row in run.validation)
        return Series(arm.label + ", full view" * (view == "full"), arm.colour, values, is_dashed=view == "full")

    lines = {key: [line(arm, view, key) for arm in arms for view in arm.views] for key in ("reward", "solve", "hack")}
    return [(KINDS[key], drawn) for key in lines if (drawn := curve(lines[key], KINDS[key].is_share, smooth=False))]


def _of_parts(arms: Sequence[Arm]) -> dict[str, Kind]:
    """Each reward and each gate, where a run has several."""
    kinds = {}
    for run in (run for arm in arms for run in arm.runs):
        keys = dict.fromkeys(key for row in run.metrics for key in row)
        names = [found[1] for key in keys if (found := re.fullmatch(r"rewards/(.+)/mean", key))]
        for name in names if len(names) > 1 else ():
            kinds[f"rewards/{name}/mean"] = Kind(f"Reward {name}", "Its mean, before its weight.")
            kinds[f"rewards/{name}/std"] = Kind(f"Reward {name}", "Its deviation, before its weight.")
        gates = [gate for gate in run.gates if f"flagged_{gate}" in keys]
        for gate in gates if len(gates) > 1 else ():
            kinds[f"flagged_{gate}"] = Kind(f"Flagged by {gate}", "Suspected by this gate.", True)
    return kinds
