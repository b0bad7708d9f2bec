"""Shunt stops reward hacking in reinforcement learning on language and vision-language models.

These names, the command and the run folder are the public surface. The submodules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shunt.core.errors import InputError, RunError

if TYPE_CHECKING:
    from shunt.cli.audit.job import audit
    from shunt.cli.check_gate.job import check_gate
    from shunt.cli.check_reward import check_reward
    from shunt.cli.report import report
    from shunt.guard.guard import Guard
    from shunt.integrations.guarded.function import guarded
    from shunt.trainer.config.whole import Config
    from shunt.trainer.jobs.ask import load
    from shunt.trainer.jobs.evaluate import evaluate
    from shunt.trainer.jobs.export import export
    from shunt.trainer.jobs.train import train

__all__ = [
    "Config",
    "Guard",
    "InputError",
    "RunError",
    "audit",
    "check_gate",
    "check_reward",
    "evaluate",
    "export",
    "guarded",
    "load",
    "report",
    "train",
]

_LAZY = {
    "Config": "shunt.trainer.config.whole",
    "Guard": "shunt.guard.guard",
    "audit": "shunt.cli.audit.job",
    "check_gate": "shunt.cli.check_gate.job",
    "check_reward": "shunt.cli.check_reward",
    "evaluate": "shunt.trainer.jobs.evaluate",
    "export": "shunt.trainer.jobs.export",
    "guarded": "shunt.integrations.guarded.function",
    "load": "shunt.trainer.jobs.ask",
    "report": "shunt.cli.report",
    "train": "shunt.trainer.jobs.train",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `shunt --help` and the sandbox's workers start quickly."""
    if name not in _LAZY:
        raise AttributeError(f"module 'shunt' has no attribute {name!r}")
    if name in ("check_gate", "evaluate", "export", "load", "train"):
        import_module("shunt.core.extras").require_train(f"shunt.{name}")
    return getattr(import_module(_LAZY[name]), name)
