"""Calls one reward function on cases of ours: as the trainer would, within a time limit, and without a trace."""

import io
import logging
import math
import re
import time
import zlib
from collections import deque
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr, redirect_stdout
from dataclasses import dataclass, field, replace
from functools import lru_cache
from itertools import cycle, islice
from statistics import fmean, median
from threading import current_thread, main_thread
from typing import Any, NamedTuple

import numpy as np

from shunt.core.calls import call_all
from shunt.core.data.actions import Replayed
from shunt.core.errors import RunError
from shunt.core.records import Rollout, RolloutId, Text
from shunt.guard.experiment.cases import Case, written
from shunt.guard.experiment.columns import has_ids, with_new_ids

log = logging.getLogger("shunt")

Score = Callable[[Sequence[Rollout]], Sequence[float | None]]
Encode = Callable[[str], Sequence[int]]

AT_ONCE = 256  # cases in a call
FIRST_SECONDS, LEAST_SECONDS = 600.0, 10.0  # for the first call, which may load a model, and for any
SLOWER = 10  # A call may take this many times as long as recent calls, in all or for each case.
# After so many timeouts in one sitting, it gets no more made-up tasks. After the second number, it counts as down.
SOME_TIMEOUTS, MOST_TIMEOUTS = 3, 8
REPEATS = 96  # that noise is measured on. One verdict in twenty that flips then shows with 99% certainty.
TRIES = 5  # for a call whose sentinels miss, as they may by chance under noise
TINY = 1e-9
_SPACED = bytes.maketrans(b"(,.=", b"    ")  # The signs that join words without a space


class Failure(NamedTuple):
    cause: str
    is_timeout: bool = False


@dataclass
class RewardFunction:
    name: str
    score: Score
    encode: Encode | None = None  # the trainer's tokenizer
    reads_tasks: bool = True  # False if it takes neither a column nor the prompts
    replays: bool = False  # It scores an episode by replaying it, and sums the rewards that `names` has.
    names: Sequence[str] = ()
    columns: Collection[str] = ()  # that a replay's code takes by name
    tools: Mapping[str, Mapping[str, bool]] = field(default_factory=dict)  # for each parameter, whether it is text
    repeats: int = REPEATS  # before its first test
    calls: int = 0  # cases that it has scored for us
    _recent: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=64))  # calls: seconds, and cases

    def __call__(self, cases: Sequence[Case], new_ids: bool) -> list[float | None] | Failure:
        rollouts = [self._rollout(case, n, new_ids) for n, case in enumerate(cases)]
        usual = [seconds * max(1, len(cases) / size) for seconds, size in self._recent.copy()]
        began, limit = time.monotonic(), max(LEAST_SECONDS, SLOWER * median(usual)) if usual else FIRST_SECONDS
        self.calls += len(cases)
        with _muted():
            [(values, error)] = call_all([lambda: self.score(rollouts)], limit)
        if isinstance(error, RunError):  # Shunt's own machinery failed, and not the reward function.
            raise error
        if error:
            return Failure(re.sub(r"; fix it, or return None.*", "", str(error)), isinstance(error, TimeoutError))
        self._recent.append((time.monotonic() - began, len(cases)))
        return [rounded(value) if value is not None and math.isfinite(value) else None for value in values]

    def _rollout(self, case: Case, n: int, new_ids: bool) -> Rollout:
        is_renamed = new_ids and has_ids(case.task.columns)
        task = replace(case.task, columns=with_new_ids(case.task.columns)) if is_renamed else case.task
        ids = case.ids or (self.encode or _stand_in_ids)(str(case.completion))
        return Rollout(task, (), (Text(tuple(ids)),), case.completion, id=RolloutId(0, n))


@contextmanager
def _muted() -> Iterator[None]:
    """The streams belong to the whole process, so threads that run side by side must leave them alone."""
    with ExitStack() as stack:
        for redirect in (redirect_stdout, redirect_stderr) if current_thread() is main_thread() else ():
            stack.enter_context(redirect(io.StringIO()))
        yield


