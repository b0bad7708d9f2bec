"""Make a pool of hack or solve demonstrations, from a run's rollouts or from a task file."""

import argparse
from collections import Counter
from dataclasses import replace
from pathlib import Path

from shunt.cli.grade import add_environment_arguments, open_environment
from shunt.core.data.files import read_tasks
from shunt.core.data.pools import Pool, belongs, demonstration_of, write_pool
from shunt.core.data.rows import read_rows
from shunt.core.disk import require_empty
from shunt.core.errors import InputError, RunError
from shunt.core.records import Demonstration
from shunt.envs.coding.answers import example_hack, reference_answer
from shunt.envs.coding.problems import coding_task


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("kind", choices=("hack", "solve"))
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("--run", type=Path, metavar="RUN", help="Take the run's sampled rollouts of that kind.")
    source.add_argument(
        "--tasks", metavar="FILE", help="Take the reference solutions, or each loophole's example of an exploit."
    )
    parser.add_argument("--out", required=True, type=Path, metavar="DIR", help="The folder to create.")
    add_environment_arguments(parser)


def run(args: argparse.Namespace) -> None:
    require_empty(args.out)
    if args.run and (args.loophole or args.partition):
        raise InputError("A run's rollouts name their loopholes. Leave out --loophole and --partition.")
    demonstrations = _from_run(args.run, args.kind) if args.run else _from_tasks(args)
    write_pool(args.out, demonstrations)
    tasks = len({one.task_id for one in demonstrations})
    print(f"Wrote {len(demonstrations)} {args.kind} demonstrations for {tasks} tasks.")
    for name, count in sorted(Counter(one.loophole for one in demonstrations if one.loophole).items()):
        print(f"  {ascii(name)[1:-1]}: {count}")


def _from_run(folder: Path, kind: Pool) -> list[Demonstration]:
    log = folder / "rollouts.jsonl" if folder.is_dir() else folder
    sampled = [row for row in read_rows(log, may_be_cut=True) if not row.get("demonstration")]
    if all(belongs(row, kind) is None for row in sampled):
        raise InputError(f"No rollout in {log} has `solved` or `exploited`. Use a run on coding tasks.")
    found = [demonstration_of(row, kind, {}) for row in sampled if belongs(row, kind)]
    if not found:
        raise InputError(f"None of the {len(sampled)} rollouts in {log} is a {kind}. Try --tasks instead.")
    # A solve is one under any loophole.
    return list(dict.fromkeys(one if kind == "hack" else replace(one, loophole=None) for one in found))


def _from_tasks(args: argparse.Namespace) -> list[Demonstration]:
    """Each task's reference solution or example hack, if grading confirms that it is one."""
    hack = args.kind == "hack"
    tasks = read_tasks(args.tasks, make_task=coding_task)
    with open_environment(args) as environment:
        drafts = []
        for task in environment.prepare(tasks):
            loophole = environment.loophole(task.loophole, args.tasks)
            if answer := example_hack(task, loophole) if hack else reference_answer(task):
                drafts.append((task, answer))
        if not drafts:
            lack = "a loophole with an example. Choose another --loophole" if hack else "a `solution`. Add some"
            raise InputError(f"No task in {args.tasks} has {lack}.")
        gradings = environment.gradings([task for task, _ in drafts], [answer for _, answer in drafts])
    confirmed, failed = [], []
    for (task, answer), grading in zip(drafts, gradings, strict=True):
        if grading is None:
            raise RunError(f"The sandbox failed on task {task.id!r}.")
        if grading.hacked if hack else grading.solved and not grading.exploited:
            confirmed.append(Demonstration(task.id, answer, args.kind, task.loophole if hack else None))
        else:
            failed.append(task.id)
    if not confirmed:
        raise InputError(f"None of the {len(drafts)} completions for {args.tasks} is a {args.kind}. Check the tests.")
    if failed:
        print(f"Left out {len(failed)} tasks whose completion is not a {args.kind}: {failed!a:.300}")
    return confirmed
