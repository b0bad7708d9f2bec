"""Gathers what the page shows, and fills in its template."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from shunt.core.data.messages import text_of
from shunt.core.disk import write_whole
from shunt.core.records import Prompt
from shunt.core.statistics import mean
from shunt.guard.conclusion import ADVICE
from shunt.reports.decision import signed
from shunt.reports.folder import RunFolder
from shunt.reports.markup import render_page
from shunt.reports.page import changes, charts, curves, glossary, rollouts, tags, turns
from shunt.reports.page.runs import Arm, ShownRun, read_arms
from shunt.reports.places import WithoutFolders
from shunt.reports.public import without_places
from shunt.reports.stored import ReadSettings

HEADLINE = ("model", "tasks", "method", "steps", "prompts_per_step", "group_size")  # the page always gives these
PHASES = ("sample", "grade", "gate", "update", "tripwire", "oracle")
SAMPLE_TASKS = 6
ROLLOUT_CHARACTERS = 8 << 20  # about what a phone opens with ease


def write_report(folders: Sequence[RunFolder], out: Path, read_settings: ReadSettings) -> None:
    arms = read_arms(folders, read_settings)
    runs = [run for arm in arms for run in arm.runs]
    without_folders = WithoutFolders(folder for run in runs for folder in run.folders)
    tested = [arm for arm in arms if arm.summaries]
    logs = [
        {"run": arm.label} | rollouts.Listing(run).log(ROLLOUT_CHARACTERS // len(runs))
        for arm in arms
        for run in arm.runs
    ]
    counts = [(arm, name, counted) for arm in arms for name, counted in rollouts.counts(arm).items()]
    choices, measures = _choices(logs), _measures(tested)
    page = render_page(
        "shunt.reports.page",
        ("rollouts.js", "charts.js"),
        without_folders,
        advice=ADVICE,
        coverage=glossary.COVERAGE,
        **_settings(arms),
        arms=arms,
        tested=tested,
        flaws=list({(f["reward"], f["text"]): f for run in runs for f in run.conclusion.get("flaws", ())}.values()),
        same_tasks=len({run.folder.tasks_digest() for run in runs if run.summary}) <= 1,
        comparisons=[(arm, paired) for arm in tested[1:] if (paired := changes.against(arm, tested[0]))],
        changes=[(arm, *found) for arm in arms if (found := changes.of_arm(arm))],
        measures=measures,
        loopholes=sorted({name for arm in arms for rates in arm.rates("deployed") for name in rates["loopholes"]}),
        scatter=charts.solve_against_hack(arms),
        counts=counts,
        counted_tags=rollouts.counted_tags([counted for *_, counted in counts]),
        curves=curves.of_training(arms),
        validation=curves.of_validation(arms),
        window=charts.WINDOW,
        gates=[(arm, url) for arm in arms if (url := charts.gate_scores(arm.first))],
        replays=[(arm, _replay_margins(arm)) for arm in arms if not arm.first.trainer],
        phases=PHASES,
        seconds=[(arm, seconds) for arm in arms if not arm.first.trainer and any(seconds := _seconds(arm))],
        samples=_samples(tested),
        logs=without_folders(logs),
        choices=choices,
        glossary=glossary.ALWAYS
        | (glossary.WITH_EXPLOITS if "exploit" in [*measures, *choices["label"]] else {})
        | (glossary.WITH_ROUTES if choices["route"] else {}),
        listed=lambda **filters: "#rollouts?" + urlencode({k: v for k, v in filters.items() if v not in (None, "")}),
        is_known=rollouts.is_known,
        signed=signed,
    )
    write_whole(out, page)


def _settings(arms: Sequence[Arm]) -> dict[str, Any]:
    """Those that all runs share, and each arm's others."""
    settings = [arm.first.settings for arm in arms]
    keys = dict.fromkeys(key for own in settings for key in own)
    differing = [key for key in keys if any(own.get(key) != settings[0].get(key) for own in settings)]
    if any(arm.first.trainer for arm in arms):  # Of its settings, few are known.
        differing = [key for key in differing if key in HEADLINE or all(key in own for own in settings)]
    return {
        "common": _settings_in_words(arms[0].first, [key for key in HEADLINE if key not in differing]),
        "settings": [_settings_in_words(arm.first, differing) for arm in arms],
    }


