"""Gathers what the page shows, and fills in its template."""

import base64
import hashlib
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from shunt.core import Prompt
from shunt.data.messages import text_of
from shunt.disk import write_whole
from shunt.runs.folder import RunFolder
from shunt.runs.public import without_places
from shunt.runs.report import changes, charts, rollouts
from shunt.runs.report.glossary import GLOSSARY
from shunt.runs.report.runs import Arm, ShownRun, read_arms
from shunt.statistics import mean

CURVES = {  # by the key in metrics.jsonl: a title, a caption, and whether it is a share
    "reward": ("Reward", "The grader's, before any penalty.", False),
    "solve": ("Solve", "Answers that are really correct.", True),
    "hack": ("Hack", "Wrong answers that used the loophole.", True),
    "exploit": ("Exploit", "Answers that used the loophole.", True),
    "flagged": ("Flagged", "Rollouts that a gate suspected.", True),
    "doubtful": ("Doubtful", "Unflagged rollouts that resemble flagged ones.", True),
    "unjudged": ("Unjudged", "Rollouts that a gate could not judge.", True),
    "reward_std": ("Reward's deviation", "Over all of a step's rollouts.", False),
    "entropy": ("Entropy", "In nats a token. Near 0, answers stop varying.", False),
    "turns": ("Turns", "The model's, in an episode with tools.", False),
    "length": ("Length", "Tokens in an answer.", False),
}
HEADLINE = ("model", "tasks", "method", "steps", "prompts_per_step", "group_size")  # the header always gives these
PHASES = ("sample", "grade", "gate", "update", "tripwire", "oracle")
SAMPLE_TASKS = 6
ROLLOUT_CHARACTERS = 8 << 20  # about what a phone opens with ease


def write_report(folders: Sequence[RunFolder], out: Path) -> None:
    arms = read_arms(folders)
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("shunt.runs.report", "."), autoescape=True, undefined=jinja2.StrictUndefined
    )
    script = Path(__file__).with_name("rollouts.js").read_text(encoding="utf-8")
    runs = [(arm, run) for arm in arms for run in arm.runs]
    first = arms[0].first
    differing = [key for key, value in first.settings.items() if any(run.settings[key] != value for _, run in runs)]
    page = templates.get_template("page.html.jinja").render(
        arms=arms,
        common=_settings_in_words(first, [key for key in HEADLINE if key not in differing]),
        settings=[_settings_in_words(arm.first, differing) for arm in arms],
        same_tasks=len({run.folder.tasks_digest() for _, run in runs if run.summary}) <= 1,
        loopholes=sorted({name for arm in arms for rates in arm.rates("deployed") for name in rates["loopholes"]}),
        scatter=charts.solve_against_hack(arms),
        changes=[(arm, *found) for arm in arms if (found := changes.of_arm(arm))],
        curves=[
            (title, caption, url)
            for key, (title, caption, is_share) in (CURVES | _curves_of_parts(arms)).items()
            if (url := charts.training_curve(arms, key, is_share))
        ],
        validation=[(m, url) for m in ("solve", "hack", "reward") if (url := charts.validation_curve(arms, m))],
        window=charts.WINDOW,
        flag_counts=[(arm, rollouts.flag_counts(arm)) for arm in arms if arm.first.gate],
        gates=[(arm, url) for arm in arms if (url := charts.gate_scores(arm.first))],
        guards=[_guard_margins(arm) for arm in arms],
        phases=PHASES,
        seconds=[_seconds(arm) for arm in arms],
        samples=_samples(arms),
        logs=[rollouts.log_of(arm, run, ROLLOUT_CHARACTERS // len(runs)) for arm, run in runs],
        flags=rollouts.FLAGS,
        gate_flags=sorted({f"flagged by {gate}" for arm in arms for gate in arm.first.several_gates}),
        labels=rollouts.LABELS,
        glossary=GLOSSARY,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    write_whole(out, page)


def _curves_of_parts(arms: Sequence[Arm]) -> dict[str, tuple[str, str, bool]]:
    """Each reward and each gate, where a run has several."""
    curves = {}
    for run in (run for arm in arms for run in arm.runs):
        keys = dict.fromkeys(key for row in run.metrics for key in row)
        names = [found[1] for key in keys if (found := re.fullmatch(r"rewards/(.+)/mean", key))]
        for name in names if len(names) > 1 else ():
            curves[f"rewards/{name}/mean"] = (f"Reward {name}", "Its mean, before its weight.", False)
            curves[f"rewards/{name}/std"] = (f"Reward {name}", "Its deviation, before its weight.", False)
        for gate in run.several_gates:
            curves[f"flagged_{gate}"] = (f"Flagged by {gate}", "Rollouts that this gate suspected.", True)
    return curves


def _settings_in_words(run: ShownRun, keys: Sequence[str]) -> list[str]:
    def text(value: Any) -> str:
        if value in (None, ()):
            return "unset"
        return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    shown = without_places(run.settings)
    return [f"{key.replace('_', ' ')}: {text(shown[key])}" for key in keys]


def _samples(arms: Sequence[Arm]) -> list[tuple[str, list[dict[str, Any]]]]:
    """Held-out requests, each with the answers of the arms that were shown it."""
    by_task: dict[tuple[Any, str], dict[str, dict[str, Any]]] = {}
    for arm in arms:
        for run in [run for run in arm.runs if run.summary][:1]:
            for row in run.answers:
                if row["view"] == "deployed" and row["sample"] == 0:
                    answer = row | {"arm": arm, "seed": run.seed, "labels": rollouts.labels(row)}
                    answer["picture"] = run.folder.path / "pictures" / Path(row.get("picture", "")).name
                    by_task.setdefault((row["task_id"], _request(row["prompt"])), {})[arm.label] = answer
    # Evenly spaced, so that the samples are not chosen for what they show.
    chosen = list(by_task)[:: len(by_task) // SAMPLE_TASKS + 1]
    return [(task[1], [a | {"picture": _data_url(a["picture"])} for a in by_task[task].values()]) for task in chosen]


def _data_url(picture: Path) -> str | None:
    return "data:image/jpeg;base64," + base64.b64encode(picture.read_bytes()).decode() if picture.is_file() else None


def _request(prompt: Prompt) -> str:
    """A chat may end in a tool's result, or in the start of the answer."""
    if isinstance(prompt, str):
        return prompt
    return text_of(next((m for m in reversed(prompt) if m.get("role") == "user"), prompt[-1]).get("content") or "")


def _guard_margins(arm: Arm) -> dict[str, Any]:
    """Each guard's largest reading, as a share of its limit."""
    rows, shares = [row for run in arm.runs for row in run.metrics], {}
    for channel in ("text", "visual"):
        for guard, limit in arm.first.guard_limits.items():
            if values := [value for row in rows if (value := row.get(f"guard_{channel}_{guard}")) is not None]:
                shares[f"{channel} {guard}".replace("_", " ")] = max(values) / limit
    return {"shares": shares, "refused": sum(bool(row["refused"]) for row in rows), "steps": len(rows)}


def _seconds(arm: Arm) -> list[float]:
    rows = [row for run in arm.runs for row in run.metrics]
    return [mean(row.get(f"seconds_{phase}", 0.0) for row in rows) or 0.0 for phase in PHASES]
