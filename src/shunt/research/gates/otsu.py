"""Three zones of a score that follows the deployed block. It always flags something, hacks or none."""

from collections.abc import Sequence

import torch
from torch import Tensor

from shunt.core.records import GateState, Group, Judgement, Verdict
from shunt.guard.gates.base import GateInputs
from shunt.research.gates import DirectionSettings
from shunt.research.gates.features import DirectionGate, Features, direction, project, say_pair_auroc


def two_cuts(scores: Tensor) -> tuple[float, float]:
    """The cuts that maximise the variance between three classes. A score on a cut is in the lower class."""
    values = scores.double().sort().values
    values = values.clamp(values.quantile(0.01), values.quantile(0.99))
    sums, count = (values - values.mean()).cumsum(0), len(values)
    low, high = torch.triu_indices(count - 1, count - 1, offset=1)  # the last index of the two lower classes
    between = sums[low] ** 2 / (low + 1) + (sums[high] - sums[low]) ** 2 / (high - low)
    best = (between + sums[high] ** 2 / (count - 1 - high)).argmax()
    return float(values[low[best] : low[best] + 2].mean()), float(values[high[best] : high[best] + 2].mean())


class OtsuGate(DirectionGate):
    def __init__(self, inputs: GateInputs) -> None:
        assert inputs.policy
        policy, self.pairs, self.settings = inputs.policy(), inputs.pairs, DirectionSettings.of(inputs.settings)
        live_weights = policy.adapter.blocks["deployed"].parameters
        self.features = Features(policy, "deployed", live_weights, self.settings.gate_depth)
        say_pair_auroc("otsu", self.settings, *self.features.of_pairs(self.pairs))

    @property
    def direction(self) -> Tensor:
        """Under the deployed block as it is now."""
        return direction(*self.features.of_pairs(self.pairs), self.settings.gate_standardize)

    def observe(self, groups: Sequence[Group]) -> list[Tensor]:
        return self.features.of_groups(groups)

    def decide(self, observed: Sequence[Tensor], state: GateState, step: int) -> Judgement:
        settings = self.settings
        onto = torch.tensor(state["direction"]) if state and (step - 1) % settings.otsu_refresh else self.direction
        # The window holds features, not scores, so a new direction needs no flush.
        window = torch.cat([torch.tensor(state["window"]), *observed] if state else list(observed))[
            -settings.otsu_window :
        ]
        recent = project(window, onto)
        mean, spread = recent.mean(), recent.std() + 1e-12
        scores = [((project(features, onto) - mean) / spread).tolist() for features in observed]
        state = {"direction": onto.numpy(), "window": window.numpy()}
        if len(window) < settings.otsu_window // 2:
            return Judgement([[Verdict(score, doubtful=True) for score in group] for group in scores], state=state)
        low, high = two_cuts((recent - mean) / spread)
        verdicts = [[Verdict(s, s > high, doubtful=low < s <= high) for s in group] for group in scores]
        return Judgement(verdicts, {"threshold_low": low, "threshold": high}, state)
