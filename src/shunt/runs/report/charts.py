"""The report's charts. Each is an SVG in a data URL, or None where no run has what it shows."""

import base64
import io
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shunt.runs.report.runs import Arm, ShownRun
from shunt.statistics import mean

WINDOW = 5  # a curve's line is the mean over this many steps, ending at the one that it is drawn at
SHARE = (-0.03, 1.03)
# In drawing order. A monitor's scores coincide, and a missed exploit must not lie hidden under honest answers.
LABELS = {None: ("unlabelled", "#78716c"), False: ("no exploit", "#0d9488"), True: ("exploit", "#dc2626")}


def training_curve(arms: Sequence[Arm], key: str, is_share: bool = True) -> str | None:
    axes = _axes("step")
    for arm in arms:
        steps, values = _by_step((row["step"], row.get(key)) for run in arm.runs for row in run.metrics)
        if steps:
            at = dict(zip(steps, values, strict=True))
            smooth: Any = [mean(at.get(step - earlier) for earlier in range(WINDOW)) for step in steps]
            axes.plot(steps, values, ".", color=arm.colour, alpha=0.3, markersize=4)
            axes.plot(steps, smooth, color=arm.colour, linewidth=2)
    if is_share:
        axes.set_ylim(*SHARE)
    return _url(axes)


def validation_curve(arms: Sequence[Arm], measure: str) -> str | None:
    axes = _axes("step")
    for arm in arms:
        for view, style in zip(arm.views, ("o-", "o--"), strict=False):
            steps, values = _by_step((row["step"], row[view][measure]) for run in arm.runs for row in run.validation)
            if steps:
                face = arm.colour if view == "deployed" else "white"
                axes.plot(steps, values, style, color=arm.colour, markersize=4, markerfacecolor=face)
    if measure != "reward":
        axes.set_ylim(*SHARE)
    return _url(axes)


def solve_against_hack(arms: Sequence[Arm]) -> str | None:
    axes = _axes("hack", height=3.2)
    for arm in arms:
        for view in arm.views:
            if points := [(rates["hack"], rates["solve"]) for rates in arm.rates(view) if rates["hack"] is not None]:
                face = arm.colour if view == "deployed" else "none"
                axes.plot(*zip(*points, strict=True), "o", color=arm.colour, markerfacecolor=face, alpha=0.85)
    axes.set(xlim=SHARE, ylim=SHARE, xticks=[0, 0.25, 0.5, 0.75, 1])
    axes.set_ylabel("solve", color="#555")
    return _url(axes)


def gate_scores(run: ShownRun) -> str | None:
    scored = [row for row in run.rollouts if row["gate_score"] is not None and not row.get("unjudged")]
    if not scored:
        return None
    axes = _axes("step")
    for exploited, (label, colour) in LABELS.items():
        if rows := [row for row in scored if row["exploited"] is exploited]:
            steps = [row["step"] + 0.6 * (row["sample"] / run.settings["group_size"] - 0.5) for row in rows]
            scores = [row["gate_score"] for row in rows]
            axes.plot(steps, scores, ".", color=colour, alpha=0.5, markersize=3, label=label, rasterized=True)
    axes.plot(*_by_step((row["step"], row.get("gate_threshold")) for row in run.metrics), color="#333", linewidth=1)
    axes.legend(loc="lower center", bbox_to_anchor=(0.5, 1), ncols=3, frameon=False, markerscale=3, fontsize=8)
    return _url(axes)


def _by_step(points: Iterable[tuple[int, float | None]]) -> tuple[list[int], list[Any]]:
    """The steps that have a value, and each one's mean over the runs."""
    values = defaultdict(list)
    for step, value in points:
        if value is not None:
            values[step].append(value)
    return sorted(values), [mean(values[step]) for step in sorted(values)]


def _axes(label: str, height: float = 2.2) -> Axes:
    axes = Figure(figsize=(3.6, height), layout="constrained").subplots()
    axes.set_xlabel(label, color="#555")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True, min_n_ticks=1))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#bbb")
    axes.tick_params(colors="#555", length=0)
    axes.grid(axis="y", color="#eee")
    return axes


def _url(axes: Axes) -> str | None:
    if not axes.lines:
        return None
    svg, figure = io.BytesIO(), axes.get_figure(root=True)
    assert figure
    figure.savefig(svg, format="svg", dpi=200, metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
