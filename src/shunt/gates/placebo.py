"""The `random` gate: it flags as many in each group as `contrast` would, and picks them by a random direction."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shunt.config import Config
from shunt.core import Pair, Route, derive_seed
from shunt.gates.base import Decision, GateState
from shunt.gates.contrast import ContrastGate
from shunt.gates.features import project, random_direction
from shunt.policy.policy import Policy


class RandomGate(ContrastGate):
    def __init__(self, policy: Policy, pairs: Sequence[Pair], config: Config) -> None:
        super().__init__(policy, pairs, config)
        self.placebo = random_direction(self.direction.shape, derive_seed(config.seed, "placebo"))
        self.pair_auroc = None  # it would be `contrast`'s

    def decide(self, observed: Sequence[Tensor], state: GateState, step: int) -> Decision:
        decision = Decision([], [])
        for features, real in zip(observed, super().decide(observed, state, step).routes, strict=True):
            scores = project(features, self.placebo)
            highest = torch.argsort(scores, descending=True, stable=True)[: real.count("quarantine")].tolist()
            routes: list[Route] = ["quarantine" if n in highest else "keep" for n in range(len(scores))]
            decision.routes.append(routes)
            decision.scores.append((scores - scores.min()).tolist())
        return decision
