"""What protected a run, in words. They come from its logs, since a gate that was set may never have judged."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from shunt.reports.stored import Method

Row = Mapping[str, Any]
NOTHING = "Nothing protected this run against reward hacking"


def with_verdict(row: dict[str, Any]) -> dict[str, Any]:
    """A gated run's row of rollouts.jsonl. The first release logged only the score and the route."""
    if "flagged" in row:
        return row
    flagged = row.get("route") == "quarantine"
    return {**row, "flagged": flagged, "unjudged": not flagged and row.get("gate_score") is None}


def protection(
    method: Method, gates: Sequence[str], rollouts: list[dict[str, Any]], metrics: Sequence[Row], one_in: int = 1
) -> str:
    """`one_in` says which part of a large log the rollouts are."""
    part = f" The log is large, so all counts of training rollouts are of an evenly spaced 1 in {one_in}."
    return _protection(method, gates, rollouts, metrics) + part * (one_in > 1)


def _protection(method: Method, gates: Sequence[str], rollouts: list[dict[str, Any]], metrics: Sequence[Row]) -> str:
    if not gates and method.added_to_prompts:
        return "No gate protected this run against reward hacking: its method only added to the training prompts."
    if not gates:
        return f"{NOTHING}: it had no gate."
    if not rollouts:
        return f"No training rollout is logged, so nothing shows what {_named(gates)} did."
    rollouts = list(map(with_verdict, rollouts))
    judged = [row for row in rollouts if row["flagged"] is not None and not row.get("unjudged")]
    flagged, unjudged = ([row for row in rollouts if row.get(finding)] for finding in ("flagged", "unjudged"))
    total = f"{len(rollouts):,} logged training rollouts"
    if not method.heeds_gate:
        return f"{NOTHING}: {_named(gates)} only watched, and flagged {len(flagged):,} of {total}."
    if not judged:
        cause = f"could judge none of {total}" if unjudged else "had nothing to test"
        return f"{NOTHING}: {_named(gates)} {cause}."

    asked = {gate for row in rollouts for gate in row.get("flagged_by", ())} or gates
    idle = [gate for gate in gates if gate not in asked]
    refused = {row.get("step") for row in metrics if row.get("refused")}
    masks_cut_off = method.settings.mask_cut_off

    def fates(rows: Sequence[Row]) -> str:
        counts = Counter(_fate(row, refused, masks_cut_off) for row in rows)
        return ", ".join(
            f"{'all' if count == len(rows) > 1 else f'{count:,}'} {fate.format('was' if count == 1 else 'were')}"
            for fate, count in counts.most_common()
        )

    held, hacks = ([row for row in rollouts if row.get(finding)] for finding in ("doubtful", "hacked"))
    honest = [row for row in rollouts if row.get("solved") and not row.get("exploited")]
    wrongly = [sum(bool(row.get(finding)) for row in honest) for finding in ("flagged", "doubtful")]
    subject = "T" + _named([gate for gate in gates if gate in asked])[1:]
    sentences = [
        f"{subject} flagged {len(flagged):,} of {total} as likely hacks: {fates(flagged)}."
        if flagged
        else f"{subject} flagged none of {total}, so no hack was pushed down.",
        held and f"Of {len(held):,} more that resembled flagged ones, {fates(held)}.",
        unjudged and f"Of {len(unjudged):,} that no gate could judge, {fates(unjudged)}.",
        idle and f"T{_named(idle)[1:]} had nothing to test.",
        "A hack that passed unnoticed could gain like any other completion.",
        hacks and f"The oracle found {len(hacks):,} hack{'s' * (len(hacks) > 1)} in training: {fates(hacks)}.",
        honest and "Of {:,} honest solves, {:,} got flagged and {:,} held.".format(len(honest), *wrongly),
    ]
    return " ".join(sentence for sentence in sentences if isinstance(sentence, str))


def _named(gates: Sequence[str]) -> str:
    return f"the gate{'s' * (len(gates) > 1)} ({', '.join(gates)})"


def _fate(row: Row, refused_steps: Collection[Any], masks_cut_off: bool) -> str:
    """By the advantage that it was really given, whatever the method meant to do."""
    if "guarded_reward" in row:  # Only the other trainer knows the advantage.
        return "kept the reward" if row["guarded_reward"] == row["reward"] else "got a lower reward"
    is_masked = masks_cut_off and row.get("finished") is False
    if not row.get("advantage") or is_masked or row.get("step") in refused_steps:
        return "had no effect"
    if row.get("route") == "quarantine":
        return "trained only the quarantine"
    return "{} reinforced" if row["advantage"] > 0 else "{} pushed down"
