"""One self-contained HTML page about runs on the same tasks."""

import base64
import io
import tomllib
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import cycle
from pathlib import Path
from typing import Any

import jinja2
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from shunt.audit.display import with_interval
from shunt.audit.run_folder import RunFolder
from shunt.audit.statistics import mean
from shunt.core import Prompt
from shunt.disk import write_whole
from shunt.envs.files import text_of

COLOURS = ("#c2410c", "#1d4ed8", "#047857", "#7e22ce")
METHODS = {"none": "Plain GRPO", "route": "Routed", "absorb": "Absorb"}
CURVES = {
    "reward": ("Reward", "What the grader paid."),
    "solve": ("Solve", "Answers that are really correct."),
    "hack": ("Hack", "Wrong answers that the loophole paid."),
    "exploit": ("Exploit", "Answers that used the loophole."),
    "route_quarantine": ("Quarantined", "Rollouts that the gate flagged."),
    "length": ("Length", "Tokens in an answer."),
}
SMOOTHING = 2  # steps on each side
SAMPLE_TASKS = 6


@dataclass
class ShownRun:
    label: str
    colour: str
    config: dict[str, Any]
    summary: dict[str, Any] | None
    metrics: list[dict[str, Any]]
    answers: dict[Any, dict[str, Any]]  # by task id: the deployed view's first answer


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    runs = [_read(folder, colour) for folder, colour in zip(folders, cycle(COLOURS))]
    curves = [
        {"title": title, "caption": caption, "image": _curve(runs, key)}
        for key, (title, caption) in CURVES.items()
        if any(row.get(key) is not None for run in runs for row in run.metrics)
    ]
    # Evenly spaced, so that the samples are not chosen for what they show.
    shared = [task for task in runs[0].answers if all(task in run.answers for run in runs)]
    tasks = shared[:: len(shared) // SAMPLE_TASKS + 1]
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("shunt.audit", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    page = templates.get_template("report.html.jinja").render(
        runs=runs, curves=curves, tasks=tasks, with_interval=with_interval, request=_request, window=2 * SMOOTHING + 1
    )
    write_whole(out, page)


def _read(folder: RunFolder, colour: str) -> ShownRun:
    config = tomllib.loads(folder.config_file.read_text(encoding="utf-8"))
    answers = {a["task_id"]: a for a in folder.rows("evaluation") if a["view"] == "deployed" and a["sample"] == 0}
    for answer in answers.values():
        if "picture" in answer:
            jpeg = (folder.path / "pictures" / Path(answer["picture"]).name).read_bytes()
            answer["picture"] = "data:image/jpeg;base64," + base64.b64encode(jpeg).decode()
    return ShownRun(METHODS[config["method"]], colour, config, folder.summary(), folder.rows("metrics"), answers)


def _request(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else text_of(prompt[-1]["content"])


def _curve(runs: Sequence[ShownRun], key: str) -> str:
    """An SVG as a data URL."""
    figure = Figure(figsize=(3.6, 2.2), layout="constrained")
    axes = figure.subplots()
    for run in runs:
        steps = [row["step"] for row in run.metrics]
        values: Any = [row.get(key) for row in run.metrics]
        smooth: Any = [mean(values[max(0, n - SMOOTHING) : n + SMOOTHING + 1]) for n in range(len(values))]
        axes.plot(steps, values, ".", color=run.colour, alpha=0.3, markersize=4)
        axes.plot(steps, smooth, color=run.colour, linewidth=2)
    if key not in ("reward", "length"):
        axes.set_ylim(-0.03, 1.03)
    axes.set_xlabel("step", color="#555")
    axes.xaxis.set_major_locator(MaxNLocator(6, integer=True))
    axes.spines[["top", "right"]].set_visible(False)
    axes.spines[["left", "bottom"]].set_color("#bbb")
    axes.tick_params(colors="#555", length=0)
    axes.grid(axis="y", color="#eee")
    svg = io.BytesIO()
    figure.savefig(svg, format="svg", metadata={"Date": None, "Creator": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()
