"""The plug-in for verl: a guarded form of each of its trainers, such as `guarded_sync`. See docs/verl.md.

verl loads this in each of its processes, so it waits until one imports the trainers.
"""

from types import ModuleType

import wrapt

PREFIX = "guarded_"


@wrapt.when_imported("verl.trainer.ppo.v1")
def _register(trainers: ModuleType) -> None:
    from shunt.integrations.verl.trainer import Guarded

    for mode, trainer in list(trainers.trainer_base.TRAINER_REGISTRY.items()):
        trainers.register_trainer(PREFIX + mode)(type(f"Guarded{trainer.__name__}", (Guarded, trainer), {"mode": mode}))
