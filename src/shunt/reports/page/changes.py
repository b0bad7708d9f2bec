"""Differences: between an arm's start and its end, and between arms."""

from collections import Counter
from statistics import fmean
from typing import Any, NamedTuple

from shunt.core.statistics import range_of
from shunt.reports import decision
from shunt.reports.change import FEWEST_TASKS, change_of
from shunt.reports.comparison import over_seeds
from shunt.reports.page.runs import Arm, Estimate, ShownRun, of_seeds
from shunt.reports.rates import reward_range

# Two runs' figures are comparable only if these settings are the same.
SCORED_BY = {"solve": ("oracle",), "hack": ("oracle",), "reward": ("reward", "reward_weights", "environment")}


class Comparison(NamedTuple):
    seeds: int
    differences: list[tuple[str, Estimate, str]]  # a measure, by how much it differs, and the finding


def of_arm(arm: Arm) -> tuple[str, list[list[str]]] | None:
    """The change in words, and the rows of a table. None if no run evaluated its start."""
    changes = [summary["change"] for summary in arm.summaries if summary.get("change")]
    if len(changes) < 2:
        return (decision.in_words(changes[0]), decision.change_rows(changes[0])) if changes else None
    rows = []
    for measure in dict.fromkeys(measure for change in changes for measure in change):
        seeds = [change[measure] for change in changes if measure in change]
        differences, largest = [seed["difference"] for seed in seeds], _largest_change(arm, measure)
        measured = over_seeds(dict(enumerate(differences)), (-largest, largest))
        findings = Counter(decision.FINDINGS[seed["finding"]] for seed in seeds)
        rows.append(
            [
                decision.label_of(measure),
                *(f"{fmean(seed[end] for seed in seeds):.2f}" for end in ("start", "end")),
                decision.signed(measured["mean"], measured["interval"] if len(set(differences)) > 1 else None),
                ", ".join(f"{finding} in {count} of {len(seeds)}" for finding, count in findings.most_common()),
            ]
        )
    words = f"Means of {len(changes)} seeds, with intervals over the seeds. Each seed has its own finding."
    if any(found["finding"] == "unclear" for change in changes for found in change.values()):
        words += " Where it is “cannot tell”, the test is too small to tell whether that seed changed."
    return words, rows


def _largest_change(arm: Arm, measure: str) -> float:
    if not measure.startswith("reward"):
        return 1.0
    answers = [row for run in arm.runs for row in (*run.answers, *run.start_answers)]
    name = measure.removeprefix("rewards/")
    parts = {row["rewards"].get(name) for row in answers} - {None}
    low, high = reward_range(answers) if measure == "reward" else range_of(parts)
    return high - low


def against(arm: Arm, other: Arm) -> Comparison | None:
    """The arm minus the other, paired by task and by seed. None unless both were tested on the same tasks."""
    own, others = ({run.seed: run for run in one.runs if run.summary} for one in (arm, other))
    pairs = [(others[seed], own[seed]) for seed in own if seed in others]
    pairs = pairs or list(zip(others.values(), own.values(), strict=False))
    if not pairs or any(first.folder.tasks_digest() != second.folder.tasks_digest() for first, second in pairs):
        return None
    changes, differences = [change_of(*map(_for_pairing, pair)) for pair in pairs], []
    for measure, keys in SCORED_BY.items():
        seeds = [change[measure] for change in changes if measure in change]
        largest = max(_largest_change(one, measure) for one in (arm, other))
        found = of_seeds([Estimate(seed["difference"], seed["interval"]) for seed in seeds], (-largest, largest))
        if found and all(arm.first.settings[key] == other.first.settings[key] for key in keys):
            low, high = found.interval if found.interval and seeds[0]["tasks"] >= FEWEST_TASKS else (0, 0)
            differences.append((measure, found, "higher" if low > 0 else "lower" if high < 0 else "cannot tell"))
    return Comparison(len(pairs), differences)


def _for_pairing(run: ShownRun) -> list[dict[str, Any]]:
    """Without the flags: each run's gates have learned something else, so they are no common standard."""
    return [{"prompt_id": row["task_id"], **row, "rewards": {}, "flagged_by": {}} for row in run.held_out()]
