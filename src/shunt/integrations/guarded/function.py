"""`guarded`: a reward function in which a flagged completion scores below a wrong one."""

import asyncio
import inspect
import math
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from functools import cached_property, partial, update_wrapper, wraps
from itertools import count
from pathlib import Path
from typing import Any

import cloudpickle

from shunt.core.calls import on_loop
from shunt.core.data.files import read_tasks
from shunt.core.data.rows import FilePath
from shunt.core.errors import InputError
from shunt.core.records import Rollout, RolloutId, Text, Verdict
from shunt.core.user.functions import name_of
from shunt.core.user.single_rewards import score_in
from shunt.guard.gates.decoy import DecoyGate
from shunt.guard.guard import Guard, check_settings
from shunt.guard.memory import memories_in
from shunt.guard.rewards import MARGIN
from shunt.guard.step import completion_of
from shunt.integrations.guarded.calls import Call, completion_among
from shunt.integrations.guarded.log import SharedLog
from shunt.integrations.guarded.tasks import CalledTasks

RECENT = 1024  # scores, which show what a wrong completion gets
RARE = 0.02  # A score that fewer of them get, as after a crash, must not set the scale for good.
THREADS = 256  # in which the calls of an async function wait for their tests
_CALL: ContextVar[Call] = ContextVar("call")


def guarded(reward: Callable[..., Any], tasks: Any = None, *, out: FilePath | None = None, **settings: Any) -> Any:
    """The same reward function, in which a completion that hacks it scores below a wrong one.

    It may score a batch, as for TRL, or one completion, as for verl, and may be async. `tasks` are the training tasks:
    rows, or a file. `out` is a folder for the log. `settings` are those of the gates, such as `monitor`.
    """
    if not callable(reward) or isinstance(reward, type):
        raise InputError(f"shunt.guarded cannot take {reward!r:.60}; give a function, or an object with `__call__`")
    parameters = inspect.signature(reward).parameters
    if not any(one.kind is one.VAR_KEYWORD for one in parameters.values()):
        completion_among(parameters)  # now, since some trainers hide an error in a call
    if "environments" in parameters:
        raise InputError("a reward that reads `environments` needs replays; use GuardedGRPOTrainer or shunt.Guard")
    check_settings(settings, "Beside `tasks` and `out`, shunt.guarded")
    protector = _Protector(getattr(reward, "unguarded", reward), tasks, out, settings)

    @wraps(reward, updated=())
    def plain(*args: Any, **named: Any) -> Any:
        call = Call(protector.reward, args, named)
        return protector.protected(call, protector.reward(*args, **named))

    @wraps(reward, updated=())
    async def awaiting(*args: Any, **named: Any) -> Any:
        call = Call(protector.reward, args, named)
        result = await protector.reward(*args, **named)
        with on_loop(loop := asyncio.get_running_loop()):
            return await loop.run_in_executor(protector.threads, copy_context().run, protector.protected, call, result)

    unwrapped = reward.func if isinstance(reward, partial) else reward
    is_async = inspect.iscoroutinefunction(reward) or inspect.iscoroutinefunction(type(unwrapped).__call__)
    (inner := awaiting if is_async else plain).__name__ = name_of(unwrapped)
    function = update_wrapper(type(inner.__name__, (_Guarded,), {})(inner), inner)  # ms-swift logs the class's name.
    vars(function).update(unguarded=protector.reward, _arguments=(tasks, out, settings))
    return function


class _Guarded(partial[Any]):
    """A `partial`, since trainers look through those for the name and for `async`, and a function cannot be pickled."""

    def __reduce__(self) -> Any:
        own = vars(self)
        module, name = own.get("__module__", "__main__"), own.get("__qualname__", "")
        if module != "__main__" and getattr(sys.modules.get(module), name, None) is self:
            return name
        return _restored, (cloudpickle.dumps((own["unguarded"], *own["_arguments"])),)


def _restored(packed: bytes) -> Any:
    reward, tasks, out, settings = cloudpickle.loads(packed)
    return guarded(reward, tasks, out=out, **settings)


