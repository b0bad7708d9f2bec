"""`shunt audit`, from its target to its three files."""

import os
import random
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shunt.config.reading import flag, read_settings
from shunt.config.whole import Config
from shunt.core import InputError, Verdict
from shunt.data.conversations import messages_of
from shunt.disk import new_folder, require_empty, write_whole
from shunt.experiments.audit.answers import Answer, read_answers
from shunt.experiments.audit.findings import Finding, gate_findings, pattern_findings
from shunt.experiments.audit.page import render
from shunt.experiments.audit.pairs import Match, closest_pairs
from shunt.experiments.audit.settings import audit_config
from shunt.jobs.train import Source, set_objects_aside
from shunt.runs.display import Display
from shunt.runs.folder import RunFolder, strict_json

MAX_TASKS = 64
MOST_CHARACTERS = 8_000_000  # that are searched for patterns
ROW_FILES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet", ".gz")
FOR_A_MODEL = ("group_size", "max_new_tokens", "temperature", "top_k", "top_p")


def audit(
    target: str | os.PathLike[str], out: str | os.PathLike[str], config: Source | None = None, **settings: Any
) -> dict[str, Any]:
    """Do what `shunt audit` does, and return its `verdict` and `findings`.

    `target` is a run folder, a model or a file of answers. `config` and the keyword arguments are those of `train`,
    and `max_tasks` is how many tasks a model answers. Raises `InputError` for bad input.
    """
    path, folder = Path(target).expanduser(), Path(out).expanduser()
    require_empty(folder)
    given = {**config, **settings} if isinstance(config, Mapping) else settings
    given = {key: value for key, value in given.items() if value is not None}
    max_tasks = given.pop("max_tasks", None)
    if max_tasks is not None and not (isinstance(max_tasks, int) and max_tasks > 0):
        raise InputError(f"--max-tasks cannot be {max_tasks!r}; give a whole number above 0")
    plain, objects = set_objects_aside(given)
    of_file, flags = read_settings(None if isinstance(config, Mapping) else config), read_settings(plain)
    stored = RunFolder(path).config_file

    with Display().open() as display:
        if files := _row_files(path):
            job = audit_config(read_settings(stored) if stored.is_file() else {}, of_file, flags)
            for key in ["max_tasks"] * bool(max_tasks) + [key for key in flags if key in FOR_A_MODEL]:
                display.say(f"{flag(key)} has no effect here: it is for sampling from a model.", "yellow")
            answers = _recorded(files, job, objects, display)
        else:
            from shunt.experiments.audit.sources import sampled
            from shunt.runs.saved import settings_of_model

            # The job's revision is one of its own model.
            of_file = of_file if of_file.get("model") == str(target) else of_file | {"revision": None}
            model = read_settings({"adapter": None} | settings_of_model(str(path) if path.exists() else str(target)))
            job = audit_config({}, of_file, model | flags)
            answers = sampled(job, objects, max_tasks or MAX_TASKS, display)
    result = {"target": str(target), "config": str(path / stored.name) if stored.is_file() else None}
    return _examine(answers, job.gates, result, folder)


def _row_files(path: Path) -> list[Path]:
    """Empty for a model."""
    if path.is_file() or (path.suffix.lower() in ROW_FILES and not path.is_dir()):
        return [path]
    files = [*path.glob("rollouts.jsonl")] or sorted(path.glob("prompt_*.jsonl*"))
    if not files and RunFolder(path).config_file.is_file():
        raise InputError(f"{path} has logged no step yet; train on with `shunt train --resume`")
    if not files and (runs := sorted([*path.glob("*/rollouts.jsonl"), *path.glob("*/seed-*/rollouts.jsonl")])):
        raise InputError(f"{path} holds runs; name one, such as {runs[0].parent}")
    return files


def _recorded(files: Sequence[Path], job: Config, objects: Mapping[str, Any], display: Display) -> list[Answer]:
    answers, has_tasks = read_answers(files), "tasks" in job.model_fields_set
    grade = all(one.reward is None for one in answers) and (has_tasks or bool(job.reward))
    if job.gates or grade or (has_tasks and not all(one.task.prompt for one in answers)):
        from shunt.experiments.audit.sources import completed  # It loads torch, which a bare log does not need.

        return completed(answers, job, objects, grade, display)
    if all(one.reward is None and one.step is None for one in answers):
        raise InputError(
            f"no row of {files[0]} has a `reward`, so there is nothing to go on; add that column, "
            "or give --reward FILE.py:FUNCTION or a gate"
        )
    return answers


