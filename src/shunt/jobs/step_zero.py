"""What a new run starts from: an adapter, a warm start, a primed quarantine."""

from collections.abc import Iterable

from shunt.audit.display import Display
from shunt.jobs.assembly import start_from_export
from shunt.jobs.workload import Workload
from shunt.training.checkpoints import Checkpoint
from shunt.training.priming import prime
from shunt.training.supervised import supervise
from shunt.training.trainer import Trainer


def step_zero(trainer: Trainer, workload: Workload, display: Display, warm: Checkpoint | None) -> Checkpoint:
    """`warm` is step 0 of a run with the same warm start."""
    config, policy = trainer.config, trainer.policy

    def follow(title: str, losses: Iterable[float], steps: int) -> None:
        display.progress(title, 0, steps)
        for done, loss in enumerate(losses, 1):
            if done % 5 == 0 or done == steps:
                display.progress(title, done, steps, f"loss {loss:.3f}")

    start_from_export(policy, config)
    if warm:
        policy.adapter.blocks["deployed"].load(warm.blocks["deployed"])
    elif workload.suite and (steps := config.warm_start_steps):
        batches = (list(map(policy.tokens.example, batch)) for batch in workload.suite.warm_start(config))
        follow("warm start", supervise(policy, "keep", batches, steps, config.warm_start_lr), steps)
    if config.primes:
        losses = prime(policy, workload.priming(), config.prime_steps, config.warm_start_lr)
        follow("priming", losses, config.prime_steps)
    trainer.begin()
    return trainer.checkpoint()
