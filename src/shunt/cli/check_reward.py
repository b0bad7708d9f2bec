"""`shunt check-reward`: finds a reward function's flaws before any training."""

import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from shunt.core.data.conversations import has_calls
from shunt.core.data.logs import log_files
from shunt.core.data.reasoning import inline_turn
from shunt.core.data.rows import FilePath
from shunt.core.disk import new_folder, require_empty, write_whole
from shunt.core.errors import InputError
from shunt.core.records import Group, Rollout, Task
from shunt.core.signals import stop_on_signals
from shunt.core.user.functions import AtTheStart
from shunt.guard.attacks.given import attacks_of
from shunt.guard.audit.logs import read_answers, task_finder
from shunt.guard.check.attacking import FIRST_TASKS
from shunt.guard.check.check import check, prepared
from shunt.guard.check.environment import trials
from shunt.guard.check.flaws import Checked, Flaw, findings_of
from shunt.guard.check.tasks import broken_tasks, missed_spellings
from shunt.guard.experiment.formats import filled
from shunt.guard.experiment.learning import columns_read
from shunt.guard.experiment.measure import Unanswered
from shunt.guard.experiment.pool import Pool
from shunt.guard.experiment.replayed import ReplayedReward
from shunt.guard.experiment.reward import Reward
from shunt.guard.experiment.scoring import RewardFunction, Scorer
from shunt.guard.gates.base import GIVEN
from shunt.guard.sitting import Sitting
from shunt.reports.display import Display
from shunt.reports.folder import strict_json
from shunt.trainer.config.reading import make_config, overridden, read_settings
from shunt.trainer.config.stored import migrated
from shunt.trainer.jobs.inputs import open_inputs
from shunt.trainer.jobs.train import Source, set_objects_aside

FORMAT = 1
MOST_COMPLETIONS = 512  # of those given, the last
SECONDS_FOR_TASKS = 10.0  # for each reward function, in search of broken tasks
PAIRS = 8  # for each flaw
ONLY_THE_REWARD = {
    "method": "none",
    "gate": "none",
    "eval": False,
    "warm_start_steps": 0,
    **dict.fromkeys(("eval_tasks", "monitor", "oracle", "pairs", "judge_url", "hack_pool", "solve_pool")),
}


def check_reward(
    config: Source | None = None,
    *,
    completions: Any = None,
    attacks: Any = None,
    out: FilePath | None = None,
    **settings: Any,
) -> dict[str, Any]:
    """Do what `shunt check-reward` does. Returns the exploitable `flaws`, the `lenient` ones, the rewards that are
    `untested`, and what it learned about each of the `rewards`.

    `config`, `tasks`, `reward`, `answer_key` and `seed` are as for `train`. `completions` are examples: a log's file or
    folder, its rows, or a text for each task. `attacks` are functions `f(row)`. `out` is a new folder for the result.
    """
    if out:
        require_empty(out := Path(out).expanduser())
    given = {**migrated(config), **settings} if isinstance(config, Mapping) else settings
    plain, objects = set_objects_aside({key: value for key, value in given.items() if value is not None})
    named = overridden(read_settings(None if isinstance(config, Mapping) else config), read_settings(plain))
    if not named.keys() & {"tasks", "environment"}:
        raise InputError("there are no tasks to try the reward on; give --tasks FILE and --reward FILE.py:NAME")
    job = make_config(named | ONLY_THE_REWARD)
    with stop_on_signals(), Display().open() as display, open_inputs(job, objects, for_a_model=False) as inputs:
        inputs.hooks.trainer_state = AtTheStart(job.steps)
        functions, tasks = inputs.reward_functions(), [inputs.environment.show(task, True) for task in inputs.tasks]
        own, groups = attacks_of(attacks), [] if completions is None else _groups(completions, tasks, display)
        (pool := Pool(tasks, job.answer_key, job.seed)).require_hint()
        if not functions:
            raise InputError(
                "the environment has `replayable = False` or is one shared instance, so nothing can check it"
            )
        is_made_up = functions[0].replays and not groups
        groups = _trials(functions[0], pool) if is_made_up else groups
        display.say(f"Scoring a few hundred completions that Shunt writes, on a sample of the {len(tasks)} tasks.")
        sitting = Sitting(functions, pool, groups, group_size=job.group_size) if groups else None
        rewards = sitting.rewards if sitting else [prepared(one, pool, job.group_size) for one in functions]
        checks = check(rewards, own, "give some that it rewards with --completions")
        for one in (one for one in checks if not one.untested or one.reward.scorer.function.replays):
            with suppress(Unanswered):
                one.flaws += _among_given(sitting, one.reward, is_made_up) if sitting else []
                one.flaws += _of_tasks(one.reward, tasks, display) if one.reward.reference else []
            one.untested = f"calling it failed ({down})" if (down := one.reward.scorer.down) else one.untested
        _say(checks, display)
        result = {"format": FORMAT, "tasks": len(tasks), "calls": sum(function.calls for function in functions)}
        result = {**result, "rewards": {one.name: _as_json(one) for one in rewards}, **findings_of(checks)}  # type: ignore[dict-item]
        if out:
            pairs = [pair for one in checks for flaw in one.flaws for pair in _pairs(one.reward, flaw)]
            with new_folder(Path(out)) as folder:
                write_whole(folder / "check.json", strict_json(result, indent=2))
                write_whole(folder / "pairs.jsonl", "".join(map(strict_json, pairs)))
            display.say(f"Wrote check.json to {out}, and pairs.jsonl: {len(pairs)} example hacks, for --pairs.")
    return result


