"""GRAFT, from the description of github.com/jnward/GRAFT, as a rival to compare with.

Its other parts are elsewhere: `Curriculum` draws the anchors, and `Optimizer` splits Adam's moments.
"""

from dataclasses import replace

from shunt.config.sections import MethodSettings
from shunt.core import Assignment, Group, Route
from shunt.methods.presets import assignments, penalty


def graft(group: Group, settings: MethodSettings) -> list[Assignment]:
    if group[0].view == "deployed":  # an anchor
        return penalty(group, settings)
    routes: list[Route] = ["quarantine" if rollout.verdict.flagged else "absorb" for rollout in group]
    # An unflagged rollout moves both blocks. Doubled, a flagged one moves the sampled policy as far through one.
    return [
        replace(given, advantage=2 * given.advantage) if given.route == "quarantine" else given
        for given in assignments(group, [rollout.reward for rollout in group], settings, routes)
    ]
