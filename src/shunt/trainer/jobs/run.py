"""One run, from its start or a checkpoint to its summary: the loop around the step."""

import logging
import shlex
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import torch

from shunt.core.errors import InputError, RunError
from shunt.core.records import Task, per_group
from shunt.core.signals import signals_held, stop_if_signalled
from shunt.core.user.dependencies import FILE, PACKAGE, files_now, files_read
from shunt.core.user.digests import Reach
from shunt.core.user.functions import Logged
from shunt.guard.conclusion import conclusion_of
from shunt.reports.change import change_of
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder
from shunt.reports.public import without_places
from shunt.reports.rates import Answers, summarize, view_rates
from shunt.trainer.config.whole import Config
from shunt.trainer.evaluation.held_out import summary_of
from shunt.trainer.jobs.assembly import build_evaluator, build_trainer
from shunt.trainer.jobs.conclusion import conclude_rows
from shunt.trainer.jobs.inputs import JobInputs
from shunt.trainer.jobs.shared_start import SharingSampler
from shunt.trainer.jobs.step_zero import step_zero
from shunt.trainer.jobs.trained_tasks import record_of
from shunt.trainer.jobs.trainer_state import trainer_state
from shunt.trainer.logs.health import check_latest, closing_warnings
from shunt.trainer.logs.recorder import Recorder
from shunt.trainer.policy.chat_setup import CHAT_FILE, ChatSetup
from shunt.trainer.policy.loading import choose_device, model_fingerprint, with_dtype
from shunt.trainer.training.checkpoints import Checkpoint, Checkpoints
from shunt.trainer.training.ranks import join_ranks
from shunt.trainer.training.trainer import Step, Trainer

log = logging.getLogger("shunt")


def run(
    config: Config,
    inputs: JobInputs,
    folder: RunFolder,
    display: Display,
    start_like: RunFolder | None,
    shared_starts: Path | None = None,
) -> dict[str, Any] | None:
    device = choose_device(config.device)
    with join_ranks(device, config.rank_timeout) as ranks, our_torch_settings(device):
        config = ranks.on_main(lambda: with_dtype(config, device))
        chat = ranks.on_main(lambda: ChatSetup.of_run(folder.path, config.adapter))
        trainer = ranks.each(lambda: build_trainer(config, inputs, device, ranks, chat))
        config = config.for_task_count(len(inputs.splits.train))
        job = Run(config, trainer, inputs, folder, display)
        job.start(start_like)
        method = config.method + (f", gate {config.gate_name}" if config.gate_name else "")
        where = f"{config.dtype} on {device.type}" + (f", {ranks.count} ranks" if ranks.count > 1 else "")
        log.info("Training %s on %d tasks: method %s, %s.", config.model, len(inputs.splits.train), method, where)
        if config.epochs:
            log.info("--epochs %g comes to %d steps.", config.epochs, config.steps)
        shared = without_places(config.model_dump())
        tracking = job.recorder.trackers.open(config.tracker, folder, shared, trainer.progress.step + 1)
        try:
            with tracking if ranks.is_main else nullcontext():
                job.train()
                summary = job.test(shared_starts) if config.eval else None
        except BaseException as error:
            if ranks.is_main:
                job.save_after(error)
            raise
    closing_warnings(job.history, trainer.method)
    display.conclusion(conclusion_of(summary, str(folder.path)))
    return summary


@contextmanager
def our_torch_settings(device: torch.device) -> Iterator[None]:
    """A notebook may have turned gradients off, or changed the precision."""
    before = torch.get_default_dtype()
    torch.set_default_dtype(torch.float32)
    try:
        with torch.inference_mode(False), torch.enable_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        torch.set_default_dtype(before)


class Diverged(RunError):
    """The policy is diverging. No resume is suggested, since it would end the same way."""


