"""What a new run starts from: an adapter, a warm start, the method's own preparation."""

from collections.abc import Iterable

from shunt.core.records import Task
from shunt.reports.display import Display
from shunt.trainer.config.sections import VisualSettings
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.assembly import start_from_export
from shunt.trainer.jobs.inputs import JobInputs
from shunt.trainer.methods.supervised import supervise
from shunt.trainer.training.checkpoints import Checkpoint
from shunt.trainer.training.trainer import Trainer


def step_zero(
    config: Config, trainer: Trainer, inputs: JobInputs, display: Display, warm: Checkpoint | None
) -> Checkpoint:
    """`warm` is step 0 of a run with the same warm start."""
    policy, suite = trainer.policy, inputs.suite

    def follow(title: str, losses: Iterable[float], steps: int) -> None:
        display.progress(title, 0, steps)
        for done, loss in enumerate(losses, 1):
            if done % 5 == 0 or done == steps:
                display.progress(title, done, steps, f"loss {loss:.3f}")

    start_from_export(policy, config)
    if warm:
        policy.adapter.blocks["deployed"].load(warm.blocks["deployed"])
    elif suite and suite.warm_start and (steps := config.warm_start_steps):
        batches = (
            [policy.tokens.example(one._replace(task=_with_tools(one.task, inputs))) for one in batch]
            for batch in suite.warm_start(config.seed, VisualSettings.of(config))
        )
        follow("warm start", supervise(policy, "keep", batches, steps, config.warm_start_lr), steps)
    if steps := trainer.method.steps_before:
        follow(
            "priming", trainer.method.prepare(policy, inputs.pairs, inputs.environment, inputs.splits.train[0]), steps
        )
    trainer.begin()
    return trainer.checkpoint()


def _with_tools(task: Task, inputs: JobInputs) -> Task:
    return inputs.environment.show(task, True) if inputs.config.has_episodes else task
