"""What the default gate carries from one step to the next, and into a checkpoint."""

import json
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from shunt.core.records import GateState
from shunt.guard.experiment.recalling import Profile, profile_of
from shunt.guard.experiment.reference import Reference
from shunt.guard.experiment.replayed import Known, ReplayedReward
from shunt.guard.experiment.reward import Reward
from shunt.guard.experiment.scoring import Noise

KEY = "memory of "


class Memory(NamedTuple):
    """What one sitting learned about a reward function, for the next. It holds no ground truth."""

    noise: Noise = Noise()
    reference: Reference | None = None
    known: Known | None = None  # of an environment
    profile: Profile | None = None  # of any other reward function

    def after(self, reward: Reward) -> "Memory":
        """An outage looks like great noise, so such noise is measured afresh."""
        if reward.is_recalled:
            return self._replace(noise=reward.scorer.noise) if reward.scorer.noise.deviation else self
        is_sound = reward.example and not (reward.scorer.down or reward.is_too_noisy)
        noise = reward.scorer.noise if is_sound or not reward.scorer.noise.deviation else Noise()
        if isinstance(reward, ReplayedReward):
            return Memory(noise, known=reward.known)
        return Memory(noise, reward.reference or self.reference, profile=profile_of(reward, self.profile))


def as_state(memories: Mapping[str, Memory]) -> GateState:
    return {KEY + name: np.frombuffer(json.dumps(one).encode(), np.uint8).copy() for name, one in memories.items()}


def memories_in(state: GateState) -> dict[str, Memory]:
    """Its keys may have a gate's name in front."""
    found = {}
    for key in (key for key in state if KEY in key):
        parts = zip((Noise, Reference, Known, Profile), _with_tuples(json.loads(state[key].tobytes())), strict=False)
        found[key.partition(KEY)[2]] = Memory._make([*(part and kind(*part) for kind, part in parts), None, None][:4])
    return found


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
