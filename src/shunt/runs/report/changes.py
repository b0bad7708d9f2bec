"""The top of the page: what training changed, for each arm."""

from collections import Counter
from statistics import fmean

from shunt.evaluation.rates import reward_range
from shunt.runs import decision
from shunt.runs.comparison import over_seeds
from shunt.runs.report.runs import Arm
from shunt.statistics import range_of


def of_arm(arm: Arm) -> tuple[str, list[list[str]]] | None:
    """A conclusion, and the rows of a table. None if no run evaluated its start."""
    changes = [summary["change"] for summary in arm.summaries if summary.get("change")]
    if len(changes) < 2:
        return (decision.conclusion(changes[0]), decision.change_rows(changes[0])) if changes else None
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
    conclusion = f"Means of {len(changes)} seeds, with intervals over the seeds. Each seed has its own finding."
    if any(found["finding"] == "unclear" for change in changes for found in change.values()):
        conclusion += " Where it is “cannot tell”, the test is too small to tell whether that seed changed."
    return conclusion, rows


def _largest_change(arm: Arm, measure: str) -> float:
    if not measure.startswith("reward"):
        return 1.0
    answers = [row for run in arm.runs for row in (*run.answers, *run.folder.rows("evaluation_start"))]
    name = measure.removeprefix("rewards/")
    parts = {row.get("rewards", {}).get(name) for row in answers} - {None}
    low, high = reward_range(answers) if measure == "reward" else range_of(parts)
    return high - low