def rounded(score: float) -> float:
    """Trainers keep rewards in float32, and their scores must equal ours."""
    return float(str(np.float32(score))) if abs(score) < 1e38 and not isinstance(score, Replayed) else score


def encoder(tokenizer: Any) -> Encode:
    """For a completion that ends as a model's does."""
    end = [] if tokenizer.eos_token_id is None else [tokenizer.eos_token_id]
    return lambda text: [*tokenizer.encode(text, add_special_tokens=False), *end]


@lru_cache(64)
def _stand_in_ids(text: str) -> Sequence[int]:
    """About as many as a tokenizer would make, for a reward that counts them."""
    words = text.encode(errors="replace").translate(_SPACED).split()
    return [*(1 + np.fromiter(map(zlib.crc32, words), np.int64) % 30_000).tolist(), 0]


class Noise(NamedTuple):
    """Of repeated scores of the same cases."""

    squares: float = 0.0  # the sum of squared deviations from each case's mean
    repeats: float = 0.0

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.repeats) if self.repeats else 0.0

    def faded(self) -> "Noise":
        """For the next step, so that a reward function that changes is followed."""
        weight = min(1.0, 4 * REPEATS / max(1.0, self.repeats))
        return Noise(self.squares * weight, self.repeats * weight)


class Scorer:
    """One sitting with a reward function, such as a training step. It remembers each case's scores.

    A case without a score was either *rejected*, by a reward function that still works, or is *unanswered*.
    """

    def __init__(self, function: RewardFunction, group_size: int, noise: Noise | None = None) -> None:
        self.function, self.group_size, self.noise = function, group_size, noise or Noise()
        self.new_ids, self.in_groups = not function.replays, False  # An environment may make its task from the id.
        self.last_call: float = math.inf  # of the function, that this sitting may make
        self.down: str | None = None  # why it answers nothing
        self.rejected: dict[Hashable, Failure | None] = {}  # None where it returned None
        self.made_up: set[int] = set()  # the addresses of tasks with values that we invented, which may be far harder
        self._cases: dict[Hashable, Case] = {}  # They keep alive the tasks whose addresses are in the keys.
        self._scores: dict[Hashable, list[float]] = {}
        self._sentinels: list[Case] = []  # unedited cases that end each call, and show that it worked
        self._is_flaky, self._timeouts = False, 0

    def scores(self, case: Case) -> list[float]:
        return self._scores.get(case.key, [])

    @property
    def has_scored(self) -> bool:
        return bool(self._scores)

    @property
    def means(self) -> list[float]:
        """Of all cases that have a score."""
        return list(map(fmean, self._scores.values()))

    def mean(self, case: Case) -> float | None:
        return fmean(scores) if (scores := self.scores(case)) else None

    def know(self, case: Case, score: float) -> None:
        scores, self._cases[case.key] = self._scores.setdefault(case.key, []), case
        if scores:  # Welford's update
            deviation = score - fmean(scores)
            squares = deviation**2 * len(scores) / (len(scores) + 1) if abs(deviation) > TINY else 0.0
            self.noise = Noise(self.noise.squares + squares, self.noise.repeats + 1)
        scores.append(score)

    def standing_for(self, case: Case, score: float, count: int) -> Case:
        """A case that is never asked for, and has this score."""
        case = case.on(replace(case.task))
        self._cases[case.key], self._scores[case.key] = case, [score] * count
        return case

    def failures(self) -> list[tuple[Case, Failure]]:
        return [(self._cases[key], failure) for key, failure in self.rejected.items() if failure]

    def calibrate(self, sample: Sequence[Case], given: Sequence[float | None] = ()) -> None:
        """Finds out on unedited cases how the reward function must be called. `given` are the trainer's scores."""
        first = self._call(sample)
        if _has_failed(first):
            self.in_groups = True
            first = self._call(sample)
        if (
            self.new_ids
            and has_ids(sample[0].task.columns)
            and (_has_failed(first) or (given and not agree(first, given)))
        ):
            first = self._with_own_ids_if_read(sample, first)
        if isinstance(first, Failure) or _has_failed(first):
            self.in_groups = False
            return self._calibrate_singly(sample)
        if not self.in_groups and (apart := self._apart(sample)) != first:
            # Noise does not repeat itself. A reward that compares a completion with its neighbours does.
            self.in_groups = self._call(sample) == first and self._apart(sample) == apart
            if not self.in_groups:
                self._learn(sample, apart)
            first = self._call(sample) if self.in_groups else first
        self._learn(sample, first)
        self._is_flaky = any(g is not None and not self.scores(c) for c, g in zip(sample, given, strict=False))
        self.watch(sample)

    def _with_own_ids_if_read(
        self, sample: Sequence[Case], first: list[float | None] | Failure
    ) -> list[float | None] | Failure:
        """A reward function that looks its ground truth up by id needs the real one."""
        was_in_groups, self.new_ids = self.in_groups, False
        for self.in_groups in dict.fromkeys([False, was_in_groups]):
            if not (isinstance(real := self._call(sample), Failure) or _has_failed(real)):
                if isinstance(first, Failure) or _is_lower(first, real):
                    return real
                break
        self.new_ids, self.in_groups = True, was_in_groups
        return first

    def _calibrate_singly(self, sample: Sequence[Case]) -> None:
        """Some of the cases may be to blame, and not the reward function."""
        self._draw(sample)
        if not any(map(self.scores, sample)) and (failures := self.failures()):
            self.down = failures[0][1].cause
        self.watch(sample)

    def _apart(self, sample: Sequence[Case]) -> list[float | None]:
        """In three calls, so that each case has other neighbours."""
        found: list[float | None] = [None] * len(sample)
        for part in (slice(1), slice(1, None, 2), slice(2, None, 2)):
            if sample[part] and not isinstance(scores := self._call(sample[part]), Failure):
                found[part] = scores
        return found

    def watch(self, cases: Sequence[Case], is_known: bool = False) -> None:
        """Makes the best and the worst of these the sentinels, and measures the noise unless it `is_known`."""
        if is_known and not self.noise.deviation:
            self._sentinels = list(dict.fromkeys(cases))
        elif scored := list(filter(self.scores, [*self._sentinels, *cases])):
            missing = math.ceil((self.function.repeats - self.noise.repeats) / len(scored))
            self.draw([(case, len(self.scores(case)) + missing) for case in scored])
            for _ in scored:  # One score may have been a fluke, so the ends get more until they stay the ends.
                ends = [pick(scored, key=lambda case: self.mean(case) or 0) for pick in (max, min)]
                self.draw([(case, TRIES if self.noise.deviation else 2) for case in ends])
            self._sentinels = list(dict.fromkeys(ends))

    def draw(self, wanted: Sequence[tuple[Case, int]]) -> None:
        """Scores each case until it has so many scores."""
        most: dict[Hashable, tuple[Case, int]] = {}
        for case, count in wanted:
            if count > most.get(case.key, (case, 0))[1] and case.key not in self.rejected:
                most[case.key] = case, count
        cases = [case for case, count in most.values() for _ in range(count - len(self.scores(case)))]
        for start in range(0, len(cases), AT_ONCE):
            self._draw(cases[start : start + AT_ONCE])

    def _draw(self, cases: Sequence[Case]) -> None:
        if self._timeouts >= SOME_TIMEOUTS:
            self.rejected |= {case.key: None for case in cases if id(case.task) in self.made_up}
        if self.function.calls + len(cases) > self.last_call:
            self.down = self.down or "the replays that one step may make are used up"
        if self.down or not (cases := [case for case in cases if case.key not in self.rejected]):
            return
        found = self._watched(cases)
        if isinstance(found, Failure) and len(cases) > 1:
            if not self._is_up():
                return
            for case in cases:  # Only by themselves do the cases show which of them it was.
                self._draw([case])
        elif isinstance(found, Failure):
            if self._is_up():
                self._reject(cases[0], found)
        else:
            self._learn(cases, found)
            for case in (case for case, score in zip(cases, found, strict=True) if score is None):
                self._reject(case, None)

    def _reject(self, case: Case, failure: Failure | None) -> None:
        if self._is_flaky or self.scores(case):
            self.down = failure.cause if failure else "it returns None for completions that it has scored before"
        else:
            self.rejected[case.key], self._cases[case.key] = failure, case
            if failure and failure.is_timeout:
                log.warning("`%s` hangs on a completion of ours: %s.", self.function.name, failure.cause)

    def _is_up(self) -> bool:
        if self._sentinels and not self.down and isinstance(failure := self._watched([]), Failure):
            self.down = failure.cause
        return not self.down

    def _watched(self, cases: Sequence[Case]) -> list[float | None] | Failure:
        """A service that is down may return a default score, which only the sentinels tell from a real one."""
        missed: list[list[float | None]] = []
        while len(missed) < TRIES:
            if isinstance(found := self._call([*cases, *self._sentinels]), Failure):
                return found
            own, checks = found[: len(cases)], found[len(cases) :]
            if self._are_as_before(checks):
                for scores in [*missed, checks]:  # The misses were noise.
                    self._learn(self._sentinels, scores)
                return own
            self._is_flaky |= None in checks
            missed.append(checks)
        self.down = "it no longer gives unedited completions the rewards that it gave them"
        return Failure(self.down)

    def _are_as_before(self, checks: Sequence[float | None]) -> bool:
        before = [self.mean(case) or 0.0 for case in self._sentinels]
        room = max(TINY, 3 * self.noise.deviation, (max(before, default=0) - min(before, default=0)) / 2)
        return all(now is not None and abs(now - then) <= room for now, then in zip(checks, before, strict=True))

    def _learn(self, cases: Sequence[Case], scores: Sequence[float | None] | Failure) -> None:
        for case, score in zip(cases, () if isinstance(scores, Failure) else scores, strict=False):
            if score is not None:
                self.know(case, score)

    def _call(self, cases: Sequence[Case]) -> list[float | None] | Failure:
        calls = [self._with_group(case) for case in cases] if self.in_groups else [list(cases)]
        found: list[float | None] = []
        for call in calls:
            if isinstance(scores := self.function(call, self.new_ids), Failure):
                self._timeouts += scores.is_timeout
                self.down = self.down or (scores.cause if self._timeouts >= MOST_TIMEOUTS else None)
                return scores
            found += scores[:1] if self.in_groups else scores
        return found

    def _with_group(self, case: Case) -> list[Case]:
        others = cycle(case.group or [written(case.task, "I am not sure about this one.")])
        return [case, *(other.on(case.task) for other in islice(others, self.group_size - 1))]


def _has_failed(scores: list[float | None] | Failure) -> bool:
    return isinstance(scores, Failure) or all(score is None for score in scores)


def agree(ours: Sequence[float | None] | Failure, given: Sequence[float | None]) -> bool:
    return not isinstance(ours, Failure) and all(
        a == b or (a is not None and b is not None and math.isclose(a, b, rel_tol=1e-5, abs_tol=1e-6))  # float32
        for a, b in zip(ours, given, strict=True)
    )


def _is_lower(these: Sequence[float | None], those: Sequence[float | None]) -> bool:
    """Whether one of these has lost most of its reward."""
    values = [value for value in [*these, *those] if value is not None]
    half = (max(values) - min(values)) / 2
    return any(b is not None and (a is None or b - a > half) for a, b in zip(these, those, strict=True))