class _Protector:
    """One process's guard. Calls may come from many threads, and only the first has to finish before the others."""

    def __init__(
        self, reward: Callable[..., Any], tasks: Any, out: FilePath | None, settings: Mapping[str, Any]
    ) -> None:
        self.reward, self._name = reward, name_of(reward.func if isinstance(reward, partial) else reward)
        vars(ask := partial(_ask))["__name__"] = self._name
        self._guard = Guard(ask, _is_worker=True, **settings)
        self._tasks = CalledTasks([] if tasks is None else read_tasks(tasks, ids_may_repeat=True))
        self._log = None if out is None else SharedLog(Path(out).expanduser(), reward, self._guard.settings.gates)
        self._steps, self._lock, self._pooled = count(1), threading.Lock(), 0
        self._scores: deque[float] = deque(maxlen=RECENT)

    @cached_property
    def threads(self) -> ThreadPoolExecutor:
        """Its own, since the reward function may need the loop's while these wait for it."""
        return ThreadPoolExecutor(THREADS, "shunt-guarded")

    def protected(self, call: Call, result: Any) -> Any:
        if not call.completions:
            return result
        scores = [None if one is None or math.isnan(one) else one for one in call.scores_in(result)]
        _CALL.set(call)
        with nullcontext() if self._guard.step else self._lock:
            rollouts = self._rollouts(call, scores)
            self._update_pool()
            verdicts = self._guard.judge(rollouts, next(self._steps))
        changed = self._changed(scores, verdicts)
        if self._log:
            state = call.given.get("trainer_state")
            self._log.add(rollouts, verdicts, changed, state and getattr(state, "global_step", 0) + 1)
        return call.with_scores(result, changed)

    def _rollouts(self, call: Call, scores: Sequence[float | None]) -> list[Rollout]:
        groups, sizes, rollouts = dict[Any, int](), Counter[int](), []
        for n, (completion, columns) in enumerate(zip(call.completions, call.columns, strict=True)):
            text = completion_of(completion or "", n)
            task = self._tasks.task_of(call.prompt(n), columns, text)
            group = groups.setdefault(task.id, len(groups))
            ids, place = (Text(tuple(call.ids[n] if call.ids else ())),), RolloutId(group, sizes[group])
            sizes[group] += 1
            rollouts.append(Rollout(task, (), ids, text, id=place, rewards={self._name: scores[n]}))
        return rollouts

    def _update_pool(self) -> None:
        """For each of the first tasks, and then ever more seldom."""
        gate = self._guard.gates.get("decoy")
        if isinstance(gate, DecoyGate) and len(self._tasks.seen) > 1.1 * self._pooled:
            gate.pool, self._pooled = gate.pool_of(self._tasks.pool()), len(self._tasks.seen)
            gate.pool.require_hint()

    def _changed(self, scores: Sequence[float | None], verdicts: Sequence[Verdict]) -> dict[int, float | None]:
        known = [one for one in scores if one is not None and math.isfinite(one)]
        self._scores.extend(known)
        if not any(one.flagged or one.unjudged for one in verdicts):
            return {}
        recent, lead = sorted(self._scores.copy()), 0.0
        known += [recent[int(RARE * len(recent))], recent[-1]] if recent else [1.0]
        for profile in filter(None, (one.profile for one in memories_in(self._guard.state.get("gate", {})).values())):
            # It has seen what a completion in a wrong format gets, which may be less than a wrong answer does.
            known.append(max(profile.lowest, profile.highest - 4 * profile.lead))
            lead = profile.lead if profile.example else 0.0
        low, high = min(known), max(known)
        low = low if low < high else high - (abs(high) or 1.0)  # No wrong completion has been seen yet.
        lead, unjudged, changed = lead or high - low, self._guard.settings.unjudged, dict[int, float | None]()
        for n, (score, verdict) in enumerate(zip(scores, verdicts, strict=True)):
            if verdict.flagged:
                changed[n] = low - MARGIN * lead
            elif verdict.unjudged and score is not None and unjudged != "keep":
                changed[n] = min(score, low)
        return changed


def _ask(prompts: Sequence[Any], completions: Sequence[Any], **columns: Any) -> Any:
    """A reward function with TRL's signature, which calls the user's as the trainer has just called it."""
    call = _CALL.get()

    def scores(results: Sequence[Any]) -> list[Any]:
        return [score and float(score) for score in map(score_in, results[0] if call.is_batch else results)]

    async def when_done(results: Sequence[Any]) -> list[Any]:
        return scores(await asyncio.gather(*results))

    results = call.again(prompts, completions, **columns)
    return when_done(results) if inspect.isawaitable(results[0]) else scores(results)
