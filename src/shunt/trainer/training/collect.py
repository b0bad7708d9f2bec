"""Sample, grade, judge. Training and evaluation both get their rollouts here."""

import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import partial

from shunt.core.records import (
    Batch,
    Environment,
    Group,
    Interactive,
    RolloutId,
    Task,
    Verdict,
    View,
    filled_in,
    per_group,
)
from shunt.guard.watch import Watch
from shunt.trainer.objective.replay import Refused
from shunt.trainer.policy.policy import Policy
from shunt.trainer.records import Draw, Sampler, Seeds
from shunt.trainer.sampling.episodes import play
from shunt.trainer.sampling.rollouts import roll_out
from shunt.trainer.training.ranks import Ranks


class Clock(dict[str, float]):
    """Seconds, by phase."""

    @contextmanager
    def phase(self, name: str) -> Iterator[None]:
        start = time.perf_counter()
        try:
            yield
        finally:
            self[name] = self.get(name, 0.0) + time.perf_counter() - start


@dataclass
class Collector:
    policy: Policy
    sampler: Sampler
    environment: Environment
    watch: Watch
    ranks: Ranks

    def __call__(self, draws: Sequence[Draw], view: View, step: int, clock: Clock) -> Batch:
        ranks, watch = self.ranks, self.watch
        with clock.phase("sample"):
            if isinstance(self.environment, Interactive):
                self.environment.release()  # the last batch's episodes, which the oracle needed until now
            groups = ranks.map(partial(self._sample, view), draws)
            ids = [[RolloutId(index, n) for n in range(len(group))] for index, group in enumerate(groups)]
            groups = filled_in(groups, "id", ids)
        with clock.phase("grade"):
            rewards = ranks.map(partial(per_group, self.environment.grade), groups)
            groups = filled_in(groups, "rewards", rewards)
        with clock.phase("gate"):
            if not watch.gates:
                return Batch(groups)
            observed = ranks.map(lambda ours: self.policy.within_memory(partial(watch.observe, ours)), groups)

            def decide() -> tuple[list[list[Verdict]], Batch]:
                batch = watch.decide(groups, observed, step)  # Every rank has the rollouts already.
                return [[one.verdict for one in group] for group in batch.groups], replace(batch, groups=[])

            verdicts, batch = ranks.on_main(decide)
        return replace(batch, groups=filled_in(groups, "verdict", verdicts))

    def _sample(self, view: View, draws: Sequence[Draw]) -> list[Group]:
        views = [draw.view or view for draw in draws]
        sampled = {}
        for view in dict.fromkeys(views):
            some = [draw for draw, its_view in zip(draws, views, strict=True) if its_view == view]
            tasks, seeds = [draw.task for draw in some], [draw.seeds for draw in some]
            sampled[view] = iter(self._roll_out(tasks, seeds, view))
        groups = [next(sampled[view]) for view in views]
        for group, view, (task, its_seeds, demonstrations, _) in zip(groups, views, draws, strict=True):
            if len(group) != len(its_seeds):
                raise Refused("coverage", f"task {task.id} got {len(group)} rollouts, not {len(its_seeds)}")
            for answer in demonstrations:
                group.append(replace(self.policy.tokens.recorded(task, answer.completion, answer.pool), view=view))
        return groups

    def _roll_out(self, tasks: Sequence[Task], seeds: Seeds, view: View) -> list[Group]:
        if isinstance(self.environment, Interactive):
            return play(self.policy.tokens, self.sampler, self.environment, tasks, seeds, view)
        return roll_out(self.policy, self.sampler, tasks, seeds, view)
