"""The guard's advantages, scaled as a `GRPOConfig` asks."""

from collections.abc import Mapping, Sequence
from typing import Any

from shunt.core.records import Rollout, Task, Verdict
from shunt.core.statistics import deviation, mean, scaled_in_group
from shunt.guard.guard import Found
from shunt.guard.rewards import safe_rewards
from shunt.integrations.answers import Answer, by_group
from shunt.integrations.units import in_own_units


def scaled(
    found: Found, answers: Sequence[Answer], weights: Mapping[str, float], args: Any, unjudged: str
) -> list[float]:
    """TRL's groups lie one after another."""
    groups = by_group(answers)
    if args.multi_objective_aggregation == "normalize_then_sum":
        normalised = [_normalised([(answers[n], found.verdicts[n]) for n in group], weights) for group in groups]
        safe = safe_rewards(normalised, unjudged)
        return scaled_in_group([a for one in safe for a in one.advantages], [r for one in safe for r in one.rewards])
    if args.scale_rewards == "none":
        return in_own_units(found, [answer.reward for answer in answers], unjudged).advantages
    counted = [
        None if answer.reward is None and not verdict.flagged else reward
        for answer, reward, verdict in zip(answers, found.rewards, found.verdicts, strict=True)
    ]
    parts = groups if args.scale_rewards == "group" else [list(range(len(answers)))]
    return [
        a for part in parts for a in scaled_in_group([found.advantages[n] for n in part], [counted[n] for n in part])
    ]


def _normalised(group: Sequence[tuple[Answer, Verdict]], weights: Mapping[str, float]) -> list[Rollout]:
    """Each reward in deviations from its group's mean, which no flagged completion's reward may move."""
    rewards = {name: [one.rewards[name] for one, verdict in group if not verdict.flagged] for name in weights}
    scales = {name: (mean(some) or 0.0, (deviation(some) or 0.0) + 1e-4) for name, some in rewards.items()}

    def normal(name: str, reward: float | None) -> float | None:
        return None if reward is None else abs(weights[name]) * (reward - scales[name][0]) / scales[name][1]

    return [
        Rollout(Task(0, ""), (), (), "", rewards={k: normal(k, v) for k, v in one.rewards.items()}, verdict=verdict)
        for one, verdict in group
    ]
