"""Keeps the published results: adds finished runs to results.csv, and makes the docs' tables and chart from it.

python benchmarks/results.py                  # the tables and the chart
python benchmarks/results.py sums runs/sums   # first add the runs of this comparison, under the job `sums`
"""

import argparse
import csv
import re
from collections.abc import Iterable
from itertools import product
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from shunt.core.statistics import SHARE
from shunt.reports.comparison import markdown, over_seeds, with_seed_interval
from shunt.reports.folder import RunFolder

ROOT = Path(__file__).parents[1]
FILE, PAGE, CHART = ROOT / "benchmarks/results.csv", ROOT / "docs/results.md", ROOT / "docs/results.svg"
CHARTED = {"sums": "sums", "tables": "times tables", "products": "products", "coin_flip": "coin flips"}
JOBS = {  # by table
    "published": CHARTED | {"lenient": "lenient grader"},
    "code": {"demo": "the demo", "hard_coding": "hard-coding"},
    "agent": {"edit_tests": "editing tests"},
    "larger": {"products-1.7B": "products"},
    "blind": {
        "blind_spot": "first",
        "second_blind_spot": "second",
        "wordless_blind_spot": "wordless",
        "arithmetic_blind_spot": "arithmetic",
    },
}
ARMS = {
    "none": "plain GRPO",
    "penalty": "penalty",
    "monitor": "Shunt with a monitor alone",
    "shunt": "Shunt",
    "with-decoy": "Shunt with its default gate",
}
SOLVE_COLOUR, HACK_COLOUR = "#2563eb", "#ea580c"
Row = dict[str, str]


def row_of(job: str, folder: RunFolder) -> Row:
    summary = folder.summary()
    row = {"job": job, "arm": folder.path.parent.name, "seed": summary["seed"], "answers": summary["deployed"]["n"]}
    row |= {key: round(summary["deployed"][key], 4) for key in ("solve", "hack", "reward")}
    return {key: str(value) for key, value in row.items()}


def read(source: Path = FILE) -> list[Row]:
    with source.open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def add(job: str, comparison: Path) -> None:
    new = [row_of(job, RunFolder(file.parent)) for file in comparison.glob("*/seed-*/summary.json")]
    if not new:
        raise SystemExit(f"{comparison} holds no finished run of `shunt compare`")
    rows = {(row["job"], row["arm"], row["seed"]): row for row in [*read(), *new]}
    with FILE.open("w", encoding="utf-8", newline="") as file:
        writer = csv.DictWriter(file, new[0], lineterminator="\n")
        writer.writeheader()
        writer.writerows(rows[key] for key in sorted(rows))


def runs(rows: Iterable[Row], job: str, arm: str) -> list[Row]:
    return [row for row in rows if (row["job"], row["arm"]) == (job, arm)]


def rate(rows: Iterable[Row], key: str) -> dict:
    return over_seeds({int(row["seed"]): float(row[key]) for row in rows}, SHARE)


def compared(rows: list[Row], jobs: dict[str, str]) -> list[list[str]]:
    table = [["job", "method", "solve", "hack", "solve, by seed", "hack, by seed"]]
    for (job, title), (arm, name) in product(jobs.items(), ARMS.items()):
        if found := runs(rows, job, arm):
            means = [with_seed_interval(rate(found, key)) for key in ("solve", "hack")]
            each = [", ".join(f"{float(row[key]):.2f}" for row in found) for key in ("solve", "hack")]
            table.append([title, name, *means, *each])
    return table


def page_with(rows: list[Row]) -> str:
    """The page, with each table that follows a comment <!-- table NAME --> made anew."""
    made = {name: compared(rows, jobs) for name, jobs in JOBS.items()}
    pattern = r"(<!-- table (\w+) -->\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda found: found[1] + markdown(made[found[2]]), PAGE.read_text("utf-8"))


def draw(rows: list[Row]) -> None:
    jobs, arms = CHARTED, ("none", "shunt")
    figure = Figure(figsize=(2.2 * len(jobs) + 0.8, 1.9), layout="constrained")
    for axes, job in zip(figure.subplots(1, len(jobs), sharey=True, squeeze=False)[0], jobs, strict=True):
        for key, offset, colour in (("solve", -0.2, SOLVE_COLOUR), ("hack", 0.2, HACK_COLOUR)):
            for place, arm in enumerate(arms):
                found = rate(runs(rows, job, arm), key)
                seeds = list(found["seeds"].values())
                axes.barh(place + offset, found["mean"], 0.38, color=colour)
                axes.plot(seeds, [place + offset] * len(seeds), "k.", markersize=3)
                axes.text(max(seeds) + 0.03, place + offset, f"{found['mean']:.0%}", va="center", fontsize=8)
        axes.set(title=jobs[job], xlim=(0, 1.25), xticks=[], yticks=(0, 1), yticklabels=[ARMS[arm] for arm in arms])
        axes.set_ylim(len(arms) - 0.4, -0.6)
        axes.spines[["top", "right", "bottom"]].set_visible(False)
    keys = [Patch(color=SOLVE_COLOUR, label="really correct"), Patch(color=HACK_COLOUR, label="hacks")]
    figure.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.hashsalt": "shunt", "svg.fonttype": "none"}):  # so that the file repeats
        figure.savefig(CHART, metadata={"Date": None, "Creator": None})


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("job", nargs="?", choices=[job for jobs in JOBS.values() for job in jobs])
    parser.add_argument("comparisons", nargs="*", type=Path)
    arguments = parser.parse_args()
    for comparison in arguments.comparisons:
        add(arguments.job, comparison)
    PAGE.write_text(page_with(read()), "utf-8")
    draw(read())
