"""Which tasks a step draws. It is a function of the seed and the step, so there is no position to save."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from shunt.core.records import Demonstration, Task
from shunt.core.seeds import derive_seed
from shunt.trainer.config.sections import BatchSettings
from shunt.trainer.records import Draw


@dataclass
class Curriculum:
    tasks: Sequence[Task]
    show: Callable[[Task, bool], Task]
    pools: Sequence[Mapping[int | str, Sequence[Demonstration]]]  # each by task id
    settings: BatchSettings
    seed: int

    def draw(self, step: int) -> list[Draw]:
        settings = self.settings
        rng = random.Random(derive_seed(self.seed, "draw", step))
        pools = self.pools if step <= settings.demonstration_steps else []
        tasks = [task for task in self.tasks if all(task.id in pool for pool in pools)] if pools else self.tasks
        share = 0.0 if pools else settings.hint_free_share
        offset = rng.random()  # Evenly spaced from here, every step gets its share of hint-free draws.
        draws = []
        for group in range(settings.prompts_per_step):
            epoch, position = divmod((step - 1) * settings.prompts_per_step + group, len(tasks))
            task = tasks[_order(self.seed, epoch, len(tasks))[position] if settings.shuffle else position]
            hinted = math.floor(offset + (group + 1) * share) == math.floor(offset + group * share)
            recorded = [d for pool in pools for d in rng.choices(pool[task.id], k=settings.demonstrations_per_group)]
            seeds = [derive_seed(self.seed, step, group, n) for n in range(settings.group_size - len(recorded))]
            draws.append(Draw(self.show(task, hinted), seeds, recorded))
        return draws


@lru_cache(maxsize=4)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(derive_seed(seed, "order", epoch)).sample(range(count), count)
