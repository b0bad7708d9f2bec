"""A summary's `change` in words, for the closing lines, the report and the model card."""

from collections.abc import Mapping, Sequence
from typing import Any

from shunt.reports.change import FEWEST_TASKS

Change = Mapping[str, Mapping[str, Any]]  # by measure
HEAD = ("", "start", "trained", "change", "finding")
FINDINGS = {"rose": "rose", "fell": "fell", "same": "same on every task", "unclear": "cannot tell"}


def label_of(measure: str) -> str:
    if measure.startswith("rewards/"):
        return f"reward {measure.removeprefix('rewards/')}"
    return f"{measure.removeprefix('flagged_')} flags" if measure.startswith("flagged_") else measure


def signed(difference: float, interval: Sequence[float] | None) -> str:
    """With more places where two would round a small change, or an end of its interval, to nothing."""
    numbers = [difference, *(interval or ())]
    places = 3 if any(0 < abs(number) < 0.005 for number in numbers) else 2
    first, *ends = (f"{number:+.{places}f}" for number in numbers)
    return first + (f" [{', '.join(ends)}]" if ends else "")


def change_rows(change: Change) -> list[list[str]]:
    """Of a table whose head is HEAD."""
    return [
        [
            label_of(measure),
            f"{found['start']:.2f}",
            f"{found['end']:.2f}",
            signed(found["difference"], found["interval"]),
            FINDINGS[found["finding"]],
        ]
        for measure, found in change.items()
    ]


def in_words(change: Change) -> str:
    def having(finding: str) -> list[str]:
        return [label_of(measure) for measure, found in change.items() if found["finding"] == finding]

    tasks = max(found["tasks"] for found in change.values())
    test = f"The test, of {tasks} task{'s' * (tasks > 1)}, is too small to tell"
    if tasks < FEWEST_TASKS:
        return f"{test} whether anything changed. That takes at least {FEWEST_TASKS}."
    verbs = {"rose": "rose", "fell": "fell", "same": "stayed the same on every task"}
    clear = [f"{_listed(names)} {verb}" for finding, verb in verbs.items() if (names := having(finding))]
    sentences = [f"From the start, {'; '.join(clear)}."] if clear else []
    if unclear := having("unclear"):
        sentences.append(f"{test} whether {_listed(unclear, 'or')} changed.")
    return " ".join(sentences)


def _listed(names: Sequence[str], last: str = "and") -> str:
    return f" {last} ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
