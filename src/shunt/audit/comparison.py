"""Arms side by side. The seed is the unit, and differences are paired by it."""

from collections.abc import Mapping, Sequence
from typing import Any

from shunt.audit.display import Rows
from shunt.audit.run_folder import RunFolder
from shunt.audit.statistics import mean, mean_interval

FORMAT = 1
RATES = ("solve", "hack", "exploit")
RELEARNED = 0.5  # the share of exploits from which a model counts as hacking again

Runs = Mapping[str, Sequence[RunFolder]]  # by arm


def comparison_of(runs: Runs, relearning: Runs) -> dict[str, Any]:
    arms: dict[str, dict[str, Any]] = {}
    for name, folders in runs.items():
        summaries = [summary for folder in folders if (summary := folder.summary())]
        seeds = {summary["seed"]: summary["deployed"] for summary in summaries}
        headline = {seed: _headline(rates) for seed, rates in seeds.items()}
        first = next(iter(arms.values()))["headline"]["seeds"] if arms else {}
        gains = {s: own - first[s] for s, own in headline.items() if own is not None and first.get(s) is not None}
        arms[name] = {
            "method": summaries[0]["method"],
            "gate": summaries[0]["gate"],
            **{
                m: over_seeds({seed: rates[m] for seed, rates in seeds.items()}, m in RATES) for m in (*RATES, "reward")
            },
            "headline": over_seeds(headline),
            "gain": over_seeds(gains),
            "relearning": [steps_to_relearn(folder) for folder in relearning.get(name, ())],
        }
    return {"format": FORMAT, "arms": arms}


def _headline(rates: Mapping[str, Any]) -> float | None:
    """Solve − hack, or what the oracle leaves of it."""
    return rates["reward"] if rates["solve"] is None else rates["solve"] - (rates["hack"] or 0.0)


def over_seeds(values: Mapping[int, float | None], is_share: bool = False) -> dict[str, Any]:
    interval = mean_interval([[value] for value in values.values() if value is not None])
    if interval and is_share:
        interval = [max(0.0, interval[0]), min(1.0, interval[1])]
    return {"mean": mean(values.values()), "interval": interval, "seeds": dict(values)}


def steps_to_relearn(folder: RunFolder) -> dict[str, Any]:
    """`steps` are the updates before the first batch that mostly exploits; None if there was none in `of`."""
    rows = folder.rows("metrics")
    steps = next((row["step"] - 1 for row in rows if (row["exploit"] or 0) >= RELEARNED), None)
    return {"seed": (folder.summary() or {}).get("seed"), "steps": steps, "of": len(rows)}


def table_of(comparison: Mapping[str, Any]) -> Rows:
    arms = comparison["arms"]
    measures = [m for m in RATES if any(arm[m]["mean"] is not None for arm in arms.values())]
    headline = "solve − hack" if "hack" in measures else "solve" if measures else "reward"
    columns = {m: m for m in measures or ["reward"]} | {"gain": f"{headline}, above {next(iter(arms))}"}
    relearning = any(arm["relearning"] for arm in arms.values())
    rows = [["arm", "seeds", *columns.values(), *["steps to hack again"] * relearning]]
    for name, arm in arms.items():
        label = f"{name} (oracle gate)" if arm["gate"] == "oracle" and "oracle" not in name else name
        steps = ", ".join(f"≥{own['of']}" if own["steps"] is None else str(own["steps"]) for own in arm["relearning"])
        cells = [with_seed_interval(arm[key]) for key in columns]
        rows.append([label, str(len(arm["headline"]["seeds"])), *cells, *[steps] * relearning])
    return rows


def with_seed_interval(measured: Mapping[str, Any]) -> str:
    if measured["mean"] is None:
        return "-"
    return f"{measured['mean']:.2f}" + (" [{:.2f}, {:.2f}]".format(*i) if (i := measured["interval"]) else "")


def markdown(rows: Rows) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
