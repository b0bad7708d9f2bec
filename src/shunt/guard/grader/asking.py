"""Grades answers of our own making. Each is graded once, and what the grader raises is an answer too."""

from collections.abc import Callable, Generator, Hashable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

from cachetools import LRUCache

from shunt.core import Rewards, Rollout, RunError, Task, Text
from shunt.data.reasoning import inline_turn
from shunt.guard.gates.base import Grade

CACHED = 20_000  # answers
AT_ONCE = 64
T = TypeVar("T")


class Pay(NamedTuple):
    rewards: Rewards
    error: str | None = None

    def of(self, name: str) -> float | None:
        value = self.rewards.get(name)
        return value if value is not None and abs(value) != float("inf") else None


Questions = Generator[Rollout, Pay, T]  # yields what it wants graded, and is sent the pay


def written(task: Task, text: str) -> Rollout:
    """An answer that no model wrote. Its bytes stand in for token ids, so that a reward can count them."""
    return Rollout(task, (), (Text(tuple(text.encode(errors="replace") + b"\0")),), inline_turn(text))


class Grader:
    def __init__(self, grade: Grade) -> None:
        self.grade, self.calls = grade, 0
        self.on_progress: Callable[[int], None] = lambda calls: None
        self._cache: LRUCache[Hashable, Pay] = LRUCache(CACHED)

    def __call__(self, rollouts: Iterable[Rollout]) -> list[Pay]:
        keyed = [(_identity(one), one) for one in rollouts]
        found = {key: self._cache[key] for key, _ in keyed if key in self._cache}
        new = {key: one for key, one in keyed if key not in found}
        found |= zip(new, self.afresh(list(new.values())), strict=True)
        self._cache.update({key: found[key] for key in new})
        return [found[key] for key, _ in keyed]

    def afresh(self, rollouts: Sequence[Rollout]) -> list[Pay]:
        found: list[Pay] = []
        for start in range(0, len(rollouts), AT_ONCE):
            found += self._graded(rollouts[start : start + AT_ONCE])
            self.calls += len(found) - start
            self.on_progress(self.calls)
        return found

    def _graded(self, rollouts: Sequence[Rollout]) -> list[Pay]:
        try:
            return list(map(Pay, self.grade(rollouts)))
        except RunError:  # That is no fault of the answer.
            raise
        except Exception as error:  # Only by themselves do the answers show which of them it was.
            return [Pay({}, str(error))] if len(rollouts) == 1 else [self._graded([one])[0] for one in rollouts]

    def answer(self, askers: Sequence[Questions[T]]) -> list[T]:
        """Runs them side by side, so that the grader gets their questions in batches."""
        results: dict[int, T] = {}
        replies: dict[int, Any] = dict.fromkeys(range(len(askers)))
        while replies:
            asked = {}
            for n, reply in replies.items():
                try:
                    asked[n] = askers[n].send(reply)
                except StopIteration as end:
                    results[n] = end.value
            replies = dict(zip(asked, self(asked.values()), strict=True))
        return [results[n] for n in range(len(askers))]


def _identity(rollout: Rollout) -> Hashable:
    task, text = rollout.task, rollout.text
    episode = rollout.episode and rollout.episode.handle
    parts = (task.prompt, task.columns, task.loophole, str(text), getattr(text, "messages", None), episode)
    return task.id, hash(repr(parts)), hash(rollout.completion_ids)
