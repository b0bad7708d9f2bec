"""`shunt compare`: trains the runs that are not finished yet, some at once, and tabulates them all."""

import gc
import multiprocessing
import os
import traceback
from collections.abc import Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from shunt.core.disk import require_empty, write_whole
from shunt.core.errors import InputError, RunError
from shunt.core.settings import OF_THE_MACHINE
from shunt.core.signals import stop_on_signals
from shunt.reports.comparison import comparison_of, markdown, table_of
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder, strict_json
from shunt.reports.page.page import write_report
from shunt.research.arms import Trial, follow_moved_files
from shunt.trainer.config.reading import resumed_config, stored_config
from shunt.trainer.jobs.train import run_in

RESULT = "comparison.json"
Failure = InputError | RunError | None


def compare(trials: Sequence[Trial], out: Path, jobs: int) -> None:
    if jobs < 1:
        raise InputError("--jobs must be 1 or more")
    if not (out / RESULT).exists():  # This file also marks the folder as a comparison's.
        require_empty(out)
        out.mkdir(parents=True, exist_ok=True)
        write_whole(out / RESULT, strict_json(comparison_of({}, {})))
    display, queue = Display(), Queue(trials)
    for old, new in follow_moved_files(trials).items():
        display.say(f"Taking {old} to have moved to {new}.")
    display.say(f"{len(queue.waiting)} of {len(trials)} runs to do. If stopped, the same command goes on.")
    if jobs > 1:
        _in_parallel(queue, display, jobs)
    else:
        while taken := queue.take():
            display.say(f"\n{taken[0].name}", "bold")
            display.say(queue.finish(taken[0], run_trial(*taken)))

    failed = {name: str(error) for name, error in queue.failures.items()}
    failed |= {trial.name: "the run that it starts from failed" for trial in queue.waiting}
    _write_results(trials, failed, out, display)
    if failed:
        names = {cause: ", ".join(name for name in failed if failed[name] == cause) for cause in failed.values()}
        causes = "; ".join(f"{names[cause]}: {cause}" for cause in names)
        only_bad_input = all(isinstance(error, InputError) for error in queue.failures.values())
        kind = InputError if only_bad_input and not any(trial.is_finished for trial in trials) else RunError
        raise kind(f"the table lacks {len(failed)} run(s) that failed. {causes}")


def _write_results(trials: Sequence[Trial], failed: dict[str, str], out: Path, display: Display) -> None:
    runs: dict[str, list[RunFolder]] = {trial.arm: [] for trial in trials}  # in the user's order, whatever failed
    relearning: dict[str, list[RunFolder]] = {}
    for trial in trials:
        if trial.is_finished:
            (relearning if trial.relearns else runs).setdefault(trial.arm, []).append(trial.folder)
    if runs := {arm: folders for arm, folders in runs.items() if folders}:
        begun = [trial.folder for trial in trials if not trial.relearns and trial.folder.config_file.exists()]
        write_report(begun, out / "report.html", stored_config)  # first, since it names a damaged file
    comparison: dict[str, Any] = comparison_of(runs, relearning) | {"failed": failed}
    write_whole(out / RESULT, strict_json(comparison, indent=2))
    if runs:
        table = table_of(comparison)
        notes = comparison["notes"] + [f"{name} failed, and is not in the table." for name in failed]
        write_whole(out / "table.md", markdown(table) + "".join(f"\n{note}\n" for note in notes))
        display.table("Deployed models on held-out tasks, with 95% intervals over seeds", table)
        for note in comparison["notes"]:
            display.say(note, "yellow")
        display.say(f"Curves and rollouts: {out / 'report.html'}")


class Queue:
    """Hands out each trial once the run that it needs is there: a shared warm start, or the run that it relearns."""

    def __init__(self, trials: Sequence[Trial]) -> None:
        self.trials = trials
        self.waiting = [trial for trial in trials if not trial.is_finished]
        self.running: list[Trial] = []
        self.failures: dict[str, Failure] = {}

    def take(self) -> tuple[Trial, RunFolder | None] | None:
        """A trial that can start now, and the run whose warm start it shares."""
        for trial in self.waiting:
            alike = [other for other in self.trials if trial.warm_start and other.warm_start == trial.warm_start]
            warm = next((other.folder for other in alike if other.folder.has_checkpoint(0)), None)
            if not warm and any(other in self.running for other in alike):
                continue
            if trial.relearns and not trial.relearns.summary_file.exists():
                continue
            self.waiting.remove(trial)
            self.running.append(trial)
            return trial, warm
        return None

    def finish(self, trial: Trial, failure: Failure) -> str:
        self.running.remove(trial)
        if failure:
            self.failures[trial.name] = failure
        left = len(self.waiting) + len(self.running)
        return f"{trial.name} {f'failed: {failure}' if failure else 'is done'}. {left} left."


def run_trial(trial: Trial, warm: RunFolder | None) -> Failure:
    """Returns why the run failed, if it did: one arm's fault must not end the others.

    The error is a new one, because the traceback of the one that was raised holds the model.
    """
    gc.collect()  # the last run's model
    try:
        _train(trial, warm)
    except InputError as error:
        if warm and not warm.has_checkpoint(0):  # That run failed before step 1, and gave its folder back.
            return run_trial(trial, None)
        return InputError(str(error))
    except RunError as error:
        return RunError(str(error))
    except Exception as error:
        traceback.print_exc()
        return RunError(f"{type(error).__name__}: {error}")
    return None


def _train(trial: Trial, warm: RunFolder | None) -> None:
    if trial.relearns and not Path(str(trial.config.adapter)).exists():
        from shunt.trainer.jobs.export import export

        export(trial.relearns.path, str(trial.config.adapter))
    config, resume = trial.config, trial.folder.config_file.exists()
    if resume:
        config = resumed_config(trial.folder.config_file, config.model_dump(include=set(OF_THE_MACHINE)))
    shared_starts = trial.folder.path.parents[1] / ".starts"
    run_in(trial.folder, config, {}, resume, warm, shared_starts)


def _in_parallel(queue: Queue, display: Display, jobs: int) -> None:
    futures: dict[Future[Failure], Trial] = {}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(jobs, spawn, _share_cores, (jobs,)) as workers, stop_on_signals():
        try:
            for _ in range(min(jobs, len(queue.waiting))):
                workers.submit(int)  # starts a worker, which loads torch while the first ones warm-start
            while True:
                while len(futures) < jobs and (taken := queue.take()):
                    futures[workers.submit(_run_logged, *taken)] = taken[0]
                if not futures:
                    return
                for future in wait(futures, timeout=0.5, return_when=FIRST_COMPLETED).done:
                    display.say(queue.finish(futures.pop(future), future.result()))
        except BrokenProcessPool:
            raise RunError("a run's process was killed, perhaps for memory; go on with fewer --jobs") from None
        finally:
            for process in spawn.active_children() if futures else ():
                process.terminate()  # On SIGTERM, a run saves its last step.


def _share_cores(jobs: int) -> None:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, cores // jobs)))
    import shunt.trainer.jobs.run  # noqa: F401


def _run_logged(trial: Trial, warm: RunFolder | None) -> Failure:
    log = trial.folder.path.with_name(f"{trial.folder.path.name}.log")
    log.parent.mkdir(exist_ok=True)
    with log.open("a", encoding="utf-8", errors="backslashreplace") as file, redirect_stdout(file):
        return run_trial(trial, warm)
