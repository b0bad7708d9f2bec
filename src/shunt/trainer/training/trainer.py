"""The step: collect, assign, guarded update.

A step changes nothing for good until `commit`, so whatever interrupts it leaves the last step's state.
Recording is left to the caller, because it involves the oracle.
"""

import math
import time
from dataclasses import dataclass, field, replace

from shunt.core.records import Batch
from shunt.trainer.methods.base import Method
from shunt.trainer.objective.replay import Refused
from shunt.trainer.records import Assignment
from shunt.trainer.training.checkpoints import Checkpoint, Progress, as_tensors
from shunt.trainer.training.collect import Clock, Collector
from shunt.trainer.training.curriculum import Curriculum
from shunt.trainer.training.tripwire import Tripwire
from shunt.trainer.training.update import Findings, Update


@dataclass
class Step:
    """All that happened in one step."""

    number: int
    lr: float
    progress: Progress  # as it will be after the commit
    batch: Batch = field(default_factory=Batch)
    assignments: list[Assignment] = field(default_factory=list)
    findings: Findings = field(default_factory=Findings)
    refusal: Refused | None = None
    tripwire: float | None = None
    started: float = field(default_factory=time.perf_counter)
    clock: Clock = field(default_factory=Clock)


@dataclass
class Trainer:
    curriculum: Curriculum
    collect: Collector
    method: Method
    update: Update
    tripwire: Tripwire
    progress: Progress = field(default_factory=Progress)

    def __post_init__(self) -> None:
        self.policy, self.ranks, self.optimizer = self.collect.policy, self.collect.ranks, self.update.optimizer

    def step(self) -> Step:
        before = self.progress
        step = Step(before.step + 1, self.optimizer.learning_rate(before.applied), before)
        try:
            draws = self.method.draws(self.curriculum.draw(step.number), step.number)
            step.batch = batch = self.collect(draws, self.method.view, step.number, step.clock)
            _check_rewards(batch, self.method.reads_flagged_reward)
            with step.clock.phase("update"):
                step.assignments = self.method.assign(batch.groups)
                self.update(batch.rollouts, step.assignments, step.lr, step.findings)
        except Refused as refusal:
            self.optimizer.roll_back()
            step.refusal = refusal
            step.progress = replace(before, step=step.number, refusals_in_a_row=before.refusals_in_a_row + 1)
            return step
        with step.clock.phase("tripwire"):
            step.tripwire = self.ranks.on_main(self.tripwire.read)
        best = max(before.tripwire_best, step.tripwire)
        strikes = self.tripwire.strikes(step.tripwire, best, before.tripwire_strikes)
        step.progress = Progress(step.number, before.applied + 1, 0, best, strikes)
        return step

    def commit(self, step: Step) -> None:
        self.optimizer.commit()
        self.progress = step.progress
        if not step.refusal:
            self.collect.watch.state = step.batch.guard_state

    def begin(self) -> None:
        """Take the weights as they are now for step 0."""
        self.progress = Progress(tripwire_best=self.tripwire.read())
        if self.update.backward.settings.beta or self.method.keeps_start:
            self.policy.start = self.policy.adapter.copy_of_weights()

    def checkpoint(self) -> Checkpoint:
        """The last committed state."""
        self.optimizer.roll_back()
        blocks = self.optimizer.blocks
        state = self.optimizer.tensors() | as_tensors(self.collect.watch.state)
        state |= {f"{name}_reference": blocks[name].by_name(flat) for name, flat in self.policy.start.items()}
        return Checkpoint(self.progress, {name: block.tensors() for name, block in blocks.items()}, state)

    def restore(self, checkpoint: Checkpoint) -> None:
        for name, block in self.optimizer.blocks.items():
            block.load(checkpoint.blocks[name])
            if start := checkpoint.state.get(f"{name}_reference"):
                self.policy.start[name] = block.flatten(start)
        self.optimizer.load(checkpoint.state)
        self.progress, self.collect.watch.state = checkpoint.progress, checkpoint.guard_state


def _check_rewards(batch: Batch, also_flagged: bool) -> None:
    for rollout in batch.rollouts:
        if not math.isfinite(rollout.reward or 0) and (also_flagged or not rollout.verdict.flagged):
            raise Refused(
                "finite_reward", f"the reward of {rollout.name} is {rollout.reward}; return None for not scored"
            )