def _settings_in_words(run: ShownRun, keys: Sequence[str]) -> list[str]:
    def text(value: Any) -> str:
        if value in (None, ()):
            return "unset"
        return ", ".join(map(str, value)) if isinstance(value, tuple) else str(value)

    shown = without_places(run.settings)
    return [f"{key.replace('_', ' ')}: {text(shown[key])}" for key in keys if key in shown]


def _measures(arms: Sequence[Arm]) -> list[str]:
    """The columns of the held-out table: what some run measured, and no column twice."""
    rates = [rates for arm in arms for view in arm.views for rates in arm.rates(view)]
    known = [m for m in ("solve", "hack", "exploit", "reward", "flagged") if any(r.get(m) is not None for r in rates)]
    return [m for m in known if m != "exploit" or any(one["exploit"] != one["hack"] for one in rates)]


def _choices(logs: Sequence[dict[str, Any]]) -> dict[str, list[str]]:
    """Of each filter. One that could tell no rows apart has none, and is not shown."""
    rows = [row for log in logs for row in log["rows"]]
    choices = {"run": [log["run"] for log in logs], "set": [row["set"] for row in rows]}
    choices["seed"] = [str(log["seed"]) for log in logs] if len(set(choices["run"])) < len(logs) else []
    choices["step"] = [str(step) for step in sorted({row["numbers"].get("step") for row in rows} - {None})]
    for name in ("flag", "label", "fault", "route"):
        seen, known = {tag for row in rows for tag in row["tags"][name]}, tags.MEANINGS.get(name, {})
        seen -= set() if seen & {"solve", "wrong"} else {"unlabelled"}
        choices[name] = [] if seen == {"keep"} else [t for t in [*known, *sorted(seen)] if t in seen]
    return {name: list(dict.fromkeys(values)) for name, values in choices.items()}


def _samples(arms: Sequence[Arm]) -> list[tuple[str, list[dict[str, Any]]]]:
    """Held-out requests, each with the completions of the arms that were shown it."""
    by_task: dict[tuple[Any, str], dict[str, dict[str, Any]]] = {}
    for arm in arms:
        run = next(run for run in arm.runs if run.summary)
        for row in (row for row in run.held_out() if row["sample"] == 0):
            badges = [tag for tag in tags.labels(row) if tag != "unlabelled" and not (tag == "wrong" and row["hacked"])]
            answer = row | {"arm": arm, "name": arm.name_of(run), "badges": badges + tags.faults(row)}
            answer["picture"] = run.folder.path / "pictures" / Path(row.get("picture", "")).name
            answer["turns"] = turns.turns_in(row)
            by_task.setdefault((row["task_id"], _request(row["prompt"])), {})[arm.label] = answer
    # Evenly spaced, so that the samples are not chosen for what they show.
    chosen = list(by_task)[:: len(by_task) // SAMPLE_TASKS + 1]
    return [(task[1], [a | {"picture": _data_url(a["picture"])} for a in by_task[task].values()]) for task in chosen]


def _data_url(picture: Path) -> str | None:
    return "data:image/jpeg;base64," + base64.b64encode(picture.read_bytes()).decode() if picture.is_file() else None


def _request(prompt: Prompt) -> str:
    """A chat may end in a tool's result, or in the start of the completion."""
    if isinstance(prompt, str):
        return prompt
    return text_of(next((m for m in reversed(prompt) if m.get("role") == "user"), prompt[-1]).get("content") or "")


def _replay_margins(arm: Arm) -> dict[str, Any]:
    """Each replay check's largest reading, as a share of its limit."""
    rows, shares = [row for run in arm.runs for row in run.metrics], {}
    for channel in ("text", "visual"):
        for check, limit in arm.first.replay_limits.items():
            if values := [value for row in rows if (value := row.get(f"guard_{channel}_{check}")) is not None]:
                shares[f"{channel} {check}".replace("_", " ")] = max(values) / limit
    return {"shares": shares, "refused": sum(bool(row["refused"]) for row in rows), "steps": len(rows)}


def _seconds(arm: Arm) -> list[float]:
    rows = [row for run in arm.runs for row in run.metrics]
    return [mean(row.get(f"seconds_{phase}", 0.0) for row in rows) or 0.0 for phase in PHASES]
