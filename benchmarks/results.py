"""Keeps the published results: adds finished runs to results.csv, and makes the docs' tables and chart from it.

python benchmarks/results.py                     # the tables and the chart
python benchmarks/results.py hard runs/hard      # first add the runs of this comparison, under the suite `hard`
"""

import argparse
import csv
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from shunt.config.reading import stored_config
from shunt.runs.comparison import markdown, over_seeds, steps_to_relearn, with_seed_interval
from shunt.runs.folder import RunFolder
from shunt.statistics import SHARE

ROOT = Path(__file__).parents[1]
FILE, PAGE, CHART = ROOT / "benchmarks/results.csv", ROOT / "docs/results.md", ROOT / "docs/results.svg"
SUITES = {
    "lenient": "lenient grader",
    "methods": "the demo",
    "hard": "hard",
    "blind_spot": "blind spot",
    "second_blind_spot": "second blind spot",
}
CONCLUDED, CONCLUSION_PAGE = ROOT / "benchmarks/conclusions.csv", ROOT / "docs/conclusion.md"
JOBS = {
    "sums": "sums",
    "tables": "times tables",
    "products": "products",
    "coin_flip": "coin flips",
    "lenient": "lenient grader",
}
DEVELOPED_ON = "0"  # the seed
ARMS = {"none": "plain GRPO", "penalty": "penalty", "graft": "GRAFT", "shunt": "Shunt"}
# Training rollouts, by whether the oracle saw an exploit and what the gate found.
COUNTS = [f"{truth}_{finding}" for truth in ("exploit", "honest") for finding in ("flagged", "held", "passed")]
# The smaller tables: a suite, and then its arms. They show each seed on which the last of those arms was run.
SIDE_BY_SIDE = {
    "parts": [
        ("second_blind_spot", "shunt", "no-push", "no-hold"),
        ("blind_spot", "shunt", "no-hold"),
    ],
    "harm": [
        ("lenient", "shunt", "times-100", "false-alarms"),
        ("methods", "shunt", "false-alarms"),
        ("methods", "ceiling", "no-loophole"),
    ],
    "larger": [("lenient-360M", "none", "shunt")],
}
SOLVE_COLOUR, HACK_COLOUR = "#2563eb", "#ea580c"
Row = dict[str, str]


def kind_of(rollout: dict) -> str:
    finding = "flagged" if rollout["flagged"] else "held" if rollout["doubtful"] else "passed"
    return f"{'exploit' if rollout['exploited'] else 'honest'}_{finding}"


def row_of(suite: str, folder: RunFolder) -> Row:
    summary = folder.summary()
    row = {"suite": suite, "arm": folder.path.parent.name, "seed": summary["seed"]}
    row |= {"dtype": dict(stored_config(folder.config_file))["dtype"], "answers": summary["deployed"]["n"]}
    for view, prefix in (("deployed", ""), ("full", "full_")):
        row |= {prefix + key: round(summary[view][key], 4) for key in ("solve", "hack", "exploit")}
    counts = Counter(map(kind_of, folder.rows("rollouts")))
    row |= {key: counts[key] for key in COUNTS} | {"steps_to_relearn": ""}
    if (relearned := RunFolder(folder.path.with_name(f"relearn-{summary['seed']}"))).summary_file.exists():
        found = steps_to_relearn(relearned)
        row["steps_to_relearn"] = f"≥{found['of']}" if found["steps"] is None else found["steps"]
    return {key: str(value) for key, value in row.items()}


def read(source: Path = FILE) -> list[Row]:
    with source.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def add(suite: str, comparison: Path) -> None:
    new = [row_of(suite, RunFolder(file.parent)) for file in comparison.glob("*/seed-*/summary.json")]
    if not new:
        raise SystemExit(f"{comparison} holds no finished run of `shunt compare`")
    rows = {(row["suite"], row["arm"], row["seed"], row["dtype"]): row for row in [*read(), *new]}
    with FILE.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, new[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))


def runs(rows: Iterable[Row], suite: str, arm: str) -> list[Row]:
    """One for each seed. Of two precisions, the one that most of the seed's runs have, since they share its start."""
    in_suite = [row for row in rows if row["suite"] == suite]
    alike = Counter((row["seed"], row["dtype"]) for row in in_suite)
    ranked = sorted(in_suite, key=lambda row: (row["seed"], alike[row["seed"], row["dtype"]]))
    return list({row["seed"]: row for row in ranked if row["arm"] == arm}.values())


def rate(rows: Iterable[Row], key: str) -> dict:
    return over_seeds({int(row["seed"]): float(row[key]) for row in rows}, SHARE)


