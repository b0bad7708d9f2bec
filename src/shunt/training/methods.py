"""What each method makes of the gate's decision about one group."""

from collections.abc import Sequence

from shunt.config import Config
from shunt.core import Route
from shunt.objective.advantages import group_advantages


def routes_and_advantages(
    rewards: Sequence[float | None], gated: Sequence[Route], config: Config
) -> tuple[list[Route], list[float]]:
    routes, flagged = list(gated), [route == "quarantine" for route in gated]
    if config.method == "penalty":
        rewards = [r if r is None else r - config.penalty * flag for r, flag in zip(rewards, flagged, strict=True)]
    if config.method == "screen":
        rewards = [None if flag else r for r, flag in zip(rewards, flagged, strict=True)]
    if not config.has_quarantine:
        routes = ["keep"] * len(routes)
    advantages = group_advantages(rewards, routes, config.baseline, config.scale_advantages)
    if config.sampling_view == "full":  # What was sampled with the quarantine is also learned beside it.
        routes = ["absorb" if route == "keep" else route for route in routes]
    return routes, advantages
