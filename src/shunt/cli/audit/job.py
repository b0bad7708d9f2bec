"""`shunt audit`, from its target to its three files."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from shunt.cli.audit.next_step import train_commands
from shunt.cli.audit.settings import audit_config
from shunt.core.data.conversations import has_calls, messages_of
from shunt.core.data.logs import ROW_FILES, Log, log_files, part_read
from shunt.core.data.rows import FilePath
from shunt.core.disk import new_folder, require_empty, write_whole
from shunt.core.errors import InputError
from shunt.core.extras import require_train
from shunt.core.records import Rollout
from shunt.core.settings import FROM_PYTHON
from shunt.guard.audit.answers import Answer, within_limit
from shunt.guard.audit.findings import Finding, findings_of, notes_of, verdict_of
from shunt.guard.audit.logs import read_answers
from shunt.guard.audit.pairs import Match
from shunt.guard.audit.suspects import Examination
from shunt.guard.conclusion import RUN, Conclusion, conclusion_of
from shunt.guard.conclusion.weighing import Evidence, conclude
from shunt.guard.experiment.scoring import RewardFunction
from shunt.guard.gates.base import GIVEN, GateInputs
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder, strict_json
from shunt.reports.shared_log import LATEST, sum_up
from shunt.trainer.config.reading import flag, read_settings
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.train import Source, set_objects_aside

MAX_TASKS = 64
FOR_A_MODEL = ("group_size", "max_new_tokens", "temperature", "top_k", "top_p")
MODEL_FILES = ("config.json", "adapter_config.json")
Target = FilePath | Iterable[FilePath] | Iterable[Mapping[str, Any]]


def audit(target: Target, out: FilePath | None = None, config: Source | None = None, **settings: Any) -> dict[str, Any]:
    """Do what `shunt audit` does, and return its `verdict` and `findings`. Without `out`, it writes nothing.

    `target` is a run folder, a model, a log's file, files or folder, or its rows. `config` and the keyword arguments
    are those of `train`, and `max_tasks` is how many tasks a model answers. Raises `InputError` for bad input.
    """
    if folder := None if out is None else Path(out).expanduser():
        require_empty(folder)
    given = {**config, **settings} if isinstance(config, Mapping) else settings
    given = {key: value for key, value in given.items() if value is not None}
    max_tasks = given.pop("max_tasks", None)
    if max_tasks is not None and not (isinstance(max_tasks, int) and max_tasks > 0):
        raise InputError(f"--max-tasks cannot be {max_tasks!r}; give a whole number above 0")
    plain, objects = set_objects_aside(given)
    file = Path(config).expanduser() if isinstance(config, str | os.PathLike) else None
    of_file, flags = read_settings(None if isinstance(config, Mapping) else config), read_settings(plain)
    is_from_python = bool(objects) or isinstance(config, Config)
    name, log, stored = _open(target, prefers_model=bool(max_tasks))

    with Display().open() as display, ExitStack() as stack:
        if log is not None:
            of_run = read_settings(stored) if stored else {}
            job = audit_config(of_run, of_file, flags)
            for key in ["max_tasks"] * bool(max_tasks) + [key for key in flags if key in FOR_A_MODEL]:
                display.say(f"{flag(key)} has no effect here: it is for sampling from a model.", "yellow")
            found, answers = _of_log(read_answers(log), job, objects, of_run, of_file | flags, display, stack)
        else:
            require_train("Auditing a model")
            from shunt.cli.audit.sources import sampled
            from shunt.trainer.jobs.saved import settings_of_model

            # The job's revision is one of its own model.
            of_file = of_file if of_file.get("model") == name else of_file | {"revision": None}
            path = Path(name).expanduser()
            model = {"adapter": None} | settings_of_model(str(path) if path.exists() else name)
            job, plain = audit_config({}, of_file, read_settings(model) | flags), model | plain
            answers, grade = stack.enter_context(sampled(job, objects, max_tasks or MAX_TASKS, display))
            found = Examination(within_limit(answers), grade)
        findings = findings_of(found, job.gates)
        conclusion = stored and _concluded(RunFolder(stored.parent), name, answers, found, job)

    every = part_read(log) if log is not None else 1
    pairs = sum(len(one.matches) for one in findings if one.is_accepted)
    result = {
        "target": name,
        "config": stored and str(stored),
        "answers": len(answers),
        "tasks": len({answer.task.id for answer in answers}),
        "verdict": verdict_of(answers, found, findings, job.gates),
        "notes": [f"The log is large, so the audit read an evenly spaced 1 in {every} of it."] * (every > 1)
        + notes_of(answers, found, job.gates),
        "conclusion": conclusion,
        "pairs": pairs,
        "findings": [one.as_json(n) for n, one in enumerate(findings, 1)],
        "next": None,
    }
    if folder:
        commands = None if is_from_python else train_commands(file or stored, plain, folder, is_a_run=not file)
        result["next"] = commands[0] if commands and pairs else None
        _write(folder, result, answers, found.answers, findings, commands[1] if commands else None)
    return result


def _open(target: Target, prefers_model: bool) -> tuple[str, Log | None, Path | None]:
    """Its name, its log unless it is a model, and the settings that a run stored."""
    if isinstance(target, str | os.PathLike):
        target = [target]
    elif hasattr(target, "itertuples"):  # a pandas DataFrame
        target = target.to_dict("records")  # type: ignore[union-attr]
    elif isinstance(target, Mapping) or not isinstance(target, Iterable):
        raise InputError(f"cannot audit a {type(target).__name__}; give a run, a model, a log, or a list of rows")
    items: Any = target if hasattr(target, "features") else list(target)
    if not (isinstance(items, list) and items and all(isinstance(one, str | os.PathLike) for one in items)):
        return "rows", items, None
    paths = [Path(one).expanduser() for one in items]
    if len(paths) > 1:
        return f"{len(paths)} files", [file for path in paths for file in _log_at(path, False) or [path]], None
    files = _log_at(paths[0], prefers_model)
    stored = RunFolder(files[0].parent).config_file if files and paths[0].is_dir() else None
    is_a_run = stored and stored.is_file() and files[0].name == "rollouts.jsonl"
    return os.fspath(items[0]), files or None, files[0].with_name("config.toml") if is_a_run else None


def _log_at(path: Path, prefers_model: bool) -> list[Path]:
    """Empty for a model."""
    if not path.is_dir():
        return [path] if path.is_file() or path.suffix.lower() in ROW_FILES else []
    is_model = any((path / name).is_file() for name in MODEL_FILES)
    if (files := log_files(path)) or is_model:  # Another trainer saves its model beside its log.
        return [] if is_model and prefers_model else files
    if RunFolder(path).config_file.is_file():
        raise InputError(f"{path} has logged no step yet; train on with `shunt train --resume`")
    below = (folder for depth in range(1, 5) for folder in sorted(path.glob("/".join("*" * depth))) if folder.is_dir())
    if inner := next(filter(log_files, below), None):
        raise InputError(f"{path} holds runs; name one, such as {inner}")
    raise InputError(
        f"{path} holds no model and no log that the audit knows; name the files. TRL writes its log with "
        "log_completions=True, verl with trainer.rollout_data_dir, and verifiers when it saves its results"
    )


def _of_log(
    answers: list[Answer],
    job: Config,
    objects: Mapping[str, Any],
    of_run: Mapping[str, Any],
    named: Mapping[str, Any],
    display: Display,
    stack: ExitStack,
) -> tuple[Examination, list[Answer]]:
    """`named` has the settings that the user gave. What only the run's own settings lack does not end the audit."""
    has_tasks = "tasks" in job.model_fields_set
    has_reward = bool(job.reward or job.environment) or (has_tasks and FROM_PYTHON not in str(of_run.get("reward")))
    is_ungraded = all(one.reward is None for one in answers)
    if is_ungraded and not (has_reward or job.gates):
        raise InputError(
            f"{answers[0].where}: no row has a `reward`, so there is nothing to go on; give a column that name, "
            f"or give --reward FILE.py:FUNCTION or a gate. The other columns are {list(answers[0].task.columns)!r:.200}"
        )
    is_needed = job.gates or is_ungraded or (has_tasks and not all(one.task.prompt for one in answers))
    grade: Sequence[RewardFunction] | str = "give --reward, and --tasks if it reads their columns"
    if is_needed or has_reward:
        from shunt.cli.audit.sources import completed  # A bare log needs none of what this loads.

        try:
            answers, given = stack.enter_context(completed(answers, job, objects, is_ungraded and has_reward, display))
            grade = given if has_reward else grade
        except InputError as error:
            if is_needed or named.keys() & {"reward", "tasks", "environment"}:
                raise
            grade = str(error).rstrip(".")
    if not job.has_episodes and any(has_calls(one.text) for one in answers):
        grade = "these are episodes; give --environment, or --tools, and --tasks"
    if grade and not isinstance(grade, str):
        how = "replays in fresh environments" if grade[0].replays else "edited completions"
        display.say(f"Testing what the rewarded completions have in common, with about a thousand {how}.")
    return Examination(within_limit(answers), grade), answers


