"""Shunt: GRPO for graders that can be fooled. It flags the hacks, and trains the task and not the cheat.

These names, the command and the run folder are the public surface. The submodules may change.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from shunt.core import InputError, RunError

if TYPE_CHECKING:
    from shunt.config.whole import Config
    from shunt.experiments.audit.job import audit
    from shunt.experiments.check_gate import check_gate
    from shunt.experiments.check_reward import check_reward
    from shunt.guard.guard import Guard
    from shunt.integrations.guarded.function import guarded
    from shunt.jobs.ask import load
    from shunt.jobs.evaluate import evaluate
    from shunt.jobs.export import export
    from shunt.jobs.report import report
    from shunt.jobs.train import train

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
    "Config": "shunt.config.whole",
    "Guard": "shunt.guard.guard",
    "audit": "shunt.experiments.audit.job",
    "check_gate": "shunt.experiments.check_gate",
    "check_reward": "shunt.experiments.check_reward",
    "evaluate": "shunt.jobs.evaluate",
    "export": "shunt.jobs.export",
    "guarded": "shunt.integrations.guarded.function",
    "load": "shunt.jobs.ask",
    "report": "shunt.jobs.report",
    "train": "shunt.jobs.train",
}


def __getattr__(name: str) -> Any:
    """Imported on first use, so that `shunt --help` and the sandbox's workers start quickly."""
    if name not in _LAZY:
        raise AttributeError(f"module 'shunt' has no attribute {name!r}")
    if name in ("check_gate", "evaluate", "export", "load", "train"):
        import_module("shunt.extras").require_train(f"shunt.{name}")
    return getattr(import_module(_LAZY[name]), name)
