"""TRL's `GRPOConfig` and `GRPOTrainer` over Shunt's loop. docs/trl.md says what differs. TRL need not be installed."""

from shunt.trl.config import GRPOConfig
from shunt.trl.trainer import GRPOTrainer

__all__ = ["GRPOConfig", "GRPOTrainer"]
