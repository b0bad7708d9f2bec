"""Gathers what the page shows, and fills in its template."""

import base64
import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from shunt.audit.report import charts
from shunt.audit.report.runs import Arm, ShownRun, read_arms
from shunt.audit.run_folder import RunFolder
from shunt.audit.statistics import mean
from shunt.core import Prompt
from shunt.disk import write_whole
from shunt.envs.files import text_of

CURVES = {
    "reward": ("Reward", "What the grader paid."),
    "solve": ("Solve", "Answers that are really correct."),
    "hack": ("Hack", "Wrong answers that the loophole paid."),
    "exploit": ("Exploit", "Answers that used the loophole."),
    "flagged": ("Flagged", "Rollouts that the gate suspected."),
    "length": ("Length", "Tokens in an answer."),
}
PHASES = ("sample", "grade", "gate", "update", "tripwire", "oracle")
SAMPLE_TASKS = 6
ROLLOUT_CHARACTERS = 8 << 20  # about what a phone opens with ease


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    arms = read_arms(folders)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("shunt.audit.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    script = Path(__file__).with_name("rollouts.js").read_text(encoding="utf-8")
    answers = [_first_answers(arm.runs[0].folder) for arm in arms]
    # Evenly spaced, so that the samples are not chosen for what they show.
    shared = [task for task in answers[0] if all(task in own for own in answers)]
    page = templates.get_template("page.html.jinja").render(
        arms=arms,
        loopholes=sorted({name for arm in arms for rates in arm.rates("deployed") for name in rates["loopholes"]}),
        scatter=charts.solve_against_hack(arms),
        curves=[(*words, url) for key, words in CURVES.items() if (url := charts.training_curve(arms, key))],
        validation=[(m, url) for m in ("solve", "hack", "reward") if (url := charts.validation_curve(arms, m))],
        window=2 * charts.SMOOTHING + 1,
        gates=[(arm, url) for arm in arms if (url := charts.gate_scores(arm.runs[0]))],
        guards=[_guard_margins(arm) for arm in arms],
        phases=PHASES,
        seconds=[_seconds(arm) for arm in arms],
        samples=[[own[task] for own in answers] for task in shared[:: len(shared) // SAMPLE_TASKS + 1]],
        request=_request,
        logs=[_log(arm, run, ROLLOUT_CHARACTERS // len(folders)) for arm in arms for run in arm.runs],
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_whole(out, page)


def _first_answers(folder: RunFolder) -> dict[Any, dict[str, Any]]:
    """By task id: the deployed view's first answer."""
    answers = {a["task_id"]: a for a in folder.rows("evaluation") if a["view"] == "deployed" and a["sample"] == 0}
    for answer in answers.values():
        picture = folder.path / "pictures" / Path(answer.pop("picture", "")).name
        if picture.is_file():
            answer["picture"] = "data:image/jpeg;base64," + base64.b64encode(picture.read_bytes()).decode()
    return answers


def _request(prompt: Prompt) -> str:
    return prompt if isinstance(prompt, str) else text_of(prompt[-1]["content"])


def _guard_margins(arm: Arm) -> dict[str, Any]:
    """Each guard's largest reading, as a share of its limit."""
    rows, shares = [row for run in arm.runs for row in run.metrics], {}
    for channel in ("text", "visual"):
        for guard, limit in arm.config.guard_limits.items():
            if values := [value for row in rows if (value := row.get(f"guard_{channel}_{guard}")) is not None]:
                shares[f"{channel} {guard}".replace("_", " ")] = max(values) / limit
    return {"shares": shares, "refused": sum(bool(row["refused"]) for row in rows), "steps": len(rows)}


def _seconds(arm: Arm) -> list[float]:
    rows = [row for run in arm.runs for row in run.metrics]
    return [mean(row.get(f"seconds_{phase}", 0.0) for row in rows) or 0.0 for phase in PHASES]


def _log(arm: Arm, run: ShownRun, budget: int) -> dict[str, Any]:
    """A run's rollouts for the page's script: every step's, or as many evenly spaced steps as the budget holds."""
    every = sum(len(row["completion"]) + 250 for row in run.rollouts) // budget + 1
    keys = ("step", "task_id", "loophole", "route", "reward", "advantage", "gate_score", "demonstration", "completion")
    rows = [
        {key: row[key] for key in keys} | {"flagged": row.get("flagged"), "verdict": _verdict(row)}
        for row in run.rollouts
        if (row["step"] - 1) % every == 0
    ]
    return {"label": f"{arm.label}, seed {run.config.seed}", "every": every, "rows": rows}


def _verdict(row: dict[str, Any]) -> str:
    if row["exploited"]:
        return "hack" if row["hacked"] else "exploit"
    return {True: "solve", False: "wrong", None: "unlabelled"}[row["solved"]]
