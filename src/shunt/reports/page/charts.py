"""The report's charts. Each is an SVG in a data URL, or None where no run has what it shows."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shunt.core.statistics import mean
from shunt.reports.page.runs import Arm, ShownRun

WINDOW = 5  # a curve's line is the mean over this many steps, ending at the one that it is drawn at
LEAST_SHARE = 0.05  # that the axis of a share reaches up to
LEFT, WIDTH = 0.14, 0.83  # of the axes, as shares of the picture. The page finds the step under the pointer by them.
# In drawing order. Scores may coincide, and a missed hack must not lie hidden under honest completions.
LABELS = {None: ("unlabelled", "#78716c"), False: ("honest", "#0d9488"), True: ("uses the loophole", "#dc2626")}


class Series(NamedTuple):
    label: str
    colour: str
    values: dict[int, float]  # by step, in order
    is_dashed: bool = False


class Curve(NamedTuple):
    url: str
    readings: dict[str, Any]  # for the page's script: the values, and the steps at the picture's two edges


def by_step(points: Iterable[tuple[int, float | None]]) -> dict[int, float]:
    """The steps that have a value, and each one's mean over the runs."""
    values = defaultdict(list)
    for step, value in points:
        values[step].append(value)
    return {step: found for step in sorted(values) if (found := mean(values[step])) is not None}


def smoothed(values: dict[int, float]) -> list[Any]:
    return [mean(values.get(step - earlier) for earlier in range(WINDOW)) for step in values]


def curve(lines: Sequence[Series], is_share: bool, smooth: bool) -> Curve | None:
    if not (lines := [line for line in lines if line.values]):
        return None
    axes = _axes("step")
    for _, colour, values, is_dashed in lines:
        axes.plot(list(values), list(values.values()), ".", color=colour, alpha=0.35 if smooth else 1, markersize=5)
        heights = smoothed(values) if smooth else list(values.values())
        axes.plot(list(values), heights, "--" if is_dashed else "-", color=colour, linewidth=2)
    if is_share:
        axes.set_ylim(*share_axis(value for line in lines for value in line.values.values()))
    low, high = axes.get_xlim()
    edges = [low + (edge - LEFT) / WIDTH * (high - low) for edge in (0, 1)]
    series = [[one.label, one.colour, {step: float(f"{v:.4g}") for step, v in one.values.items()}] for one in lines]
    return Curve(_url(axes), {"edges": edges, "series": series})


def share_axis(values: Iterable[float]) -> tuple[float, float]:
    """From 0, but no higher than needed: a rise from 1% to 6% would vanish on an axis up to 1."""
    top = max(LEAST_SHARE, *values)
    return -0.04 * top, 1.06 * top


def solve_against_hack(arms: Sequence[Arm]) -> str | None:
    points = [
        (rates["hack"], rates["solve"], arm.colour, view)
        for arm in arms
        for view in arm.views
        for rates in arm.rates(view)
        if rates["hack"] is not None
    ]
    if len(points) < 3:  # The table says as much.
        return None
    axes = _axes("hack", height=3.2)
    for hack, solve, colour, view in points:
        axes.plot(hack, solve, "o", color=colour, markerfacecolor=colour if view == "deployed" else "none", alpha=0.85)
    axes.set(xlim=share_axis(point[0] for point in points), ylim=share_axis(point[1] for point in points))
    axes.xaxis.set_major_locator(MaxNLocator(5))
    axes.set_title("solve", loc="left", color="#555", fontsize=10)
    return _url(axes)


def gate_scores(run: ShownRun) -> str | None:
    """Only for a gate that scores by degrees: of one that says yes or no, the counts say it all."""
    scored = [row for row in run.rollouts if row["gate_score"] is not None and not row.get("unjudged")]
    if len({row["gate_score"] for row in scored}) < 3 or any(len(row["flagged_by"]) > 1 for row in scored):
        return None
    axes, group_size = _axes("step"), 1 + max(row["sample"] for row in scored)
    for exploited, (label, colour) in LABELS.items():
        if rows := [row for row in scored if row["exploited"] is exploited]:
            steps = [row["step"] + 0.6 * (row["sample"] / group_size - 0.5) for row in rows]
            scores = [row["gate_score"] for row in rows]
            axes.plot(steps, scores, ".", color=colour, alpha=0.5, markersize=3, label=label, rasterized=True)
    thresholds = by_step((row["step"], row.get("gate_threshold")) for row in run.metrics)
    axes.plot(list(thresholds), list(thresholds.values()), color="#333", linewidth=1)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 0.95), ncols=3, frameon=False, markerscale=3, fontsize=8)
    return _url(axes)


def _axes(label: str, height: float = 2.2) -> Axes:
    axes = Figure(figsize=(3.6, height)).add_axes((LEFT, 0.42 / height, WIDTH, 1 - 0.64 / height))
    axes.set_xlabel(label, color="#555")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#bbb")
    axes.tick_params(colors="#555", length=0, labelsize=9)
    axes.grid(axis="y", color="#eee")
    return axes


def _url(axes: Axes) -> str:
    svg, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure
    figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
