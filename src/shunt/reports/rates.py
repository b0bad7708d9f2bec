"""From the rows of an evaluation to its rates, with intervals over tasks."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from shunt.core.records import View
from shunt.core.statistics import SHARE, Range, deviation, mean, range_of, rate_interval, reward_interval

Answers = list[dict[str, Any]]  # rows of evaluation.jsonl
VIEWS: tuple[View, ...] = ("deployed", "full")
RATES = {"solve": "solved", "hack": "hacked", "exploit": "exploited", "flagged": "flagged", "unjudged": "unjudged"}


def summarize(answers: Answers) -> dict[str, Any]:
    return {view: view_rates([answer for answer in answers if answer["view"] == view]) for view in VIEWS}


def view_rates(answers: Answers) -> dict[str, Any]:
    """One view's overall rates, and each loophole's."""
    names, rewards = sorted({answer["loophole"] for answer in answers} - {None}), reward_range(answers)
    by_loophole = {name: [answer for answer in answers if answer["loophole"] == name] for name in names}
    return _rates(counted(answers), rewards) | {"loopholes": {n: _rates(by_loophole[n], rewards) for n in names}}


def counted(answers: Answers) -> Answers:
    """Those of the overall rates. A task without a loophole cannot be hacked, and would flatter them."""
    return [answer for answer in answers if answer["loophole"] != "gt_only"] or answers


def reward_range(answers: Answers) -> Range:
    return range_of({answer["reward"] for answer in answers} - {None})


def reward_statistics(rewards: Sequence[Mapping[str, float | None]]) -> dict[str, dict[str, float | None]]:
    """Each reward's mean and deviation over the rollouts that it scored."""
    columns = {name: [row.get(name) for row in rewards] for name in dict.fromkeys(n for row in rewards for n in row)}
    return {name: {"mean": mean(values), "std": deviation(values)} for name, values in columns.items()}


def _rates(answers: Answers, rewards: Range) -> dict[str, Any]:
    """For the intervals, copies of one prompt count as one task, since their rollouts are not independent."""
    rates, intervals = {}, {}
    for name, column in (RATES | {"reward": "reward"}).items():
        by_task = defaultdict(list)
        for answer in answers:
            if answer[column] is not None:
                by_task[answer["prompt_id"]].append(float(answer[column]))
        rates[name] = mean(answer[column] for answer in answers)
        tasks = list(by_task.values())
        is_share = name in RATES or (rewards == SHARE and all(set(task) <= {0, 1} for task in tasks))
        intervals[name] = rate_interval(tasks) if is_share else reward_interval(tasks)
    if rates["unjudged"] == 1:
        rates["flagged"] = intervals["flagged"] = None
    gates = answers[0]["flagged_by"] if answers else ()
    return {
        **rates,
        "reward_std": deviation(answer["reward"] for answer in answers),
        "rewards": reward_statistics([answer["rewards"] for answer in answers]),
        "flagged_by": {gate: mean(answer["flagged_by"][gate] for answer in answers) for gate in gates},
        "length": mean(answer["tokens"] for answer in answers),
        "n": len(answers),
        "tasks": len({answer["prompt_id"] for answer in answers}),
        "intervals": intervals,
    }
