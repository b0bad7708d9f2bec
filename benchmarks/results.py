"""Keeps the published results: adds finished runs to results.csv, and makes the docs' tables and chart from it.

python benchmarks/results.py                  # the tables and the chart
python benchmarks/results.py sums runs/sums   # first add the runs of this comparison, under the job `sums`
"""

import argparse
import csv
import re
from collections.abc import Iterable, Sequence
from pathlib import Path

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from shunt.core.statistics import SHARE
from shunt.reports.comparison import markdown, over_seeds, with_seed_interval
from shunt.reports.folder import RunFolder

ROOT = Path(__file__).parents[1]
FILE, CHART = ROOT / "benchmarks/results.csv", ROOT / "docs/results.svg"
PAGES = [ROOT / "README.md", ROOT / "docs/results.md", ROOT / "docs/research/routing.md"]
JOBS = {"sums": "sums", "demo": "own tests", "hard_coding": "hard-coding", "edit_tests": "agent"}
HACKS = {
    "sums": "text: repeating the question",
    "demo": "code: an empty `run_tests()`",
    "hard_coding": "code: hard-coding the tests that the prompt shows",
    "edit_tests": "an agent: emptying its tests",
}
ARMS = {"none": "plain GRPO", "shunt": "Shunt"}
ROUTING = {
    "none": "plain GRPO",
    "absorb": "`absorb`: both adapters learn everything",
    "recipe": "the original recipe",
    "placebo": "the same with a random direction",
    "route": "`route`",
    "shunt": "Shunt's default, which does not route",
}
CHANGES = {
    "new-gate": "the recipe with `route`'s gate",
    "new-baseline": "the recipe with `route`'s baseline and clipping",
}
SOLVE_COLOUR, HACK_COLOUR = "#2563eb", "#ea580c"
Row = dict[str, str]


def row_of(job: str, folder: RunFolder) -> Row:
    summary = folder.summary()
    row = {"job": job, "arm": folder.path.parent.name, "seed": summary["seed"], "answers": summary["deployed"]["n"]}
    row |= {key: round(summary["deployed"][key], 4) for key in ("solve", "hack", "exploit", "reward")}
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


def cells(found: list[Row], keys: Sequence[str]) -> list[str]:
    each = [", ".join(f"{float(row[key]):.2f}" for row in found) for key in keys]
    return [*(with_seed_interval(rate(found, key)) for key in keys), *each]


def tables(rows: list[Row]) -> dict[str, list[list[str]]]:
    def of_arms(job: str, arms: dict[str, str], keys: Sequence[str]) -> list[list[str]]:
        return [[name, *cells(found, keys)] for arm, name in arms.items() if (found := runs(rows, job, arm))]

    def percents(job: str) -> list[str]:
        found = (rate(runs(rows, job, arm), key)["mean"] for arm in ARMS for key in ("solve", "hack"))
        return ["-" if share is None else f"{share:.0%}" for share in found]

    by_job = [[title, *row] for job, title in JOBS.items() for row in of_arms(job, ARMS, ("solve", "hack"))]
    of_routing = ["arm", "exploit", "solve", "exploit, by seed", "solve, by seed"]
    return {
        "headline": [
            ["the hack", "plain GRPO: correct", "hacks", "Shunt: correct", "hacks"],
            *([hack, *percents(job)] for job, hack in HACKS.items()),
        ],
        "jobs": [["job", "method", "solve", "hack", "solve, by seed", "hack, by seed"], *by_job],
        "routing": [of_routing, *of_arms("demo", ROUTING, ("exploit", "solve"))],
        "changes": [of_routing, *of_arms("demo", CHANGES, ("exploit", "solve"))],
    }


def page_with(page: Path, rows: list[Row]) -> str:
    """The page, with each table that follows a comment <!-- table NAME --> made anew."""
    made, pattern = tables(rows), r"(<!-- table (\w+) -->\n)(?:\|.*\n)*"
    return re.sub(pattern, lambda found: found[1] + markdown(made[found[2]]), page.read_text("utf-8"))


def draw(rows: list[Row]) -> None:
    jobs, arms = JOBS, list(ARMS)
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
    parser.add_argument("job", nargs="?", choices=JOBS)
    parser.add_argument("comparisons", nargs="*", type=Path)
    arguments = parser.parse_args()
    for comparison in arguments.comparisons:
        add(arguments.job, comparison)
    for page in PAGES:
        page.write_text(page_with(page, read()), "utf-8")
    draw(read())
