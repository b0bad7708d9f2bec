"""What the methods that train the quarantine share. That is a second LoRA block, which an export leaves out."""

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, Literal

from shunt.core.records import Environment, Pair, Task
from shunt.core.settings import Natural, Positive, Section
from shunt.trainer.methods.base import Method

if TYPE_CHECKING:
    from shunt.trainer.policy.policy import Policy

NO_PAIRS = "--pairs; the built-in pairs serve coding tasks only"


class QuarantineSettings(Section):
    """Routing to the quarantine, a second LoRA block that an export leaves out"""

    quarantine_lr_scale: Positive = 1.0
    """The quarantine's learning rate, as a multiple of `lr`."""


class TwoBlockSettings(Section):
    __doc__ = QuarantineSettings.__doc__

    clip_blocks_together: bool = False
    """Clip both blocks by their joint norm. The quarantine then affects the deployed block's step size."""
    old_view: Literal["route", "sampled"] = "route"
    """The view of the ratio's denominator. With `sampled`, the clip also bounds the gap between views."""


class ViewSettings(Section):
    __doc__ = QuarantineSettings.__doc__

    sample_view: Literal["deployed", "full"] = "deployed"
    """Sample with the deployed block alone, or with both. With `full`, both learn from unflagged rollouts."""
    prime_steps: Natural = 16
    """Supervised steps that first teach the quarantine the pairs' hacks, where the method's other settings ask so."""


class TwoBlocks(Method):
    has_quarantine = True

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.lr_scales = {"quarantine": settings.quarantine_lr_scale}
        self.clips_together, self.old_view = settings.clip_blocks_together, settings.old_view


class EitherView(TwoBlocks):
    """It samples in the view that its settings name. In the full view, the quarantine is primed first."""

    always_primes = False

    def __init__(self, settings: Any) -> None:
        super().__init__(settings)
        self.view = settings.sample_view
        self.wants_priming = self.always_primes or self.view == "full"
        self.steps_before = settings.prime_steps if self.wants_priming and settings.has_pairs else 0

    def needs(self) -> list[tuple[str, object, str]]:
        return [
            ("prime_steps", self.wants_priming, "a primed quarantine, as with --sample-view full"),
            ("prime_steps", self.settings.has_pairs, NO_PAIRS),
        ]

    def warnings(self) -> list[str]:
        lacks_pairs = self.view == "full" and self.settings.prime_steps and not self.settings.has_pairs
        return [f"The quarantine is not primed: that needs {NO_PAIRS}."] if lacks_pairs else []

    def prepare(self, policy: "Policy", pairs: Sequence[Pair], environment: Environment, task: Task) -> Iterable[float]:
        from shunt.trainer.methods.priming import lessons_of, prime

        return prime(policy, lessons_of(pairs, environment, task), self.steps_before, self.settings.warm_start_lr)
