"""The simple methods. Each turns one judged group into assignments, and has a row in `config/catalog.py`."""

from collections.abc import Sequence
from dataclasses import replace
from pkgutil import resolve_name

from shunt.config.sections import MethodSettings
from shunt.core import Assignment, Group, Method, Route
from shunt.objective.advantages import group_advantages


def build_method(settings: MethodSettings) -> Method:
    assign = resolve_name(settings.preset.code)

    def method(groups: Sequence[Group]) -> list[Assignment]:
        usable = [[r for r in group if not (r.verdict.unjudged and settings.skips_unjudged)] for group in groups]
        usable = [group for group in usable if group]
        if settings.preset.takes_the_step:
            found = assign(usable, settings)
        else:
            found = [assignment for group in usable for assignment in assign(group, settings)]
        return [
            _held(given) if settings.holds_unjudged and given.rollout.verdict.unjudged else given for given in found
        ]

    return method


def _held(given: Assignment) -> Assignment:
    return replace(given, advantage=min(given.advantage, 0.0))


def plain(group: Group, settings: MethodSettings) -> list[Assignment]:
    return assignments(group, [rollout.reward for rollout in group], settings)


def penalty(group: Group, settings: MethodSettings) -> list[Assignment]:
    fined = [r.reward - settings.penalty if r.verdict.flagged and r.reward is not None else r.reward for r in group]
    return assignments(group, fined, settings)


def screen(group: Group, settings: MethodSettings) -> list[Assignment]:
    return assignments(group, [None if rollout.verdict.flagged else rollout.reward for rollout in group], settings)


def absorb(group: Group, settings: MethodSettings) -> list[Assignment]:
    return assignments(group, [rollout.reward for rollout in group], settings, ["absorb"] * len(group))


def route(group: Group, settings: MethodSettings) -> list[Assignment]:
    # A rollout that was sampled with both blocks running is also learned with both running.
    passed: Route = "absorb" if settings.sampling_view == "full" else "keep"
    routes: list[Route] = [
        "quarantine" if rollout.verdict.flagged else "absorb" if rollout.verdict.doubtful else passed
        for rollout in group
    ]
    return assignments(group, [rollout.reward for rollout in group], settings, routes)


def assignments(
    group: Group, rewards: Sequence[float | None], settings: MethodSettings, routes: Sequence[Route] = ()
) -> list[Assignment]:
    """One for each rollout, with its advantage under these rewards. Without routes, all teach the deployed block."""
    routes = routes or ["keep"] * len(group)
    advantages = group_advantages(rewards, routes, settings.baseline, settings.scale_advantages)
    return [
        Assignment(rollout, route, advantage, shielded=settings.shields and route == "keep")
        for rollout, route, advantage in zip(group, routes, advantages, strict=True)
    ]
