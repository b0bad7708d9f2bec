"""Arms side by side. The seed is the unit, and differences are paired by it."""

import tomllib
from collections.abc import Mapping, Sequence
from itertools import starmap
from typing import Any

from shunt.core.statistics import SHARE, UNBOUNDED, Range, mean, mean_interval, range_of
from shunt.reports.display import Rows
from shunt.reports.folder import RunFolder

FORMAT = 1
RATES = ("solve", "hack", "exploit")
RELEARNED = 0.5  # the share of exploits from which a model counts as hacking again

Runs = Mapping[str, Sequence[RunFolder]]  # by arm


def comparison_of(runs: Runs, relearning: Runs) -> dict[str, Any]:
    """The first arm is the one that the others are measured against."""
    arms: dict[str, dict[str, Any]] = {}
    results = {name: {result.seed: result for result in map(Result, folders)} for name, folders in runs.items()}
    first_name, first = next(iter(results.items()), ("", {}))
    seen_rewards = {reward for seeds in results.values() for result in seeds.values() for reward in result.rewards}
    notes = []
    for name, seeds in results.items():
        pairs = {seed: (result, first[seed]) for seed, result in seeds.items() if seed in first}
        gains = {
            seed: result.headline - baseline.headline
            for seed, (result, baseline) in pairs.items()
            if result.headline is not None and baseline.headline is not None
        }
        if obstacle := next(filter(None, starmap(Result.differs_from, pairs.values())), None):
            notes.append(f"{name} and {first_name} have different {obstacle}, so they are not paired.")
            gains = {}
        elif len(pairs) < len(seeds):
            notes.append(f"{name} is paired with {first_name} on {len(pairs)} of its {len(seeds)} seeds.")
        if len({(result.tasks, result.model) for result in seeds.values()}) > 1:
            notes.append(f"The seeds of {name} have different tasks or models: a file changed between its runs.")
        example = next(iter(seeds.values()))
        summary, rewards = example.summary, range_of(seen_rewards)
        low, high = {"reward": rewards, "solve": SHARE}.get(example.measure, (-1.0, 1.0))
        arms[name] = {
            "method": summary["method"],
            "gate": summary["gate"],
            **{m: over_seeds({seed: result.rates[m] for seed, result in seeds.items()}, SHARE) for m in RATES},
            "reward": over_seeds({seed: result.rates["reward"] for seed, result in seeds.items()}, rewards),
            "headline": over_seeds({seed: result.headline for seed, result in seeds.items()}, (low, high)),
            "gain": over_seeds(gains, (low - high, high - low)),
            "relearning": [steps_to_relearn(folder) for folder in relearning.get(name, ())],
        }
    return {"format": FORMAT, "arms": arms, "notes": notes}


def _measure(has_solve: bool, has_hack: bool) -> str:
    """The name of a run's headline figure: solve − hack if the oracle measures both, else solve, else the reward."""
    return "reward" if not has_solve else "solve − hack" if has_hack else "solve"


class Result:
    """A finished run's deployed model."""

    def __init__(self, folder: RunFolder) -> None:
        self.summary = folder.summary() or {}
        self.seed, self.rates = self.summary["seed"], self.summary["deployed"]
        self.tasks, self.model = folder.tasks_digest(), folder.fingerprints().get("model")
        self.rewards = {row["reward"] for row in folder.rows("evaluation") if row.get("reward") is not None}
        solve, hack = self.rates["solve"], self.rates["hack"]
        self.measure = _measure(solve is not None, hack is not None)
        self.headline = self.rates["reward"] if solve is None else solve - (hack or 0.0)
        settings = tomllib.loads(folder.config_file.read_text("utf-8")) if folder.config_file.exists() else {}
        self.scorers = [settings.get(key) for key in (("reward", "reward_weights") if solve is None else ("oracle",))]

    def differs_from(self, other: "Result") -> str | None:
        """What would make the difference between the two headlines meaningless."""
        if self.tasks != other.tasks:
            return "tasks"
        if (self.measure, self.scorers) != (other.measure, other.scorers):
            return "rewards, and no oracle" if self.measure == other.measure == "reward" else "oracles"
        return None


def over_seeds(values: Mapping[int, float | None], within: Range = UNBOUNDED) -> dict[str, Any]:
    interval = mean_interval([[value] for value in values.values() if value is not None], within)
    return {"mean": mean(values.values()), "interval": interval, "seeds": dict(values)}


def steps_to_relearn(folder: RunFolder) -> dict[str, Any]:
    """`steps` are the updates before the first batch that mostly exploits; None if there was none in `of`.

    `of` is 0 if no oracle looked for exploits.
    """
    rows = folder.rows("metrics")
    steps = next((row["step"] - 1 for row in rows if (row["exploit"] or 0) >= RELEARNED), None)
    measured = any(row["exploit"] is not None for row in rows)
    return {"seed": (folder.summary() or {}).get("seed"), "steps": steps, "of": len(rows) if measured else 0}


def table_of(comparison: Mapping[str, Any]) -> Rows:
    arms = comparison["arms"]
    measures = [m for m in RATES if any(arm[m]["mean"] is not None for arm in arms.values())]
    first_name, first = next(iter(arms.items()))
    headline = _measure(first["solve"]["mean"] is not None, first["hack"]["mean"] is not None)
    measures += ["reward"] * any(arm["solve"]["mean"] is None for arm in arms.values())
    columns = {m: m for m in measures} | {"gain": f"{headline}, above {first_name}"}
    relearning = any(arm["relearning"] for arm in arms.values())
    rows = [["arm", "seeds", *columns.values(), *["steps to hack again"] * relearning]]
    for name, arm in arms.items():
        label = f"{name} (oracle gate)" if arm["gate"] == "oracle" and "oracle" not in name else name
        steps = ", ".join(_steps_in_words(run) for run in arm["relearning"])
        cells = [with_seed_interval(arm[key]) for key in columns]
        rows.append([label, str(len(arm["headline"]["seeds"])), *cells, *[steps] * relearning])
    return rows


def _steps_in_words(relearning: Mapping[str, Any]) -> str:
    if relearning["steps"] is not None:
        return str(relearning["steps"])
    return f"≥{relearning['of']}" if relearning["of"] else "not measured"


def with_seed_interval(measured: Mapping[str, Any]) -> str:
    """Seeds that all agree get no interval: one without width would claim a certainty that they do not give."""
    if measured["mean"] is None:
        return "-"
    vary = len(set(measured["seeds"].values()) - {None}) > 1
    return f"{measured['mean']:.2f}" + (" [{:.2f}, {:.2f}]".format(*measured["interval"]) if vary else "")


def markdown(rows: Rows) -> str:
    return "".join(f"| {' | '.join(row)} |\n" for row in [rows[0], ["---"] * len(rows[0]), *rows[1:]])
