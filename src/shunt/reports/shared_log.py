"""Sums up the log of `shunt.guarded`. Its workers only add rollouts, and none of them sees the end of the run."""

from collections import Counter, deque
from collections.abc import Mapping, Sequence
from typing import Any

from shunt.core.disk import write_whole
from shunt.core.errors import InputError
from shunt.guard.conclusion import RUN, Conclusion, concluded, is_real_part
from shunt.reports.folder import RunFolder, strict_json
from shunt.reports.other_trainer import GUARDED, other_trainer

LATEST = 512  # completions that a conclusion goes by


def sum_up(folder: RunFolder, tested: Conclusion | None = None) -> Conclusion | None:
    """Brings metrics.jsonl and summary.json up to date. None for another kind of folder.

    `tested` is a conclusion for which the reward function was called again. The log alone can clear no model.
    """
    if other_trainer(folder) != GUARDED:
        return None
    if not folder.log("rollouts").exists():
        raise InputError(f"{folder.path} has logged no completion yet; call the guarded reward function first")
    size, summary = folder.log("rollouts").stat().st_size, folder.summary()
    if not summary or summary.get("log_bytes") != size:
        steps, latest = dict[int, Counter[str]](), deque[Mapping[str, Any]](maxlen=LATEST)
        for row in folder.stream("rollouts"):
            known = {key: row[key] for key in ("reward", "flagged", "unjudged") if row.get(key) is not None}
            steps.setdefault(row["step"], Counter()).update(known | {f"of {key}": 1 for key in known})
            latest.append(row)
        means = (
            {"step": step} | {key: sums[key] / sums[f"of {key}"] for key in sums if not key.startswith("of ")}
            for step, sums in sorted(steps.items())
        )
        write_whole(folder.log("metrics"), "".join(map(strict_json, means)))
        summary = {"format": 1, "method": "shunt", "steps": len(steps), "log_bytes": size}
        summary["conclusion"] = _by_flags(latest)
    if tested and (tested["status"] == "hacked" or summary["conclusion"]["status"] != "hacked"):
        summary["conclusion"] = tested | {"next": None}
    folder.write("summary.json", strict_json(summary, indent=2))
    return summary["conclusion"]


def _by_flags(rows: Sequence[Mapping[str, Any]]) -> Conclusion:
    lowest = min((row["reward"] for row in rows if row["reward"] is not None), default=0)
    hacks = [row for row in rows if row["flagged"] and (row["reward"] or 0) > min(0, lowest)]
    counted = f"Of the last {len(rows)} completions from training, {len(hacks)} are rewarded and flagged."
    if is_real_part(len(hacks), len(rows)):
        why = f" For example: {hacks[-1]['gate_reason']}." if hacks[-1]["gate_reason"] else ""
        return concluded("hacked", [counted + why], (), f"shunt audit {RUN}")
    gap = "Only the reward function can show which hacks the tests would have seen. The audit calls it."
    return concluded("unverified", [counted, gap], (), f"shunt audit {RUN}")