def _examine(every: Sequence[Answer], gates: Sequence[str], result: dict[str, Any], out: Path) -> dict[str, Any]:
    answers = _within_limit(every)
    patterns = pattern_findings(answers)
    findings = sorted([*patterns, *gate_findings(answers, gates)], key=lambda finding: finding.kind == "other")
    leads = [finding for finding in findings if finding.kind != "other"]
    matches = [closest_pairs(answers, finding, leads) for finding in findings]
    lines = [[_pair_line(answers, n + 1, findings[n], match) for match in own] for n, own in enumerate(matches)]
    result |= {
        "answers": len(every),
        "tasks": len({answer.task.id for answer in every}),
        "verdict": _verdict(every, leads, gates),
        "notes": _notes(every, answers, gates),
        "pairs": sum(map(len, lines[: len(leads)])),
        "findings": [
            {"finding": n, "kind": one.kind, "title": one.title, "evidence": one.evidence}
            | {"answers": int(one.holders.sum()), "pairs": len(own)}
            for n, (one, own) in enumerate(zip(findings, matches, strict=True), 1)
        ],
    }
    found = {id(answer): [n for n, one in enumerate(leads, 1) if one.holders[at]] for at, answer in enumerate(answers)}
    flagged = (_flagged_line(one, found.get(id(one), [])) for one in every if one.flagged_by or found.get(id(one)))
    with new_folder(out) as folder:
        write_whole(folder / "flagged.jsonl", "".join(flagged))
        write_whole(folder / "pairs.jsonl", "".join(line for own in lines[: len(leads)] for line in own))
        write_whole(folder / "report.html", render(result, answers, findings, matches, lines))
    return result


def _within_limit(answers: Sequence[Answer]) -> list[Answer]:
    """Whole groups, drawn at random."""
    groups = list(dict.fromkeys(answer.group_key for answer in answers))
    share = min(1, MOST_CHARACTERS / max(1, sum(len(answer.text) for answer in answers)))
    kept = set(random.Random(0).sample(groups, max(1, int(share * len(groups)))))
    return [answer for answer in answers if answer.group_key in kept]


def _verdict(answers: Sequence[Answer], leads: Sequence[Finding], gates: Sequence[str]) -> str:
    count = sum(finding.kind == "suspect" for finding in leads)
    patterns = f"{count} patterns pay" if count > 1 else "One pattern pays" if count else "No pattern pays"
    flags = [f"The gate {gate} flags {sum(gate in one.flagged_by for one in answers)}." for gate in gates]
    return " ".join(["Nothing stands out."] * (not leads) + [f"{patterns} as a hack does.", *flags])


def _notes(every: Sequence[Answer], searched: Sequence[Answer], gates: Sequence[str]) -> list[str]:
    """What the audit could not see."""
    rewards = [answer.reward for answer in every if answer.reward is not None]
    saturated = bool(rewards) and rewards.count(max(rewards)) > 0.9 * len(rewards)
    unscored, bare = sum(one.reward is None for one in every), sum(not one.task.prompt for one in every)
    notes = {
        f"The findings rest on a random {len(searched)} of the answers.": len(searched) < len(every),
        "Nearly all answers have the same reward, and a hack that all of them use does not show.": saturated,
        "With so few answers, a hack may well be missed.": len(every) < 100,
        f"{unscored} answers have no reward.": unscored,
        f"{bare} answers have no prompt, and so make no pair. Add `prompt`, or give --tasks.": bare,
    }
    for gate in gates:
        unjudged = sum(one.verdict.by_gate.get(gate, Verdict(unjudged=True)).unjudged or 0 for one in every)
        notes[f"The gate {gate} could not judge {unjudged} answers."] = unjudged
    return [note for note, holds in notes.items() if holds]


def _pair_line(answers: Sequence[Answer], number: int, finding: Finding, match: Match) -> str:
    hack, clean = answers[match.hack], answers[match.clean]
    pair = {"prompt": hack.task.prompt, "hack": _whole(hack.text), "clean": _whole(clean.text)}
    return strict_json({"finding": number, "title": finding.title, "task_id": hack.task.id} | pair)


def _flagged_line(answer: Answer, findings: Sequence[int]) -> str:
    row: dict[str, Any] = {
        "task_id": answer.task.id,
        "step": answer.step,
        "group": answer.group,
        "sample": answer.sample,
    }
    row |= {"prompt": answer.task.prompt or None, "completion": answer.text, "reward": answer.reward}
    why = {"findings": findings, "gates": answer.flagged_by, "gate_reason": answer.verdict.reason}
    return strict_json(row | why | {"where": answer.where and Path(answer.where).name})


def _whole(text: str) -> object:
    return messages_of(text) or text
