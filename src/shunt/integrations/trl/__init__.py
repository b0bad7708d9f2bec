"""TRL's own `GRPOTrainer`, with the guard between its rewards and its advantages. See docs/guard.md."""

from importlib.util import find_spec

if not find_spec("trl"):
    raise ImportError("GuardedGRPOTrainer is a subclass of TRL's trainer; run `pip install trl`")

from shunt.integrations.trl.trainer import GuardedGRPOTrainer

__all__ = ["GuardedGRPOTrainer"]
