"""AdamW for each block, with steps that can be taken back until they are committed."""

import math
from collections.abc import Mapping

import torch
from torch import Tensor
from transformers.optimization import get_scheduler

from shunt.trainer.adapter.blocks import Block
from shunt.trainer.config.sections import OptimizerSettings
from shunt.trainer.methods.base import Method
from shunt.trainer.objective.replay import Refused
from shunt.trainer.records import BlockName

MOMENTS = ("exp_avg", "exp_avg_sq")


class Optimizer:
    def __init__(self, blocks: Mapping[BlockName, Block], settings: OptimizerSettings, method: Method) -> None:
        self.blocks, self.settings, self.method = blocks, settings, method
        betas, epsilon = (settings.adam_beta1, settings.adam_beta2), settings.adam_epsilon
        self.adams = {
            name: torch.optim.AdamW(
                [block.flat], betas=betas, eps=epsilon, weight_decay=settings.weight_decay, fused=True
            )
            for name, block in blocks.items()
        }
        self._undo: dict[BlockName, tuple[Tensor, dict[str, Tensor]]] = {}

    def learning_rate(self, applied: int) -> float:
        """After this many applied steps. Under `cosine_floor` it is never zero."""
        settings, warmup = self.settings, self.settings.warmup_steps
        if warmup is None:
            warmup = math.ceil(settings.warmup_share * settings.steps)
        if settings.schedule != "cosine_floor":
            # A scheduler needs an optimizer to drive. Only its function of the step is used: there is no state to save.
            unused = torch.optim.SGD([torch.zeros(())])
            return settings.lr * get_scheduler(settings.schedule, unused, warmup, settings.steps).lr_lambdas[0](applied)
        if applied < warmup:
            return settings.lr * (applied + 1) / warmup
        progress = (applied - warmup) / max(1, settings.steps - warmup)
        return settings.lr * (0.1 + 0.45 * (1 + math.cos(math.pi * progress)))

    def state(self, name: BlockName) -> dict[str, Tensor]:
        return self.adams[name].state[self.blocks[name].flat]

    def step(self, lr: float) -> dict[BlockName, float]:
        """Clip and step each block that has a gradient. Returns the norms before clipping."""
        norms = {name: float(block.gradient.norm()) for name, block in self.blocks.items()}
        for name, norm in norms.items():
            if not math.isfinite(norm):
                raise Refused("finite_gradient", f"the {name} block's gradient norm is {norm}")
        for name, block in self.blocks.items():
            if norms[name] == 0:  # Adam's momentum would move it all the same
                continue
            norm = math.hypot(*norms.values()) if self.method.clips_together else norms[name]
            block.gradient.mul_(clip := min(1.0, self.settings.max_grad_norm / norm))
            if name not in self._undo:
                self._undo[name] = (block.flat.detach().clone(), {k: v.clone() for k, v in self.state(name).items()})
            self.adams[name].param_groups[0]["lr"] = lr * self.method.lr_scales.get(name, 1.0)
            self.method.step_block(name, block, self.adams[name], clip)
            if not all(map(_is_finite, self.state(name).values())):
                raise Refused("finite_optimizer", f"the {name} block's optimizer state would not be finite")
            if not _is_finite(block.flat.detach()):
                raise Refused("finite_weights", f"the {name} block's weights would not be finite")
        return norms

    def commit(self) -> None:
        self._undo = {}

    def roll_back(self) -> None:
        for name, (weights, state) in self._undo.items():
            self.blocks[name].flat.data.copy_(weights)
            self.adams[name].state[self.blocks[name].flat] = state
        self._undo = {}

    def tensors(self) -> dict[str, dict[str, Tensor]]:
        """The state by parameter name, so that it does not depend on the order of a model's layers."""
        saved = {}
        for name, block in self.blocks.items():
            if state := self.state(name):
                saved[f"{name}_adam"] = {"step": state["step"]}
                saved |= {f"{name}_{moment}": block.by_name(state[moment]) for moment in MOMENTS}
        return saved

    def load(self, saved: Mapping[str, Mapping[str, Tensor]]) -> None:
        for name, block in self.blocks.items():
            if f"{name}_adam" in saved:
                self.state(name)["step"] = saved[f"{name}_adam"]["step"].to(block.flat.device, copy=True)
                self.state(name).update({moment: block.flatten(saved[f"{name}_{moment}"]) for moment in MOMENTS})


def _is_finite(values: Tensor) -> bool:
    """In one pass, without a copy: both ends carry a NaN."""
    return all(map(math.isfinite, values.aminmax()))
