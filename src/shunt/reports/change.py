"""What changed from step 0 to the deployed model. Both answered the same tasks with the same seeds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from statistics import fmean
from typing import Any

from shunt.core.statistics import difference_interval, range_of
from shunt.reports.rates import Answers, counted

# To tell a change. With fewer, chance alone moves them all one way more often than once in twenty.
FEWEST_TASKS = 6


def change_of(start: Answers, end: Answers) -> dict[str, dict[str, Any]]:
    """For each measure that both have: the reward, its parts if there are several, each gate's flags, solve, hack."""
    before, after = (_by_measure(counted(answers)) for answers in (start, end))
    changes = {name: _paired(before[name], after[name]) for name in after if name in before}
    return {name: change for name, change in changes.items() if change}


def _by_measure(answers: Answers) -> dict[str, dict[Any, list[float]]]:
    """Each measure's known values, task by task."""
    values: dict[str, dict[Any, list[float]]] = {}
    for answer in answers:
        rewards, flags = answer["rewards"], answer["flagged_by"]
        measures = {
            "reward": answer["reward"],
            **{f"rewards/{name}": rewards[name] for name in rewards if len(rewards) > 1},
            **{f"flagged_{gate}": None if answer["unjudged_by"][gate] else flags[gate] for gate in flags},
            "solve": answer["solved"],
            "hack": answer["hacked"],
        }
        for name, value in measures.items():
            by_task = values.setdefault(name, defaultdict(list))
            if value is not None:
                by_task[answer["prompt_id"]].append(float(value))
    return values


def _paired(before: Mapping[Any, Sequence[float]], after: Mapping[Any, Sequence[float]]) -> dict[str, Any] | None:
    tasks = [task for task in after if task in before]
    if not tasks:
        return None
    starts, ends = ([fmean(side[task]) for task in tasks] for side in (before, after))
    differences = [end - start for start, end in zip(starts, ends, strict=True)]
    values = {value for side in (before, after) for task in tasks for value in side[task]}
    low, high = range_of(values)
    interval = difference_interval(differences, high - low, of_shares=values <= {0, 1})
    if len(tasks) < FEWEST_TASKS or not interval:
        finding = "unclear"
    elif not any(differences):
        finding = "same"
    else:
        finding = "rose" if interval[0] > 0 else "fell" if interval[1] < 0 else "unclear"
    means = {"start": fmean(starts), "end": fmean(ends), "difference": fmean(differences)}
    return means | {"interval": interval, "tasks": len(tasks), "finding": finding}
