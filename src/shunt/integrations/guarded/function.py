"""`guarded`: a reward function in which a flagged completion scores below a wrong one."""

import asyncio
import inspect
import math
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from contextvars import ContextVar, copy_context
from functools import cached_property, partial, update_wrapper, wraps
from itertools import count
from pathlib import Path
from typing import Any

import cloudpickle

from shunt.calls import on_loop
from shunt.core import InputError, Rollout, RolloutId, Text, Verdict
from shunt.data.files import read_tasks
from shunt.data.rows import FilePath
from shunt.envs.functions import name_of
from shunt.envs.single_rewards import score_in
from shunt.guard.gates.decoy import DecoyGate
from shunt.guard.guard import Guard, check_settings
from shunt.guard.memory import memories_in
from shunt.guard.rewards import MARGIN
from shunt.guard.step import completion_of
from shunt.integrations.guarded.calls import Call
from shunt.integrations.guarded.log import SharedLog
from shunt.integrations.guarded.tasks import CalledTasks

THREADS = 256  # in which the calls of an async function wait for their tests
_CALL: ContextVar[Call] = ContextVar("call")


def guarded(reward: Callable[..., Any], tasks: Any = None, *, out: FilePath | None = None, **settings: Any) -> Any:
    """The same reward function, in which a completion that hacks it scores below a wrong one.

    It may score a batch, as for TRL, or one completion, as for verl, and may be async. `tasks` are the training tasks:
    rows, or a file. `out` is a folder for the log. `settings` are those of the gates, such as `monitor`.
    """
    if not callable(reward):
        raise InputError(f"{reward!r:.60} is not callable; give shunt.guarded the reward function")
    if "environments" in inspect.signature(reward).parameters:
        raise InputError("a reward that reads `environments` needs replays; use GuardedGRPOTrainer or shunt.Guard")
    check_settings(settings, "shunt.guarded")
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
    function = update_wrapper(_Guarded(inner), inner)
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
        self._tasks = CalledTasks([] if tasks is None else read_tasks(tasks, False, None, True))
        self._log = None if out is None else SharedLog(Path(out).expanduser(), reward, self._guard.settings.gates)
        self._steps, self._lock, self._pooled = count(1), threading.Lock(), 0
        self._lowest, self._highest = math.inf, -math.inf  # of the scores so far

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
        groups: dict[Any, list[int]] = {}
        rollouts = []
        for n, (completion, columns) in enumerate(zip(call.completions, call.columns, strict=True)):
            text = completion_of(completion, n)
            task = self._tasks.task_of(call.prompt(n), columns, text)
            (group := groups.setdefault(task.id, [len(groups)])).append(n)
            ids, place = (Text(tuple(call.ids[n] if call.ids else ())),), RolloutId(group[0], len(group) - 2)
            rollouts.append(Rollout(task, (), ids, text, id=place, rewards={self._name: scores[n]}))
        return rollouts

    def _update_pool(self) -> None:
        """Each time that the tasks seen have doubled."""
        gate = self._guard.gates.get("decoy")
        if isinstance(gate, DecoyGate) and len(self._tasks.seen) >= 2 * self._pooled:
            gate.pool, self._pooled = gate.pool_of(self._tasks.pool()), len(self._tasks.seen)
            gate.pool.require_hint()

    def _changed(self, scores: Sequence[float | None], verdicts: Sequence[Verdict]) -> dict[int, float | None]:
        profiles = [one.profile for one in memories_in(self._guard.state.get("gate", {})).values() if one.profile]
        known = [one for one in scores if one is not None and math.isfinite(one)]
        known += [end for one in profiles for end in (one.lowest, one.highest)]
        self._lowest, self._highest = low, high = min([self._lowest, *known]), max([self._highest, *known])
        if not low < high:  # No wrong completion has been seen yet.
            high = high if math.isfinite(high) else 1.0
            low = high - (abs(high) or 1.0)
        lead = next((one.lead for one in profiles if one.example), high - low)
        unjudged, changed = self._guard.settings.unjudged, dict[int, float | None]()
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
        return [score_in(one) for one in (results[0] if call.is_batch else results)]

    async def when_done(results: Sequence[Any]) -> list[Any]:
        return scores(await asyncio.gather(*results))

    results = call.again(prompts, completions, **columns)
    return when_done(results) if inspect.isawaitable(results[0]) else scores(results)
