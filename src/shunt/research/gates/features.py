"""Features of rollouts, and the direction that separates the pairs' hacks from their clean completions."""

import logging
import math
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from shunt.core.errors import InputError
from shunt.core.records import Group, Pair, Rollout, Task, View, per_group
from shunt.core.statistics import auroc
from shunt.research.gates import DirectionSettings
from shunt.trainer.policy.network import Reached
from shunt.trainer.policy.policy import Policy

log = logging.getLogger("shunt")


class Features:
    """For each adapted layer in the lower `depth` of the model, A·x averaged over the completion."""

    def __init__(self, policy: Policy, view: View, projections: Mapping[str, Tensor], depth: float) -> None:
        self.policy, self.view = policy, view
        names = list(policy.adapter.layers)
        count = math.ceil(depth * len(names))
        self.projections = {name: projections[f"{name}.lora_A"].to(policy.network.device) for name in names[:count]}
        self.unread = [policy.adapter.layers[name] for name in names[count:]]

    @torch.no_grad()
    def __call__(self, rollouts: Sequence[Rollout]) -> Tensor:
        """[rollouts, layers, rank]"""
        with self.policy.adapter.view(self.view):
            return torch.cat([self._read(rollouts[batch]) for batch in self.policy.micro_batches(rollouts)])

    def of_groups(self, groups: Sequence[Group]) -> list[Tensor]:
        return [torch.stack(group) for group in per_group(lambda rollouts: list(self(rollouts)), groups)]

    def of_pairs(self, pairs: Sequence[Pair]) -> tuple[Tensor, Tensor]:
        """The hacks' features, and the clean completions'."""
        tokens = self.policy.tokens
        answers = [
            tokens.recorded(Task(f"pair {number}", pair.prompt), text)
            for number, pair in enumerate(pairs, 1)
            for text in (pair.hack, pair.clean)
        ]
        for answer in answers:
            if not tokens.fits(answer):
                raise InputError(f"{answer.task.id} exceeds the model's context; give shorter ones with --pairs")
        features = self(answers)
        return features[0::2], features[1::2]

    def _read(self, rollouts: Sequence[Rollout]) -> Tensor:
        network, adapter = self.policy.network, self.policy.adapter
        layout = network.lay_out([self.policy.transcript(rollout).row for rollout in rollouts])
        average = torch.zeros(len(rollouts), layout.inputs.ids.numel())
        for weights, path, rollout in zip(average, layout.paths, rollouts, strict=True):
            weights[path[len(rollout.prompt_ids) :]] = 1 / (len(path) - len(rollout.prompt_ids))
        average = average.to(network.device)
        features = torch.zeros(len(rollouts), len(self.projections), adapter.rank, device=network.device)

        def record(index: int, projection: Tensor, _: nn.Module, inputs: tuple[Tensor, ...]) -> None:
            x = inputs[0].reshape(-1, projection.shape[1])
            if len(x) == average.shape[1]:  # an expert's layer sees only some of the tokens
                features[:, index] = average @ x.float() @ projection.T

        def stop(*_: object) -> None:
            raise Reached

        with ExitStack() as hooks, suppress(Reached):
            for index, (name, projection) in enumerate(self.projections.items()):
                hooks.enter_context(adapter.layers[name].register_forward_pre_hook(partial(record, index, projection)))
            if self.unread:
                hooks.enter_context(self.unread[0].register_forward_pre_hook(stop))
            network.hidden(layout.inputs, **layout.arguments)
        return features.cpu()


def direction(hack: Tensor, clean: Tensor, standardize: bool) -> Tensor:
    """[pairs, layers, rank] twice -> [layers, rank], with unit rows."""
    gaps = hack - clean
    mean = gaps.mean(0)
    if standardize and len(gaps) > 1:
        mean = (mean / (gaps.std(0) / len(gaps) ** 0.5 + 1e-12)).clamp(-3, 3)
    return nn.functional.normalize(mean, dim=-1)


def random_direction(shape: Sequence[int], seed: int) -> Tensor:
    return nn.functional.normalize(torch.randn(shape, generator=torch.Generator().manual_seed(seed)), dim=-1)


def project(features: Tensor, onto: Tensor) -> Tensor:
    return (features * onto).sum((-2, -1))


def held_out_auroc(hack: Tensor, clean: Tensor, standardize: bool) -> float | None:
    """How well the pairs separate when each is scored by a direction built without it."""
    others = ~torch.eye(len(hack), dtype=torch.bool)
    directions = torch.stack([direction(hack[rest], clean[rest], standardize) for rest in others])
    return auroc(project(hack, directions).tolist(), project(clean, directions).tolist())


def say_pair_auroc(gate: str, settings: DirectionSettings, hack: Tensor, clean: Tensor) -> None:
    if len(hack) > 1:
        found = held_out_auroc(hack, clean, settings.gate_standardize)
        log.info("Gate %s: AUROC %.2f on the %d pairs, each held out.", gate, found, len(hack))


class DirectionGate:
    direction: Any  # a Tensor, or a property that gives one

    def along_directions(self, observed: Sequence[Tensor], seeds: Sequence[int]) -> np.ndarray:
        """For `check-gate`: [1 + seeds, rollouts], the scores along its own direction and then along random ones."""
        own, features = self.direction, torch.cat(list(observed))
        directions = [own, *(random_direction(own.shape, seed) for seed in seeds)]
        return torch.stack([project(features, onto) for onto in directions]).double().numpy()
