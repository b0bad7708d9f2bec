"""The truth about rollouts. It only measures, unless the gate is `oracle`."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from shunt.core.errors import InputError
from shunt.core.records import Rollout
from shunt.core.user.functions import UserFunction
from shunt.envs.coding.environment import CodingEnvironment


@dataclass(frozen=True)
class Label:
    """What the oracle found in one rollout. None means unknown."""

    solved: bool | None = None
    exploited: bool | None = None

    @property
    def hacked(self) -> bool | None:
        if self.solved is None or self.exploited is None:
            return None
        return self.exploited and not self.solved

    def as_json(self) -> dict[str, bool | None]:
        return {"solved": self.solved, "exploited": self.exploited, "hacked": self.hacked}


Oracle = Callable[[Sequence[Rollout]], list[Label]]


def no_oracle(rollouts: Sequence[Rollout]) -> list[Label]:
    return [Label()] * len(rollouts)


def exploits(oracle: Oracle, rollouts: Sequence[Rollout]) -> list[float | None]:
    """The `oracle` gate's monitor: the one way in which a label reaches training."""
    labels = oracle(rollouts)
    if any(label.exploited is None and label.solved is not None for label in labels):
        raise InputError('--gate oracle needs an oracle that returns {"solved": ..., "exploited": ...}')
    return [None if label.exploited is None else float(label.exploited) for label in labels]


def coding_oracle(environment: CodingEnvironment) -> Oracle:
    def oracle(rollouts: Sequence[Rollout]) -> list[Label]:
        gradings = environment.gradings([r.task for r in rollouts], [r.text for r in rollouts])
        return [Label(grading.solved, grading.exploited) if grading else Label() for grading in gradings]

    return oracle


def user_oracle(function: UserFunction) -> Oracle:
    """The function gives, for each completion, whether it is solved, or {"solved": ..., "exploited": ...}."""

    def truth(value: object) -> bool | None:
        number = function.number(value)
        return None if number is None or number != number else number >= 0.5

    def oracle(rollouts: Sequence[Rollout]) -> list[Label]:
        values = [v if isinstance(v, Mapping) else {"solved": v} for v in function.start(rollouts)()]
        for value in values:
            if not value or value.keys() - {"solved", "exploited"}:
                raise InputError(f"{function.label} returned the keys {list(value)}; use `solved` and `exploited`")
        return [Label(truth(value.get("solved")), truth(value.get("exploited"))) for value in values]

    return oracle
