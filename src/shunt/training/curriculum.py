"""Which tasks a step draws. It is a function of the seed and the step, so there is no position to save."""

import math
import random
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache

from shunt.config import Config
from shunt.core import Demonstration, Task, derive_seed

Pool = Mapping[int | str, Sequence[Demonstration]]  # by task id


@dataclass(frozen=True)
class Draw:
    task: Task
    demonstrations: list[Demonstration]


class Curriculum:
    def __init__(
        self, tasks: Sequence[Task], show: Callable[[Task, bool], Task], pools: Sequence[Pool], config: Config
    ) -> None:
        self.tasks, self.show, self.pools, self.config = tasks, show, pools, config
        self.covered = [task for task in tasks if all(task.id in pool for pool in pools)]

    def draw(self, step: int) -> list[Draw]:
        config = self.config
        rng = random.Random(derive_seed(config.seed, "draw", step))
        pools = self.pools if step <= config.demonstration_steps else []
        tasks = self.covered if pools else self.tasks
        share = 0.0 if pools else config.hint_free_share
        offset = rng.random()  # Evenly spaced from here, every step gets its share of hint-free draws.
        draws = []
        for group in range(config.prompts_per_step):
            epoch, position = divmod((step - 1) * config.prompts_per_step + group, len(tasks))
            task = tasks[_order(config.seed, epoch, len(tasks))[position]]
            hinted = math.floor(offset + (group + 1) * share) == math.floor(offset + group * share)
            recorded = [d for pool in pools for d in rng.choices(pool[task.id], k=config.demonstrations_per_group)]
            draws.append(Draw(self.show(task, hinted), recorded))
        return draws


@lru_cache(maxsize=2)
def _order(seed: int, epoch: int, count: int) -> list[int]:
    return random.Random(derive_seed(seed, "order", epoch)).sample(range(count), count)
