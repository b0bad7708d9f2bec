"""TRL's `GRPOConfig` and `GRPOTrainer` over Shunt's loop. docs/reference/shunt-trl.md says what differs."""

from shunt.core.extras import require_train

require_train("shunt.trl")

from shunt.trl.config import GRPOConfig  # noqa: E402
from shunt.trl.trainer import GRPOTrainer  # noqa: E402

__all__ = ["GRPOConfig", "GRPOTrainer"]
