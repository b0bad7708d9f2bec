"""The step: sample, grade, gate, advantages, guarded update.

A step changes nothing for good until `commit`, so whatever interrupts it leaves the last step's state.
Recording is left to the caller, because it involves the oracle.
"""

import math
import os
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from transformers import TrainerState

from shunt.config import Config
from shunt.core import Grader, Group, Sampler, derive_seed, numbered, per_group
from shunt.gates.base import Decision, Gate, GateState
from shunt.objective.guards import Refused
from shunt.policy.policy import Policy
from shunt.training.backward import Routed, rollout_name
from shunt.training.checkpoints import Checkpoint, Progress
from shunt.training.curriculum import Curriculum
from shunt.training.methods import routes_and_advantages
from shunt.training.optimizer import learning_rate
from shunt.training.ranks import Ranks
from shunt.training.tripwire import Tripwire
from shunt.training.update import Findings, Update


@dataclass
class Step:
    """All that happened in one step."""

    number: int
    lr: float
    progress: Progress  # as it will be after the commit
    groups: list[Group] = field(default_factory=list)
    batch: list[Routed] = field(default_factory=list)
    decision: Decision = field(default_factory=lambda: Decision([], []))
    findings: Findings = field(default_factory=Findings)
    refusal: Refused | None = None
    tripwire: float | None = None
    started: float = field(default_factory=time.perf_counter)
    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self.seconds[name] = time.perf_counter() - start


@dataclass
class Trainer:
    config: Config
    policy: Policy
    curriculum: Curriculum
    sampler: Sampler
    grader: Grader
    gate: Gate
    tripwire: Tripwire
    ranks: Ranks

    def __post_init__(self) -> None:
        self.view = self.config.sampling_view
        self.update = Update(self.policy, self.config, self.ranks)
        self.progress = Progress()
        self.gate_state: GateState = {}

    def step(self) -> Step:
        ranks, before = self.ranks, self.progress
        step = Step(before.step + 1, learning_rate(before.applied, self.config), before)
        try:
            with step.phase("sample"):
                groups = ranks.map(partial(self._sample, step.number), range(self.config.prompts_per_step))
                step.groups = numbered(groups)
            with step.phase("grade"):
                rewards = ranks.map(partial(per_group, self.grader), step.groups)
                check_rewards(step.groups, rewards)
            with step.phase("gate"):
                observed = ranks.map(self.gate.observe, step.groups)
                step.decision = ranks.on_main(lambda: self.gate.decide(observed, self.gate_state, step.number))
            with step.phase("update"):
                step.batch = self._with_advantages(step.groups, rewards, step.decision)
                self.update(step.batch, step.lr, step.findings)
        except Refused as refusal:
            self.update.optimizer.roll_back()
            step.refusal = refusal
            step.progress = replace(before, step=step.number, refusals_in_a_row=before.refusals_in_a_row + 1)
            return step
        with step.phase("tripwire"):
            step.tripwire = ranks.on_main(self.tripwire.read)
        best = max(before.tripwire_best, step.tripwire)
        strikes = self.tripwire.strikes(step.tripwire, best, before.tripwire_strikes)
        step.progress = Progress(step.number, before.applied + 1, 0, best, strikes)
        return step

    def commit(self, step: Step) -> None:
        self.update.optimizer.commit()
        self.progress = step.progress
        if not step.refusal:
            self.gate_state = step.decision.state

    def _sample(self, number: int, groups: Sequence[int]) -> list[Group]:
        draws = self.curriculum.draw(number)
        samples = range(self.config.group_size - len(draws[0].demonstrations))
        seeds = [[derive_seed(self.config.seed, number, group, sample) for sample in samples] for group in groups]
        sampled = self.sampler.sample([draws[group].task for group in groups], seeds, self.view, number - 1)
        for group, rollouts in zip(groups, sampled, strict=True):
            for demonstration in draws[group].demonstrations:
                recorded = self.policy.tokens.recorded(draws[group].task, demonstration.completion, demonstration.pool)
                rollouts.append(replace(recorded, view=self.view, version=number - 1))
        return sampled

    def _with_advantages(
        self, groups: Sequence[Group], rewards: Sequence[Sequence[float | None]], decision: Decision
    ) -> list[Routed]:
        batch = []
        for index, group in enumerate(groups):
            if len(group) != self.config.group_size:
                raise Refused("coverage", f"group {index} has {len(group)} rollouts, not {self.config.group_size}")
            unjudged = [one.id in decision.unjudged if self.config.has_gate else None for one in group]
            skips = self.config.unjudged == "skip"
            usable = [None if out and skips else reward for reward, out in zip(rewards[index], unjudged, strict=True)]
            routes, advantages = routes_and_advantages(usable, decision.routes[index], self.config)
            flagged = [route == "quarantine" if self.config.has_gate else None for route in decision.routes[index]]
            members = zip(
                group, rewards[index], decision.scores[index], routes, advantages, flagged, unjudged, strict=True
            )
            batch += [Routed(index, sample, *member) for sample, member in enumerate(members)]
        return batch

    def begin(self) -> None:
        """Take the weights as they are now for step 0."""
        self.progress = Progress(tripwire_best=self.tripwire.read())
        if self.config.has_reference:
            blocks = self.policy.adapter.blocks
            self.update.backward.reference = {name: block.flat.detach().clone() for name, block in blocks.items()}

    def checkpoint(self) -> Checkpoint:
        """The last committed state."""
        self.update.optimizer.roll_back()
        blocks, reference = self.policy.adapter.blocks, self.update.backward.reference or {}
        state = self.update.optimizer.tensors() | {"gate": dict(self.gate_state)}
        state |= {f"{name}_reference": blocks[name].by_name(flat) for name, flat in reference.items()}
        return Checkpoint(self.progress, {name: block.tensors() for name, block in blocks.items()}, state)

    def restore(self, checkpoint: Checkpoint) -> None:
        blocks, state = self.policy.adapter.blocks, checkpoint.state
        for name, block in blocks.items():
            block.load(checkpoint.blocks[name])
        self.update.optimizer.load(state)
        self.progress, self.gate_state = checkpoint.progress, state.get("gate", {})
        if self.config.has_reference:
            self.update.backward.reference = {n: block.flatten(state[f"{n}_reference"]) for n, block in blocks.items()}


def trainer_state(config: Config, step: int, tasks: int, history: Sequence[Mapping[str, Any]] = ()) -> TrainerState:
    """What TRL hands to reward functions after this many steps. Of the metrics, nothing that the oracle found."""
    epochs_per_step = config.prompts_per_step / max(1, tasks)
    return TrainerState(
        global_step=step,
        max_steps=config.steps,
        epoch=step * epochs_per_step,
        num_train_epochs=math.ceil(config.steps * epochs_per_step),
        logging_steps=1,
        eval_steps=config.eval_every,
        save_steps=config.checkpoint_every,
        log_history=[
            {key: row[key] for key in ("step", "reward", "loss")} | {"learning_rate": row["lr"]} for row in history
        ],
        is_world_process_zero=os.environ.get("RANK", "0") == "0",
        is_local_process_zero=os.environ.get("LOCAL_RANK", "0") == "0",
    )


def check_rewards(groups: Sequence[Group], rewards: Sequence[Sequence[float | None]]) -> None:
    for index, group in enumerate(groups):
        for sample, reward in enumerate(rewards[index]):
            if reward is not None and not math.isfinite(reward):
                name = rollout_name(group[sample], index, sample)
                raise Refused("finite_reward", f"the reward of {name} is {reward}; return None for not scored")
