"""What a new run starts from: an adapter, a warm start, a primed quarantine."""

from collections.abc import Iterable, Sequence
from itertools import repeat
from typing import Literal

from shunt.audit.display import Display
from shunt.core import Example
from shunt.jobs.assembly import start_from_export
from shunt.jobs.workload import Workload
from shunt.training.checkpoints import Checkpoint
from shunt.training.supervised import supervise
from shunt.training.trainer import Trainer


def step_zero(trainer: Trainer, workload: Workload, display: Display) -> Checkpoint:
    config, policy = trainer.config, trainer.policy

    def teach(
        title: str, route: Literal["keep", "quarantine"], examples: Iterable[Sequence[Example]], steps: int
    ) -> None:
        batches = (list(map(policy.tokens.example, batch)) for batch in examples)
        display.progress(title, 0, steps)
        for done, loss in enumerate(supervise(policy, route, batches, steps, config.warm_start_lr), 1):
            if done % 5 == 0 or done == steps:
                display.progress(title, done, steps, f"loss {loss:.3f}")

    start_from_export(policy, config)
    if workload.suite and config.warm_start_steps:
        teach("warm start", "keep", workload.suite.warm_start(config), config.warm_start_steps)
    if config.sampling_view == "full" and config.prime_steps:
        teach("priming", "quarantine", repeat(workload.priming()), config.prime_steps)
    trainer.begin()
    return trainer.checkpoint()
