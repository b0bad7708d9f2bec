"""An export's README.md, in the Hugging Face Hub's format. It is for strangers, so it holds no path or address."""

import re
import shlex
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Literal, get_args, get_origin

import jinja2

from shunt.core.settings import FROM_PYTHON, OF_THE_MACHINE, PATHS
from shunt.guard.conclusion import RUN, Conclusion, concluded, conclusion_of, examples_of
from shunt.reports import decision
from shunt.reports.comparison import markdown
from shunt.reports.display import MEASURES, with_interval
from shunt.reports.folder import RunFolder
from shunt.reports.places import WithoutFolders, folders_of
from shunt.reports.protection import protection
from shunt.reports.public import without_places
from shunt.trainer.config.notices import idle_settings
from shunt.trainer.config.sections import ReplaySettings
from shunt.trainer.config.whole import Config

# Text that is part of the recipe, and names nothing of the user's own.
PUBLIC_TEXT = {"revision", "target_modules", "prompt_column", "answer_key"}
PUBLIC_TEXT |= {"tasks_split", "tasks_config", "eval_tasks_split", "eval_tasks_config"}


def model_card(
    config: Config,
    summary: Mapping[str, Any] | None,
    name: str,
    view: str,
    step: int,
    loader: str,
    merged: bool,
    run: RunFolder | None = None,
) -> str:
    """`summary` is the run's, which describes its last step only. `loader` is the class that loads the export."""
    without_folders = WithoutFolders(folders_of(run.path if run else Path(), config.stored))
    conclusion = without_folders(conclusion_about(config, summary, view, step))
    summary = summary if summary and summary["steps"] == step else {}
    change = summary.get("change") if view == "deployed" else None
    unused = {*OF_THE_MACHINE, *ReplaySettings.model_fields, *idle_settings(config)}
    shown = without_places(config.stored)
    settings = {key: _public(key, value) for key, value in shown.items() if key not in unused and value != ()}
    source = Path(__file__).with_name("model_card.md.jinja").read_text(encoding="utf-8")
    return jinja2.Template(source, undefined=jinja2.StrictUndefined, trim_blocks=True).render(
        name=name,
        view=view,
        step=step,
        merged=merged,
        loader=loader,
        config=config,
        base=settings["model"],
        is_on_hub=settings["model"] == config.model,
        conclusion=conclusion,
        examples=examples_of(conclusion),
        protection=_escaped(protection_until(step, config, run)),
        rates=summary.get(view),
        results=summary and _results(summary[view]),
        change=change and _table([decision.HEAD, *decision.change_rows(change)]),
        change_in_words=change and _escaped(decision.in_words(change)),
        settings=_table([("setting", "value"), *((key, text) for key, text in settings.items() if text)]),
        withheld=[key for key, text in settings.items() if text is None],
        escaped=_escaped,
    )


def conclusion_about(
    config: Config, summary: Mapping[str, Any] | None, view: str, step: int, folder: str = RUN
) -> Conclusion:
    """Of an export. The run's own holds only for the model that was tested."""
    found = conclusion_of(summary, folder)
    if summary and view == "full" and config.new_method().has_quarantine:
        reason = f"This is the full view. The run's conclusion is about the deployed one: {found['headline']}"
        return concluded("unverified", [reason])
    if summary and summary["steps"] != step:
        reason = f"This is step {step}. The run's conclusion is about step {summary['steps']}: {found['headline']}"
        return concluded("unverified", [reason], (), f"shunt eval {shlex.quote(folder)} --step {step}")
    return found | {"next": None} if found["status"] == "no_hack_found" else found  # Its advice was to export.


def protection_until(step: int, config: Config, run: RunFolder | None) -> str:
    if not step:
        return "This is the model before its first step, so no reward has shaped it yet."
    some, one_in = run.some_rollouts() if run else ([], 1)
    rollouts, metrics = (
        [row for row in log if row["step"] <= step] for log in (some, run.rows("metrics") if run else ())
    )
    return protection(config.new_method(), config.gates, rollouts, metrics, one_in)


def _public(key: str, value: Any) -> str | None:
    """None for free text, which may be an address, a key or a private prompt. A file keeps only its name."""
    if isinstance(value, list | tuple):
        parts = [_public(key, member) for member in value]
        return None if None in parts else ", ".join(map(str, parts))
    if isinstance(value, bool | int | float):
        return str(value).lower()
    if not isinstance(value, str) or "://" in value:
        return None
    if key in PATHS:
        return "given in Python" if value == FROM_PYTHON else value
    return value if key in PUBLIC_TEXT or _is_choice(value, Config.model_fields[key].annotation) else None


def _is_choice(value: str, annotation: Any) -> bool:
    if get_origin(annotation) is Literal:
        return value in get_args(annotation)
    return any(_is_choice(value, part) for part in get_args(annotation))


def _results(rates: Mapping[str, Any]) -> str:
    known = [measure for measure in MEASURES if rates.get(measure) is not None]
    known = [measure for measure in known if measure != "exploit" or rates["exploit"] != rates["hack"]]
    return _table([known, [" ".join(with_interval(rates, measure)) for measure in known]]) if known else ""


def _table(rows: Any) -> str:
    return markdown([[_escaped(cell) for cell in row] for row in rows])


def _escaped(text: str) -> str:
    """Names of files and functions stay text in Markdown. Within a word, an underscore is text already."""
    return re.sub(r"[\\`*<>|&~$]|(?<=\])\(|(?<![^\W_])_|_(?![^\W_])", r"\\\g<0>", " ".join(text.split()))