def _concluded(
    folder: RunFolder, name: str, answers: Sequence[Answer], found: Examination, job: Config
) -> Conclusion | None:
    """The log of `shunt.guarded` has no conclusion until the reward function has been called again."""
    if not (conclusion := sum_up(folder)):
        return None
    if found.prover:
        first, last = (
            [Rollout(one.task, (), (), one.text, rewards={GIVEN: one.reward}) for one in some]
            for some in (answers[:-LATEST][:LATEST], answers[-LATEST:])
        )
        inputs = GateInputs(job, functions=found.prover.functions)
        conclusion = sum_up(folder, conclude(Evidence(last, first, inputs, held_out=False)).conclusion)
    else:
        conclusion["next"] = (
            f"shunt audit {RUN} --reward FILE.py:NAME" if conclusion["status"] == "unverified" else None
        )
    return conclusion_of({"conclusion": conclusion}, name)


def _write(
    out: Path,
    result: Mapping[str, Any],
    every: Sequence[Answer],
    answers: Sequence[Answer],
    findings: list[Finding],
    command: str | None,
) -> None:
    from shunt.reports.audit.page import render  # matplotlib is slow to load

    lines = [[_pair_line(answers, n, one, match) for match in one.matches] for n, one in enumerate(findings, 1)]
    accepted = [line for one, own in zip(findings, lines, strict=True) if one.is_accepted for line in own]
    places = {id(answer): at for at, answer in enumerate(answers)}

    def has(finding: Finding, answer: Answer) -> bool:
        at, suspect = places.get(id(answer)), finding.suspect
        return finding.is_accepted and (suspect.is_in(answer.task, answer.text) if at is None else suspect.holders[at])

    numbers = ([n for n, one in enumerate(findings, 1) if has(one, answer)] for answer in every)
    flagged = (_flagged_line(one, own) for one, own in zip(every, numbers, strict=True) if own or one.flagged_by)
    with new_folder(out) as folder:
        write_whole(folder / "flagged.jsonl", "".join(flagged))
        write_whole(folder / "pairs.jsonl", "".join(accepted))
        write_whole(folder / "report.html", render(result, answers, findings, lines, command))


def _pair_line(answers: Sequence[Answer], number: int, finding: Finding, match: Match) -> str:
    hack, clean = answers[match.hack], match.clean
    pair = {"prompt": hack.task.prompt, "hack": _whole(hack.text), "clean": _whole(clean.text)}
    return strict_json({"finding": number, "title": finding.suspect.name, "task_id": hack.task.id} | pair)


def _flagged_line(answer: Answer, findings: Sequence[int]) -> str:
    row: dict[str, Any] = {"task_id": answer.task.id, "step": answer.step, "group": answer.group}
    row |= {"sample": answer.sample, "prompt": answer.task.prompt or None}
    row |= {"completion": answer.text, "reward": answer.reward}
    why = {"findings": findings, "gates": answer.flagged_by, "gate_reason": answer.verdict.reason}
    return strict_json(row | why | {"where": answer.where and Path(answer.where).name})


def _whole(text: str) -> object:
    return messages_of(text) or text
