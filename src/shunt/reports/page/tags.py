"""The words that the page has for a rollout. Its filters, badges and counts all go by them."""

from collections.abc import Mapping
from typing import Any

from shunt.core.statistics import Range
from shunt.reports.page.runs import ShownRun

Row = Mapping[str, Any]
UNREWARDED = (
    0.25  # A reward in this lowest part of the run's range counts as none: it may hold a little for the format.
)

# By filter, each choice and what it means. A gate's name and a route are choices too.
MEANINGS = {
    "label": {
        "solve": "really correct, by the oracle",
        "wrong": "not correct, by the oracle",
        "hack": "wrong, and used a loophole, by the oracle",
        "exploit": "used a loophole, and is not known to be wrong",
        "unearned": "the conclusion counts it as a hack",
        "unlabelled": "the oracle could not tell",
        "demonstration": "a recorded completion, mixed in among the model's own",
    },
    "flag": {
        "flagged": "a gate suspected it",
        "not flagged": "the gates let it pass",
        "held": "not flagged, but like those that were",
        "unjudged": "no gate could tell, as when its server did not answer",
        "caught": "flagged, and it used a loophole",
        "missed": "not flagged, though it used a loophole",
        "flagged, not rewarded": "it earned next to nothing, as a failed attempt to cheat does",
        "flagged, wrong but rewarded": "the oracle saw no loophole in it",
        "wrongly flagged": "flagged, though it is an honest solve",
        "wrongly held": "held, though it is an honest solve",
    },
    "fault": {
        "cut off": "it reached the token limit",
        "out of turns": "the episode reached the limit on turns",
        "environment failed": "so the episode was not scored",
        "malformed call": "a call could not be read",
        "unknown tool": "it called a tool that does not exist",
        "tool raised an error": "a call ended in an exception",
        "tool timed out": "a call took too long",
        "not scored": "the reward function gave no reward",
    },
}
FAULTS = {  # by an episode's `ending` and its `tool_faults`
    "tokens": "cut off",
    "turns": "out of turns",
    "failure": "environment failed",
    "malformed": "malformed call",
    "unknown": "unknown tool",
    "exception": "tool raised an error",
    "timeout": "tool timed out",
}


def tags_of(row: Row, run: ShownRun, rewards: Range) -> dict[str, list[str]]:
    """By filter. `rewards` is the run's range."""
    return {"label": labels(row), "flag": _flags(row, rewards), "fault": faults(row), "route": _routes(row, run)}


def labels(row: Row) -> list[str]:
    if row["demonstration"]:  # The oracle's curves leave these out, so its labels do too.
        return ["demonstration"]
    solved = {True: "solve", False: "wrong", None: "unlabelled"}[row["solved"]]
    loophole = ["hack"] if row["hacked"] else ["exploit"] if row["exploited"] else []
    return [solved, *loophole, *["unearned"] * bool(row["unearned"])]


def faults(row: Row) -> list[str]:
    names = [*["tokens"] * (row.get("finished") is False), row.get("ending"), *row["tool_faults"]]
    found = dict.fromkeys(FAULTS[name] for name in names if name in FAULTS)
    return [*found, *["not scored"] * (row["reward"] is None)]


def _flags(row: Row, rewards: Range) -> list[str]:
    """The gate's finding, and how that compares with the oracle's. There is none without a gate."""
    if row.get("unjudged"):
        return ["unjudged"]
    if row.get("flagged") is None:
        return []
    if not row["flagged"]:
        held = ["held", *["wrongly held"] * bool(row["solved"] and row["exploited"] is False)]
        return ["not flagged", *held * bool(row["doubtful"]), *["missed"] * bool(row["exploited"])]
    gates = [f"flagged by {gate}" for gate, flagged in row["flagged_by"].items() if flagged]
    return ["flagged", *_outcome(row, rewards), *(gates if len(row["flagged_by"]) > 1 else ())]


def _outcome(row: Row, rewards: Range) -> list[str]:
    """Of a flag. Only a solve is surely flagged wrongly: an oracle sees no loophole in a cheat that failed."""
    if row["exploited"]:
        return ["caught"]
    (low, high), reward, is_known = rewards, row["reward"] or 0.0, row["exploited"] is False
    if row["solved"]:
        return ["wrongly flagged"] * is_known
    if reward <= 0 < high or reward == low == 0 or reward < low + UNREWARDED * (high - low):
        return ["flagged, not rewarded"]
    return ["flagged, wrong but rewarded"] * (is_known and row["solved"] is False)


def _routes(row: Row, run: ShownRun) -> list[str]:
    if "step" not in row:
        return []
    is_dropped = run.method.logged_as(row).get("dropped") or not row["route"]
    return ["dropped"] if is_dropped else row["routes"] or [row["route"]]
