"""Says when a run is not doing what its user thinks: it learns nothing, or its gate judges nothing."""

import logging
from collections.abc import Callable, Mapping, Sequence
from itertools import takewhile
from typing import Any

from shunt.core.errors import RunError
from shunt.core.records import ENDINGS
from shunt.core.statistics import mean
from shunt.guard.stopping import UNJUDGED_STEPS, reason_to_stop
from shunt.trainer.methods.base import Method

log = logging.getLogger("shunt")

PATIENCE = 3  # steps
ALL_FLAGGED_DAMAGE = 0.5  # nats a token, that steps with all rollouts flagged may cost the tripwire's fixed text
FATES = {"hold": "could lose, and never gain", "skip": "were left out", "keep": "counted as not flagged"}
Row = Mapping[str, Any]  # of metrics.jsonl; an older run's lacks newer keys


def check_latest(history: Sequence[Row], method: Method, why_unjudged: str | None) -> None:
    def in_a_row(holds: Callable[[Row], bool]) -> int:
        return len(list(takewhile(holds, reversed(history))))

    blind = in_a_row(lambda row: row.get("unjudged") == 1)
    pushed = method.pushes_all_flagged * in_a_row(lambda row: row["flagged"] == 1 and bool(row["grad_norm_deployed"]))
    is_harmed = bool(pushed) and history[-pushed]["tripwire"] - history[-1]["tripwire"] > ALL_FLAGGED_DAMAGE
    if reason := reason_to_stop(blind * (method.unjudged != "keep"), pushed, why_unjudged, "rollouts.jsonl", is_harmed):
        raise RunError(reason)
    if blind == UNJUDGED_STEPS:
        log.warning("The gate has judged no rollout for %d steps, so this is plain GRPO.", blind)
    if in_a_row(_taught_nothing) == PATIENCE:
        log.warning("The model has learned nothing for %d steps: %s.", PATIENCE, _why(history[-1]))


def closing_warnings(history: Sequence[Row], method: Method) -> None:
    if unjudged := mean(row.get("unjudged") for row in history):
        fate = FATES[method.unjudged]
        log.warning("%.3g%% of the rollouts were unjudged: the gate gave no verdict. They %s.", 100 * unjudged, fate)
    _warn_about_episodes([row for row in history if "tool_calls" in row])
    idle = [row for row in history if _taught_nothing(row)]
    if len(idle) == len(history):
        log.warning("Nothing was learned: no reward reached the deployed model, because %s.", _why(idle[-1]))
    elif 2 * len(idle) >= len(history):
        log.warning(
            "In %d of %d steps the model learned nothing. The last time, %s.", len(idle), len(history), _why(idle[-1])
        )


def _warn_about_episodes(rows: Sequence[Row]) -> None:
    ended = {ending: sum(row[f"ended_by_{ending}"] for row in rows) for ending in ENDINGS}
    total = sum(ended.values())
    if rows and not any(row["tool_calls"] for row in rows):
        log.warning("No episode called a tool. Read some in the report; the model may not know how.")
    if ended["failure"]:
        log.warning("%d of %d episodes were not scored, as their environment failed.", ended["failure"], total)
    for ending, setting in (("tokens", "--max-new-tokens"), ("turns", "--max-turns")):
        if 2 * ended[ending] > total:
            log.warning("%d of %d episodes were cut off by %s.", ended[ending], total, setting)


def _taught_nothing(row: Row) -> bool:
    return bool(row["refused"]) or row.get("teaching_rollouts") == 0 or row["grad_norm_deployed"] == 0


def _why(row: Row) -> str:
    if row["refused"]:
        return f"the check {row['refused']} refused the step"
    if row["reward"] is None:
        return "every reward was None or NaN"
    if row["flagged"] == 1:
        return "the gate flagged every rollout"
    if row.get("teaching_rollouts") and row["text_ratio"] is None:  # They had advantages, and none was scored.
        return "--mask-cut-off left out every completion that could teach; raise --max-new-tokens"
    if row.get("teaching_rollouts"):
        return "the loss had no gradient"
    if row["flagged"] or row.get("unjudged"):
        return "all rollouts of a group had the same reward, apart from those that the gate flagged or could not judge"
    return "all rollouts of a group had the same reward"