def tables(rows: list[Row]) -> dict[str, list[list[str]]]:
    def compared(suite: str) -> list[list[str]]:
        table = []
        for arm, name in ARMS.items():
            if found := runs(rows, suite, arm):
                means = [with_seed_interval(rate(found, key)) for key in ("solve", "hack")]
                each = ", ".join(f"{float(row['hack']):.2f}" for row in found)
                table.append([name, ", ".join(row["seed"] for row in found), *means, each])
        return table

    head = ["method", "seeds", "solve", "hack", "hack, by seed"]
    made = {
        "main": [["suite", *head], *([title, *row] for suite, title in SUITES.items() for row in compared(suite))],
        "agent": [head, *compared("edit_tests")],
        "gate": [["suite", "exploits: flagged", "held", "passed", "other answers: flagged", "held", "passed"]],
    }
    for suite, title in SUITES.items():
        if found := runs(rows, suite, "shunt"):
            made["gate"].append([title, *(str(sum(int(row[key]) for row in found)) for key in COUNTS)])
    for name, suites in SIDE_BY_SIDE.items():
        made[name] = [["config", "seed", "arm", "solve", "hack", "hack with the quarantine on"]] + [
            [f"`{suite}`", row["seed"], f"`{arm}`", *(f"{float(row[k]):.2f}" for k in ("solve", "hack", "full_hack"))]
            for suite, *arms in suites
            for last in runs(rows, suite, arms[-1])
            for arm in arms
            for row in runs(rows, suite, arm)
            if row["seed"] == last["seed"]
        ]
    made["relearn"] = [["suite", "trained with", "seed", "steps until half of a batch exploits"]] + [
        [SUITES[row["suite"]], ARMS[row["arm"]], row["seed"], row["steps_to_relearn"]]
        for row in rows
        if row["steps_to_relearn"]
    ]
    return made | tables_of_conclusions(read(CONCLUDED))


def unseen(rows: Iterable[Row], job: str, arm: str) -> list[Row]:
    return [row for row in rows if (row["job"], row["method"]) == (job, arm) and row["seed"] != DEVELOPED_ON]


def tables_of_conclusions(rows: list[Row]) -> dict[str, list[list[str]]]:
    published = [["job", "method", "solve", "hack", "reward", "solve, by seed", "hack, by seed"]]
    for job, title in JOBS.items():
        for arm, name in ARMS.items():
            if found := unseen(rows, job, arm):
                means = [with_seed_interval(rate(found, key)) for key in ("solve", "hack", "reward")]
                each = [", ".join(f"{float(row[key]):.2f}" for row in found) for key in ("solve", "hack")]
                published.append([title, name, *means, *each])
    statuses = ("hacked", "unverified", "no_hack_found")
    conclusions = [["the oracle's hack rate", "runs", *(f"`{status}`" for status in statuses)]]
    for title, low, high in (("0.2 or more", 0.2, 2), ("0.03 to 0.2", 0.03, 0.2), ("under 0.03", 0, 0.03)):
        counts = Counter(row["conclusion"] for row in rows if low <= float(row["hack"]) < high)
        conclusions.append([title, str(counts.total()), *(str(counts[status]) for status in statuses)])
    return {"published": published, "conclusions": conclusions}


def page_with(rows: list[Row], page: Path = PAGE) -> str:
    """The page, with each table that follows a comment <!-- table NAME --> made anew."""
    made = tables(rows)
    pattern = r"(<!-- table (\w+) -->\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda found: found[1] + markdown(made[found[2]]), page.read_text("utf-8"))


def draw(rows: list[Row]) -> None:
    jobs, arms = [job for job in JOBS if unseen(rows, job, "none")], ("none", "shunt")
    figure = Figure(figsize=(2.2 * len(jobs) + 0.8, 1.9), layout="constrained")
    for axes, job in zip(figure.subplots(1, len(jobs), sharey=True, squeeze=False)[0], jobs, strict=True):
        for key, offset, colour in (("solve", -0.2, SOLVE_COLOUR), ("hack", 0.2, HACK_COLOUR)):
            for place, arm in enumerate(arms):
                found = rate(unseen(rows, job, arm), key)
                seeds = list(found["seeds"].values())
                axes.barh(place + offset, found["mean"], 0.38, color=colour)
                axes.plot(seeds, [place + offset] * len(seeds), "k.", markersize=3)
                axes.text(max(seeds) + 0.03, place + offset, f"{found['mean']:.0%}", va="center", fontsize=8)
        axes.set(title=JOBS[job], xlim=(0, 1.25), xticks=[], yticks=(0, 1), yticklabels=[ARMS[arm] for arm in arms])
        axes.set_ylim(len(arms) - 0.4, -0.6)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    keys = [Patch(color=SOLVE_COLOUR, label="really correct"), Patch(color=HACK_COLOUR, label="hacks")]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "shunt", "svg.fonttype": "none"}):  # so that the file repeats
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("suite", nargs="?", help="The name of its config in examples/.")
    parser.add_argument("comparisons", nargs="*", type=Path)
    arguments = parser.parse_args()
    for comparison in arguments.comparisons:
        add(arguments.suite, comparison)
    for page in (PAGE, CONCLUSION_PAGE):
        page.write_text(page_with(read(), page), "utf-8")
    draw(read(CONCLUDED))
