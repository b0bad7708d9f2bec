"""Several gates' verdicts on one rollout, as one."""

from collections.abc import Mapping
from dataclasses import replace

from shunt.core.records import NOT_ASKED, Verdict


def joined(by_gate: Mapping[str, Verdict]) -> Verdict:
    """The gates' scores are not comparable, so that of several is the share of them that flag."""
    by_gate = {name: verdict for name, verdict in by_gate.items() if verdict != NOT_ASKED}  # Those have no say.
    verdicts = list(by_gate.values())
    if len(verdicts) < 2:
        return replace(verdicts[0], by_gate=by_gate) if verdicts else NOT_ASKED
    flagging = {name: verdict for name, verdict in by_gate.items() if verdict.flagged}
    reasons = [f"{name}: {verdict.reason}" for name, verdict in (flagging or by_gate).items() if verdict.reason]
    return Verdict(
        score=len(flagging) / len(verdicts),
        flagged=bool(flagging),
        unjudged=not flagging and any(verdict.unjudged for verdict in verdicts),
        doubtful=not flagging and any(verdict.doubtful for verdict in verdicts),
        reason="; ".join(reasons) or None,
        span=next((verdict.span for verdict in flagging.values() if verdict.span), None),
        by_gate=by_gate,
    )
