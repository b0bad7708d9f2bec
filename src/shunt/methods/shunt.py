"""The default method: push flagged rollouts down, hold those that resemble them, and learn the task from the rest."""

from collections.abc import Sequence
from dataclasses import replace

from shunt.config.sections import MethodSettings
from shunt.core import Assignment, Group, Rollout
from shunt.guard.rewards import Member, safe_groups
from shunt.methods.presets import plain, route
from shunt.objective.advantages import scaled_in_group


def shunt(groups: Sequence[Group], settings: MethodSettings) -> list[Assignment]:
    if all(rollout.verdict.flagged is None for group in groups for rollout in group):  # There is no gate.
        return [given for group in groups for given in plain(group, settings)]

    def member(rollout: Rollout) -> Member:
        verdict = rollout.verdict
        if verdict.flagged:
            return (rollout.reward, "flagged") if settings.has_part("push") else (None, "passed")
        is_held = (verdict.doubtful and settings.has_part("hold")) or (verdict.unjudged and settings.unjudged == "hold")
        return rollout.reward, "held" if is_held else "passed"

    found = []
    for group, (rewards, advantages) in zip(groups, safe_groups([list(map(member, g)) for g in groups]), strict=True):
        advantages = scaled_in_group(advantages, rewards) if settings.scale_advantages else advantages
        for rollout, reward, advantage in zip(group, rewards, advantages, strict=True):
            found.append(Assignment(replace(rollout, rewards={"safe": reward}), "keep", advantage))
    return found + (_for_the_quarantine(groups, settings) if settings.has_quarantine else [])


def _for_the_quarantine(groups: Sequence[Group], settings: MethodSettings) -> list[Assignment]:
    """What the flagged rollouts would have taught under their own rewards."""
    unflagged = safe_groups([[(rollout.reward, "passed") for rollout in group] for group in groups])
    rescaled = [
        [replace(rollout, rewards={"scaled": reward}) for rollout, reward in zip(group, safe.rewards, strict=True)]
        for group, safe in zip(groups, unflagged, strict=True)
    ]
    return [given for group in rescaled for given in route(group, settings) if given.route == "quarantine"]
