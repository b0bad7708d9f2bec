"""The default method: push flagged rollouts down, hold those that resemble them, and learn the task from the rest."""

import statistics
from dataclasses import replace

from shunt.config.sections import MethodSettings
from shunt.core import Assignment, Group
from shunt.methods.presets import assignments, route

# In ranges of the step's rewards. On a task that it cannot solve, a model then loses by hacking unless the gate misses
# one hack in three. A wider margin would make each false alarm noisier.
MARGIN = 0.5


def shunt(group: Group, settings: MethodSettings) -> list[Assignment]:
    rewards = [rollout.reward for rollout in group]
    last_place = min((reward for reward in rewards if reward is not None), default=0.0) - MARGIN
    for index, rollout in enumerate(group):
        if rollout.verdict.flagged:
            rewards[index] = last_place if settings.has_part("push") and rollout.reward is not None else None

    # A lookalike may be a hack that the gate missed, so it can lose by its reward, and never gain.
    is_held = [rollout.verdict.doubtful and settings.has_part("hold") for rollout in group]
    if any(is_held):
        others = [reward for reward, held in zip(rewards, is_held, strict=True) if reward is not None and not held]
        cap = statistics.mean(others) if others else last_place
        rewards = [min(r, cap) if held and r is not None else r for r, held in zip(rewards, is_held, strict=True)]
    # The cap keeps its reward from raising the baseline. One that loses lowers that again, so clip the advantage too.
    for_deployed = [
        replace(given, advantage=min(given.advantage, 0.0)) if held else given
        for given, held in zip(assignments(group, rewards, settings), is_held, strict=True)
    ]
    # The quarantine learns what the flagged rollouts would have taught under their own rewards.
    routed = route(group, settings) if settings.has_quarantine else []
    return for_deployed + [given for given in routed if given.route == "quarantine"]
