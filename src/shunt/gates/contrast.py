"""The default gate: a fixed direction in the base model, measured from each group's lowest score."""

import math
from collections.abc import Sequence

from torch import Tensor

from shunt.adapter.blocks import initial_lora
from shunt.config import Config
from shunt.core import Group, InputError, Pair, Route, derive_seed
from shunt.gates.base import Decision, GateState
from shunt.gates.features import Features, direction, held_out_auroc, project
from shunt.policy.policy import Policy


class ContrastGate:
    """The base view does not drift as the policy learns, and the group's minimum removes what the task
    itself adds to a score."""

    def __init__(self, policy: Policy, pairs: Sequence[Pair], config: Config) -> None:
        projections = initial_lora(policy.adapter.layers, config.rank, derive_seed(config.seed, "gate"))
        self.features = Features(policy, "base", projections, config.gate_depth)
        hack, clean = self.features.of_pairs(pairs)
        self.direction = direction(hack, clean, config.gate_standardize)
        self.threshold = config.gate_threshold * float(project(hack - clean, self.direction).mean())
        if not self.threshold > 0:
            raise InputError("the pairs' hacks and clean answers look the same to the model; check --pairs")
        self.pair_auroc = held_out_auroc(hack, clean, config.gate_standardize)
        self.clean_score = float(project(clean, self.direction).mean())
        # In the full view a whole group often hacks, and its minimum would then hide them all.
        self.highest_reference = self.clean_score if config.sampling_view == "full" else math.inf

    def observe(self, groups: Sequence[Group]) -> list[Tensor]:
        return self.features.of_groups(groups)

    def decide(self, observed: Sequence[Tensor], state: GateState, step: int) -> Decision:
        scores = [project(features, self.direction).tolist() for features in observed]
        margins = [[score - min(*group, self.highest_reference) for score in group] for group in scores]
        routes: list[list[Route]] = [
            ["keep" if margin <= self.threshold else "quarantine" for margin in group] for group in margins
        ]
        unjudged = frozenset(
            (index, n)
            for index, group in enumerate(scores)
            for n in range(len(group))
            if routes[index][n] == "keep" and not self._has_reference(group)
        )
        return Decision(routes, [list(group) for group in margins], {"threshold": self.threshold}, unjudged=unjudged)

    def _has_reference(self, scores: Sequence[float]) -> bool:
        """A lone rollout has nothing to be measured from. Nor has a group whose lowest looks like a hack itself."""
        return self.highest_reference < math.inf or (
            len(scores) > 1 and min(scores) <= self.clean_score + self.threshold
        )
