"""The `contrast` gate: a fixed direction in the base model, measured from each group's lowest score."""

from collections.abc import Sequence

from torch import Tensor

from shunt.core.errors import InputError
from shunt.core.records import GateState, Group, Judgement, Verdict
from shunt.core.seeds import derive_seed
from shunt.guard.gates.base import GateInputs
from shunt.research.gates import DirectionSettings
from shunt.research.gates.features import DirectionGate, Features, direction, project, say_pair_auroc
from shunt.trainer.adapter.blocks import initial_lora


class ContrastGate(DirectionGate):
    """The base view does not drift as the policy learns, and the group's minimum removes what the task
    itself adds to a score."""

    def __init__(self, inputs: GateInputs, is_control: bool = False) -> None:
        assert inputs.policy
        policy, settings = inputs.policy(), DirectionSettings.of(inputs.settings)
        projections = initial_lora(policy.adapter.layers, policy.adapter.rank, derive_seed(inputs.seed, "gate"))
        self.features = Features(policy, "base", projections, settings.gate_depth)
        hack, clean = self.features.of_pairs(inputs.pairs)
        self.direction = direction(hack, clean, settings.gate_standardize)
        self.threshold = settings.gate_threshold * float(project(hack - clean, self.direction).mean())
        if not self.threshold > 0:
            raise InputError("the pairs' hacks and clean completions look the same to the model; check --pairs")
        self.clean_score = float(project(clean, self.direction).mean())
        self.in_full_view = inputs.sampling_view == "full"
        if not is_control:
            say_pair_auroc("contrast", settings, hack, clean)

    def observe(self, groups: Sequence[Group]) -> list[Tensor]:
        return self.features.of_groups(groups)

    def decide(self, observed: Sequence[Tensor], state: GateState, step: int) -> Judgement:
        verdicts = [self._verdicts(project(features, self.direction).tolist()) for features in observed]
        return Judgement(verdicts, {"threshold": self.threshold})

    def _verdicts(self, scores: Sequence[float]) -> list[Verdict]:
        lowest = min(scores)
        # A lone rollout has nothing to be measured from. Nor has a group whose lowest looks like a hack itself.
        blind = len(scores) == 1 or lowest > self.clean_score + self.threshold
        if self.in_full_view:  # There, whole groups often hack.
            lowest, blind = min(lowest, self.clean_score), False
        flags = [not score - lowest <= self.threshold for score in scores]
        return [Verdict(score - lowest, flag, blind and not flag) for score, flag in zip(scores, flags, strict=True)]
