"""Makes an environment into a reward function that the guard can ask."""

from collections.abc import Callable, Sequence

from shunt.core.records import Rollout
from shunt.core.user.functions import FunctionEnvironment
from shunt.core.user.replay import replay
from shunt.core.user.tools import ToolEnvironment
from shunt.guard.experiment.scoring import Encode, RewardFunction


def by_replay(
    environment: ToolEnvironment,
    functions: Callable[[Sequence[Rollout]], FunctionEnvironment],
    names: Sequence[str],
    columns: set[str],
    encode: Encode | None,
) -> list[RewardFunction]:
    """One for the sum of all rewards, since one replay gives them all. None if the class forbids replays.

    `functions` gives the user's reward functions for some rollouts. They have these `names`, and take these `columns`.
    """
    if not environment.is_replayable:
        return []
    names = [*names, *dict.fromkeys(environment.reward_names)]

    def score(rollouts: Sequence[Rollout]) -> list[float | None]:
        return replay(environment, functions(rollouts), rollouts)

    found = RewardFunction(" + ".join(names), score, encode, replays=True, names=names)
    found.columns, found.tools = environment.columns | columns, environment.parameters
    return [found]
