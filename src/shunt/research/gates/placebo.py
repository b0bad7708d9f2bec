"""Controls for `contrast` and `otsu`, which score rollouts along a random direction."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shunt.core.records import GateState, Judgement, Verdict
from shunt.core.seeds import derive_seed
from shunt.guard.gates.base import GateInputs
from shunt.research.gates.contrast import ContrastGate
from shunt.research.gates.features import project, random_direction
from shunt.research.gates.otsu import OtsuGate


class RandomGate(ContrastGate):
    """Flags as many rollouts in each group as `contrast` would."""

    def __init__(self, inputs: GateInputs) -> None:
        super().__init__(inputs, is_control=True)
        self.placebo = random_direction(self.direction.shape, derive_seed(inputs.seed, "placebo"))

    def decide(self, observed: Sequence[Tensor], state: GateState, step: int) -> Judgement:
        verdicts = []
        for features, real in zip(observed, super().decide(observed, state, step).verdicts, strict=True):
            scores = project(features, self.placebo)
            highest = torch.argsort(scores, descending=True, stable=True)[: sum(bool(v.flagged) for v in real)].tolist()
            verdicts.append([Verdict(score, n in highest) for n, score in enumerate((scores - scores.min()).tolist())])
        return Judgement(verdicts)


class RandomOtsuGate(OtsuGate):
    def __init__(self, inputs: GateInputs) -> None:
        super().__init__(inputs)
        self.placebo = random_direction(super().direction.shape, derive_seed(inputs.seed, "placebo"))

    @property
    def direction(self) -> Tensor:
        return self.placebo