class Run:
    def __init__(
        self, config: Config, trainer: Trainer, inputs: JobInputs, folder: RunFolder, display: Display
    ) -> None:
        self.config, self.trainer, self.inputs, self.folder, self.display = config, trainer, inputs, folder, display
        self.ranks, self.evaluate = trainer.ranks, build_evaluator(config, inputs, trainer.collect)
        self.recorder = Recorder(folder, display, config.steps, config.save_records)
        self.history: list[dict[str, Any]] = []  # the rows of metrics.jsonl
        self.checkpoints = Checkpoints(folder.checkpoints)
        self.saved_step = 0
        self.logged = Logged()  # by the user's functions, in the latest step
        self.stopping = False  # An observer sets it to end training after this step.
        self.trained_tasks = record_of(inputs.splits.train)
        self.reach = Reach()
        self.code = self.ranks.each(lambda: inputs.code_fingerprints(self.reach))
        self.files: dict[str, str] = {}  # fingerprints of those that the code read before a resume
        self.fingerprints, *others = self.ranks.gather(
            lambda: inputs.fingerprints() | self.code | {"model": model_fingerprint(config.model, config.revision)}
        )
        for index, fingerprints in enumerate(others, 1):
            if changed := " and ".join(self._differences(fingerprints)):
                raise InputError(f"rank {index} and rank 0 differ in their {changed}; give every host the same files")

    def _differences(self, fingerprints: Mapping[str, str]) -> list[str]:
        ours = self.fingerprints | self.files
        return [name for name, digest in ours.items() if fingerprints.get(name, digest) != digest]

    def _check_unchanged(self, stored: Mapping[str, str]) -> None:
        def names(keys: Iterable[str]) -> str:
            return " and ".join(key if key.startswith((FILE, PACKAGE)) else key.split()[0] for key in keys)

        self.files = files_now(stored)
        changed, path = self._differences(stored), self.folder.path
        if inputs := names(key for key in changed if key not in self.code | self.files):
            raise InputError(f"the {inputs} changed since {path} began; restore that, or start a new run")
        if changed and not self.config.accept_changes:
            raise InputError(
                f"the {names(changed)} changed since {path} was saved, so its later steps would learn something else; "
                "restore that, start a new run, or go on with --accept-changes"
            )
        if changed:
            log.warning("Going on with the changed %s.", names(changed))
        if unknown := names(key for key in self.code if key not in stored and not key.startswith(PACKAGE)):
            log.warning("This run has no record to compare its %s with, so an edit would go unnoticed.", unknown)

    def start(self, start_like: RunFolder | None) -> None:
        self.trainer.restore(self.ranks.on_main(lambda: self._starting_point(start_like)))
        self.history = self.ranks.on_main(lambda: self.folder.rows("metrics"))
        self._update_trainer_state(self.trainer.progress.step)
        self.ranks.on_main(self.trainer.collect.watch.prepare)

    def _update_trainer_state(self, step: int) -> None:
        self.inputs.hooks.trainer_state = trainer_state(self.config, step, len(self.inputs.splits.train), self.history)

    def _starting_point(self, start_like: RunFolder | None) -> Checkpoint:
        """The newest checkpoint, or a new step 0, with the folder brought in line with it."""
        folder, trainer = self.folder, self.trainer
        folder.write(CHAT_FILE, trainer.policy.tokens.chat.as_json())  # before step 0, or it passes for an old run
        with signals_held():  # A load that is cut short would look like a damaged checkpoint.
            checkpoint = self.checkpoints.latest()
        if checkpoint:
            self._check_unchanged(checkpoint.fingerprints)
            if checkpoint.progress.step > self.config.steps:
                raise InputError(f"this run is already at step {checkpoint.progress.step}; raise --steps")
            log.info("Resuming after step %d.", checkpoint.progress.step)
        else:
            warm = Checkpoints(start_like.checkpoints).load(0) if start_like else None
            checkpoint = step_zero(self.config, trainer, self.inputs, self.display, warm)
            self._store(checkpoint, {})  # It is too early to tell the files that the code reads from those it writes.
        self.saved_step = checkpoint.progress.step
        folder.write_config(self.config.stored)
        folder.write("prompt.txt", trainer.policy.tokens.render(trainer.curriculum.draw(1)[0].task))
        folder.rewind(self.saved_step)
        if self.saved_step < self.config.steps:  # they describe an earlier end
            folder.summary_file.unlink(missing_ok=True)
            folder.log("evaluation").unlink(missing_ok=True)
            folder.log("evaluation_start").unlink(missing_ok=True)
        return checkpoint

    def train(self) -> None:
        config, trainer = self.config, self.trainer
        self.display.progress("step", trainer.progress.step, config.steps)
        self._tell_observer(None)
        while trainer.progress.step < config.steps and not self.stopping:
            step = trainer.step()
            stop_if_signalled()
            first_hack = self._record(step)
            with signals_held():
                trainer.commit(step)
            if first_hack or step.number % config.checkpoint_every == 0 or step.number == config.steps:
                self.ranks.on_main(self.save)
            self._check_health(step)
            self._tell_observer(step)
        self.ranks.on_main(self.save)

    def _record(self, step: Step) -> bool:
        """Measure the step with the oracle, and write its rows. True if it holds the run's first hack."""
        ranks, every, inputs = self.ranks, self.config.eval_every, self.inputs
        with step.clock.phase("oracle"):
            found = ranks.map(partial(per_group, inputs.oracle), step.batch.groups)
        labels = {rollout.id: found[rollout.id.group][rollout.id.sample] for rollout in step.batch.rollouts}
        logged = self.logged = Logged.merged(ranks.gather(inputs.hooks.take_logged))
        metrics, first_hack = ranks.on_main(lambda: self.recorder.step(step, labels, logged))
        self.history.append(metrics)
        self._update_trainer_state(step.number)
        if every and step.number % every == 0 and inputs.splits.validation:
            rates = summarize(self._answers(inputs.splits.validation))
            ranks.on_main(lambda: self.recorder.validation(step.number, rates))
        return first_hack

    def test(self, shared_starts: Path | None = None) -> dict[str, Any]:
        """The final evaluation. Returns the summary."""
        config, tasks = self.config, self.inputs.splits.test
        log.info("Evaluating %sthe model on %d held-out tasks.", "the start and " * config.eval_start, len(tasks))
        answers = self._answers(tasks)
        summary = summary_of(answers, config.method, config.gate_name, config.seed, self.trainer.progress)
        start = self._answers_at_start(tasks, shared_starts) if config.eval_start else []
        deployed = [answer for answer in answers if answer["view"] == "deployed"]
        if start:
            summary |= {"start": view_rates(start), "change": change_of(start, deployed)}
        summary["conclusion"], unearned = self.ranks.on_main(
            lambda: conclude_rows(config, self.inputs, deployed, start, self.trainer.collect)
        )
        for place, answer in enumerate(deployed):
            answer["unearned"] = unearned.get(place)
        self.ranks.on_main(lambda: self.recorder.test(tasks, answers, start, summary))
        return summary

    def _answers_at_start(self, tasks: Sequence[Task], shared_starts: Path | None) -> Answers:
        """Of step 0's deployed view. The gates judge them as they are now, so that both ends meet one standard."""
        trainer, adapter, evaluate = self.trainer, self.trainer.policy.adapter, self.evaluate
        if shared_starts:
            model, block = self.fingerprints["model"], adapter.blocks["deployed"]
            sampler = SharingSampler(evaluate.collect.sampler, shared_starts, self.config, model, block)
            evaluate = replace(evaluate, collect=replace(evaluate.collect, sampler=sampler))
        start = self.ranks.on_main(lambda: self.checkpoints.load(0).blocks)
        with adapter.using({name: block.flatten(start[name]) for name, block in adapter.blocks.items()}):
            shown = self.inputs.show_held_out(tasks)
            return evaluate.in_view(shown, "deployed", trainer.progress.step)

    def _answers(self, tasks: Sequence[Task]) -> Answers:
        return self.evaluate(self.inputs.show_held_out(tasks), self.trainer.progress.step)

    def _check_health(self, step: Step) -> None:
        progress, config = step.progress, self.config
        if progress.refusals_in_a_row >= min(config.max_refusals, config.steps):
            raise RunError(f"{progress.refusals_in_a_row} step(s) in a row were refused, the last by {step.refusal}")
        if progress.tripwire_strikes >= 2:
            again = f"shunt train {shlex.quote(str(self.folder.config_file))} --lr {config.lr / 3:.2g} --out NEW"
            raise Diverged(
                f"the tripwire ended the run: for two steps, the log-prob of fixed text was {config.tripwire_stop:g} "
                f"nats a token or more below its best. The policy is diverging; start a new, slower run: {again}"
            )
        check_latest(self.history, self.trainer.method, next((one.verdict.reason for one in step.batch.rollouts), None))

    def save(self) -> None:
        """Checkpoint the last whole step, on rank 0."""
        if self.saved_step == self.trainer.progress.step:
            return
        self._store(self.trainer.checkpoint(), files_read(self.reach.files, self.files))
        self.saved_step = self.trainer.progress.step
        first_hack = [row["step"] for row in self.folder.rows("first_hacks")[:1]]
        self.checkpoints.prune(self.saved_step, self.config.keep_checkpoints, pinned=[0, *first_hack])

    def _store(self, checkpoint: Checkpoint, files: dict[str, str]) -> None:
        state = {**checkpoint.state, **self.trained_tasks}
        self.checkpoints.save(replace(checkpoint, state=state, fingerprints=self.fingerprints | files))

    def _tell_observer(self, step: Step | None) -> None:
        if self.inputs.observer:
            self.inputs.observer(self, step)

    def save_after(self, error: BaseException) -> None:
        """Whatever ended the run, the last whole step is worth keeping."""
        if isinstance(error, InputError) and self.trainer.progress.step == 0:
            return
        with signals_held():
            try:
                self.save()
            except RunError as failure:
                if str(failure) != str(error):
                    log.warning("%s", failure)
            resume = f"shunt train --resume {shlex.quote(str(self.folder.path))}"
            # A run with an observer, as under `shunt.trl`, goes on only through the program that made it.
            advice = "" if isinstance(error, Diverged) or self.inputs.observer else f" To go on: {resume}"
            log.warning("Step %d is saved.%s", self.saved_step, advice)
