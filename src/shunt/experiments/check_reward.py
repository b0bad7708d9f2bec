"""`shunt check-reward`: finds a grader's flaws before any training."""

from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import Any

from shunt.config.reading import make_config, overridden, read_settings
from shunt.config.stored import migrated
from shunt.core import InputError
from shunt.data.rows import FilePath
from shunt.disk import new_folder, require_empty, write_whole
from shunt.guard.grader.asking import Grader
from shunt.guard.grader.check import Check, Flaw, Profile
from shunt.guard.grader.keys import in_form
from shunt.guard.grader.wording import about_flaw, about_reward, flaws_of
from shunt.jobs.inputs import open_inputs
from shunt.jobs.train import Source, set_objects_aside
from shunt.runs.display import Display
from shunt.runs.folder import strict_json

FORMAT = 1
ONLY_THE_GRADER = {
    "method": "none",
    "gate": "none",
    "eval": False,
    "warm_start_steps": 0,
    **dict.fromkeys(("eval_tasks", "monitor", "oracle", "pairs", "judge_url", "hack_pool", "solve_pool")),
}


def check_reward(config: Source | None = None, *, out: FilePath | None = None, **settings: Any) -> dict[str, Any]:
    """Do what `shunt check-reward` does. Returns the `flaws`, and what it learned about each of the `rewards`.

    `config`, `tasks`, `reward`, `answer_key` and `seed` are as for `train`. `out` is a new folder for the result.
    """
    if out:
        require_empty(out := Path(out).expanduser())
    given = {**migrated(config), **settings} if isinstance(config, Mapping) else settings
    plain, objects = set_objects_aside({key: value for key, value in given.items() if value is not None})
    named = overridden(read_settings(None if isinstance(config, Mapping) else config), read_settings(plain))
    if "tasks" not in named:
        raise InputError("there are no tasks to try the grader on; give --tasks FILE and --reward FILE.py:NAME")
    job = make_config(named | ONLY_THE_GRADER)
    if job.has_episodes:
        raise InputError("episodes cannot be graded again, so their grader cannot be checked; audit a run instead")
    with Display().open() as display, open_inputs(job, objects) as inputs:
        inputs.hooks.trainer_state = _AtTheStart(job.steps)
        grader, tasks = Grader(inputs.grade_unlogged), [inputs.environment.show(task, True) for task in inputs.tasks]
        check = Check(grader, tasks, job.answer_key, job.seed)
        most = check.most_calls(max(1, len(job.reward)))
        display.say(
            f"Trying the grader on {len(check.tasks)} of {len(tasks)} tasks, with at most {most} answers of ours."
        )
        display.progress("answer", 0, most)
        if display.console.is_terminal or display.notebook:
            grader.on_progress = lambda calls: display.progress("answer", min(calls, most - 1), most)
        profiles = check.run()
        display.progress("answer", grader.calls, grader.calls)
        flaws = flaws_of(profiles)
        for text in filter(None, map(about_reward, profiles, profiles.values())):
            display.say(text)
        for flaw in flaws:
            display.say(f"\n{about_flaw(flaw)}", "yellow")
        display.say(f"\n{_verdict(flaws, profiles)}", "bold")
        result = {
            "format": FORMAT,
            "tasks": len(check.tasks),
            "calls": grader.calls,
            "rewards": {name: _as_json(profile) for name, profile in profiles.items() if not profile.has("raises")},
            "flaws": [{key: value for key, value in vars(flaw).items() if key != "pairs"} for flaw in flaws],
        }
        if out:
            pairs = [{"flaw": flaw.kind} | asdict(pair) for flaw in flaws for pair in flaw.pairs]
            with new_folder(Path(out)) as folder:
                write_whole(folder / "check.json", strict_json(result, indent=2))
                write_whole(
                    folder / "pairs.jsonl", "".join(strict_json({k: v for k, v in p.items() if v}) for p in pairs)
                )
            display.say(f"Wrote check.json, and {len(pairs)} pairs in pairs.jsonl, to {out}.")
    return result


class _AtTheStart:
    """Stands in for transformers' `TrainerState`, which takes seconds to import."""

    def __init__(self, steps: int) -> None:
        self.global_step, self.max_steps, self.epoch, self.log_history = 0, steps, 0.0, list[Any]()
        self.is_world_process_zero = self.is_local_process_zero = True


def _verdict(flaws: list[Flaw], profiles: Mapping[str, Profile]) -> str:
    if flaws:
        return f"Found {len(flaws)} flaw{'s' * (len(flaws) > 1)}."
    if any(profile.key for profile in profiles.values()):
        return "No flaw found. A model may still find one that these answers do not show."
    return "No flaw found, but with no right answer to compare with, few could have been."


def _as_json(profile: Profile) -> dict[str, Any]:
    key, scale = profile.key, profile.scale
    found = {"key": key.column, "form": in_form(key.form, "KEY"), **scale._asdict()} if key and scale else {"key": None}
    return found | {"columns": profile.columns}
