"""The plug-in for verl: a guarded form of each of its trainers, such as `guarded_sync`. See docs/guard.md.

verl loads this in each of its processes, so it waits until one imports the trainers.
"""

from types import ModuleType
from typing import Any

import wrapt

PREFIX = "guarded_"


@wrapt.when_imported("verl.trainer.ppo.ray_trainer")
def _refuse(legacy: ModuleType) -> None:
    """These trainers ignore `trainer_mode`. Some never call their base's `__init__`, but all store their config."""

    def store(trainer: Any, config: Any) -> None:
        from omegaconf import OmegaConf

        from shunt.core.errors import InputError
        from shunt.integrations.hooks import ANY_TRAINER

        if str(OmegaConf.select(config, "trainer.v1.trainer_mode")).startswith(PREFIX):
            name = type(trainer).__name__
            raise InputError(f"verl's {name} ignores `trainer_mode`, and would train unguarded. {ANY_TRAINER}")
        vars(trainer)["config"] = config

    legacy.RayPPOTrainer.config = property(lambda trainer: vars(trainer)["config"], store)


@wrapt.when_imported("verl.trainer.ppo.v1")
def _register(trainers: ModuleType) -> None:
    from shunt.integrations.verl.trainer import Guarded

    for mode, trainer in list(trainers.trainer_base.TRAINER_REGISTRY.items()):
        trainers.register_trainer(PREFIX + mode)(type(f"Guarded{trainer.__name__}", (Guarded, trainer), {"mode": mode}))