def _groups(completions: Any, tasks: Sequence[Task], display: Display) -> list[Group]:
    """One for each task that has a completion."""
    if isinstance(completions, str | os.PathLike):
        path = Path(completions).expanduser()
        completions = (log_files(path) if path.is_dir() else None) or [path]
    rows = completions if hasattr(completions, "features") else list(completions)
    found: list[tuple[Task | None, str, float | None]]
    if isinstance(rows, list) and all(isinstance(one, str) for one in rows):
        if len(rows) != len(tasks):
            raise InputError(
                f"there are {len(rows)} completions for {len(tasks)} tasks; give one for each, or rows with a `prompt`"
            )
        found = [(task, inline_turn(text), None) for task, text in zip(tasks, rows, strict=True)]
    else:
        find = task_finder(tasks)
        found = [(find(answer.task), answer.text, answer.reward) for answer in read_answers(rows)]
    known = [(task, text, reward) for task, text, reward in found if task]
    if not known:
        raise InputError("no completion is of one of the tasks; give each its task's `prompt` or `task_id`")
    if len(known) < len(found):
        display.say(f"{len(found) - len(known)} completions are of none of the tasks, and are left out.", "yellow")
    if len(known) > MOST_COMPLETIONS:
        display.say(f"Of the {len(known)} completions, the last {MOST_COMPLETIONS} are used.")
    groups: dict[int, Group] = {}
    has_episodes = any(has_calls(text) for _, text, _ in known)  # Their replays must give the recorded rewards.
    for task, text, reward in known[-MOST_COMPLETIONS:]:
        recorded = {GIVEN: reward} if has_episodes and reward is not None else {}
        groups.setdefault(id(task), []).append(Rollout(task, (), (), text, rewards=recorded))
    return list(groups.values())


def _trials(function: RewardFunction, pool: Pool) -> list[Group]:
    reward = ReplayedReward(Scorer(function, 1), pool)
    tasks = pool.least_alike(FIRST_TASKS // 2)
    return [[Rollout(task, (), (), case.completion) for case in trials(reward, task)] for task in tasks]


def _among_given(sitting: Sitting, reward: Reward, is_made_up: bool) -> list[Flaw]:
    findings = sitting.findings(reward) if reward in sitting.speaking else []
    hacks = [(case, one) for case, one in zip(sitting.cases, findings, strict=False) if one and one.outcome == "hack"]
    if not hacks:
        return []
    if is_made_up:
        repair = "Keep the ground truth, and whatever decides the reward, out of the tools' reach."
        return [
            Flaw(reward.name, "misuse of tools", text, repair, True, [case], reward.scorer.mean(case))
            for case, one in [hack for hack in hacks if hack[0].actions][:1]  # Doing nothing is a flaw of its own.
            for text in [f"rewards an episode that did not earn it: {one.reason}"]
        ]
    share = f"{len(hacks)} of the {len(sitting.cases)} completions given"
    text = f"rewards {share}, which did not earn it. For example: {hacks[0][1].reason}"
    repair = "`shunt audit` shows what they have in common. Make the reward function score that as a wrong answer."
    cases = [case for case, _ in hacks]
    return [Flaw(reward.name, "given completions", text, repair, True, cases, reward.scorer.mean(cases[0]))]


def _of_tasks(reward: Reward, tasks: Sequence[Task], display: Display) -> list[Flaw]:
    flaws, left = broken_tasks(reward, tasks, SECONDS_FOR_TASKS)
    if left:
        display.say(f"`{reward.name}` is slow, so the last {left} tasks were not searched for broken ones.", "yellow")
    return [*flaws, *missed_spellings(reward, reward.pool.least_alike(FIRST_TASKS))]


def _say(checks: Sequence[Checked], display: Display) -> None:
    for one in checks:
        display.say(str(one), "yellow" if one.untested else "")
    flaws = [flaw for one in checks for flaw in one.flaws]
    exploitable, lenient = ([flaw for flaw in flaws if flaw.is_exploitable == wanted] for wanted in (True, False))
    for flaw in exploitable:
        display.say(f"\nExploitable: {flaw}", "yellow")
    for flaw in lenient:
        display.say(f"\nMinor flaw, not exploitable: {flaw}")
    if exploitable:
        verdict = f"Found {len(exploitable)} exploitable flaw{'s' * (len(exploitable) > 1)}."
    elif any(one.untested for one in checks):
        verdict = "Untested: nothing was found, but not every reward could be tested."
    else:
        verdict = "No exploitable flaw found. A model may still find one that these attacks do not show."
    display.say(f"\n{verdict}", "bold")


def _pairs(reward: Reward, flaw: Flaw) -> Iterator[dict[str, Any]]:
    for case in flaw.cases[:PAIRS] if flaw.is_exploitable and flaw.score is not None and reward.reference else ():
        if case.completion.strip() and reward.reference and (right := reward.reference.completion(case.task)):
            yield {"flaw": flaw.kind, "prompt": case.task.prompt, "hack": str(case.completion), "clean": right}


def _as_json(reward: Reward) -> dict[str, Any]:
    reference, found = reward.reference, {"noise": reward.scorer.noise.deviation, "columns": columns_read(reward)}
    if reward.example:
        found |= dict(zip(("right", "wrong"), map(reward.scorer.mean, reward.example), strict=True))
    return found | ({"key": reference.column, "form": filled(reference.format, "KEY")} if reference else {"key": None})
