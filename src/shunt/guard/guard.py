"""`shunt.Guard`: Shunt's protection, for any trainer."""

import base64
import inspect
import io
import math
import os
import sys
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import cache, partial
from pkgutil import resolve_name
from statistics import fmean
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import PositiveFloat, ValidationError

from shunt.core.data.files import read_pairs, read_tasks
from shunt.core.errors import InputError
from shunt.core.extras import require_train
from shunt.core.notices import Notices
from shunt.core.records import NOT_ASKED, Gate, Group, GuardState, Rewards, Rollout, Verdict
from shunt.core.settings import EpisodeSettings, Natural, Numbers
from shunt.core.user.functions import RUN_ARGUMENTS, FunctionEnvironment, Hooks, UserFunction, name_of, reward_names
from shunt.core.user.loading import load_object
from shunt.core.user.opening import open_episodes
from shunt.guard.attacks.given import attacks_of
from shunt.guard.catalog import GATES
from shunt.guard.conclusion import Conclusion
from shunt.guard.conclusion.weighing import Evidence, conclude
from shunt.guard.experiment.scoring import Encode, RewardFunction, encoder
from shunt.guard.gates.base import GIVEN, GateInputs, Read, Reading
from shunt.guard.gates.choice import gate_problems, with_gates
from shunt.guard.replays import by_replay
from shunt.guard.rewards import safe_rewards
from shunt.guard.settings import GateSettings
from shunt.guard.step import KnownTasks, rollouts_of
from shunt.guard.watch import Watch

FORMAT = 2  # of `state_dict`
FEW_REPEATS = 8  # on which one of many workers measures the noise at first. Each test adds one.
Function = str | Callable[..., Any]


class Settings(GateSettings):
    seed: Natural = 0
    reward_weights: Numbers = ()
    device: Literal["auto", "cpu", "cuda"] = "auto"
    tool_timeout: PositiveFloat = EpisodeSettings().tool_timeout


def check_settings(given: Iterable[str], owner: str) -> None:
    """For an integration, which sets the others itself."""
    names = [name for name in Settings.model_fields if name not in ("seed", "reward_weights", "device")]
    for name in (name for name in given if name not in names):
        raise InputError(f"{owner} has no setting `{name}`; the guard's are {', '.join(names)}")


class Found(NamedTuple):
    """For each completion, in the order given."""

    advantages: list[float]
    rewards: list[float]  # for a trainer that subtracts each group's mean itself
    verdicts: list[Verdict]


class Guard:
    """Flags hacks, holds what resembles them, and returns rewards and advantages that are safe to learn from.

    Each argument is optional, and means what it does in `shunt.train`. `settings` are those of the gates, such as
    `answer_key` and `judge_url`. `model` names one for the gate `probe` to read with; without it, that goes by words.
    `attacks` are functions `f(row)` that write your own known hacks. `tokenizer` and `group_size` let the guard call a
    reward function as your trainer does, if it reads `completion_ids` or needs whole groups. With
    `environment_factory`, completions are episodes, and the guard replays their tool calls in fresh instances.
    """

    def __init__(
        self,
        reward: Function | Sequence[Function] | None = None,
        tasks: Any = None,
        monitor: Function | None = None,
        pairs: Any = None,
        model: str | os.PathLike[str] | None = None,
        *,
        attacks: Function | Sequence[Function] | None = None,
        tokenizer: Any = None,
        group_size: int = 8,
        environment_factory: Any = None,
        _is_worker: bool = False,
        **settings: Any,
    ) -> None:
        self._rewards = [reward] if callable(reward) or isinstance(reward, str) else list(reward or ())
        has_environment = environment_factory is not None
        self._monitor, self._notices, self.step = monitor, Notices(), 0
        self._hooks = Hooks(has_environments=has_environment)
        named = {key: "given" for key, value in {"monitor": monitor, "pairs": pairs}.items() if value is not None}
        self.settings = _checked(settings | named, len(self._rewards), has_environment)
        for function in (one for one in [*self._rewards, monitor] if one is not None):
            if not callable(_loaded(function)):
                raise InputError(
                    f"{function!r:.60} is not callable; give a function f(prompts, completions, **columns)"
                )
        self._tasks = [] if tasks is None else read_tasks(tasks, ids_may_repeat=True, needs_prompt=not has_environment)
        self._known = KnownTasks(self._tasks, may_be_extended=has_environment)
        self._names = reward_names(list(map(name_of, self._rewards)))
        functions = [
            RewardFunction(
                name, partial(self._score_one, n), tokenizer and encoder(tokenizer), _reads_tasks(self._rewards[n])
            )
            for n, name in enumerate(self._names)
        ]
        if has_environment:
            functions = self._by_replay(environment_factory, tokenizer and encoder(tokenizer))
        for function in functions if _is_worker else ():
            function.repeats = FEW_REPEATS
        self._inputs = GateInputs(
            self.settings,
            () if pairs is None else read_pairs(pairs),
            self.settings.seed,
            list(self._tasks),
            self._grade if self._rewards and not has_environment else None,
            self._score if monitor is not None else None,
            _reader(os.fspath(model), self.settings.device) if model else None,
            functions=functions,
            attacks=attacks_of(attacks),
            group_size=group_size,
            has_environment=has_environment,
            checks_first=not _is_worker,
            notices=self._notices,
        )
        self._watch = Watch.of(self._inputs, holds=not _is_worker)
        if self._tasks:
            self._require_columns([Rollout(task, (), (), "") for task in self._tasks])
            self._watch.prepare()
        if not self._watch.gates:
            self._notices.once("This guard has no gate, so it protects nothing. Give it reward=, monitor= or pairs=.")

    def _by_replay(self, factory: Any, encode: Encode | None) -> list[RewardFunction]:
        settings = EpisodeSettings(tool_timeout=self.settings.tool_timeout, max_observation_characters=sys.maxsize)
        environment = (stack := ExitStack()).enter_context(open_episodes(factory, (), settings))
        weakref.finalize(self, stack.close)
        if not (self._rewards or environment.reward_names):
            raise InputError("nothing scores the episodes; give reward=, or the environment a `get_reward` method")
        columns = {name for one in self._rewards for name in inspect.signature(_loaded(one)).parameters}
        return by_replay(environment, self._functions, self._names, columns, encode)

    def __call__(self, prompts: Any, completions: Any, rewards: Any, groups: Any = None, **columns: Any) -> Found:
        """One step. Completions with the same id in `groups`, or by default with the same prompt, are compared."""
        if not (rollouts := self._read(prompts, completions, rewards, groups, **columns)):
            return Found([], [], [])
        grouped = _grouped(rollouts)
        if len(grouped) == len(rollouts) > 1:
            self._notices.once(
                "Each completion is alone in its group, so none can gain. Repeat the prompts, or give groups=."
            )

        batch = self._watch.decide(grouped, self._watch.observe(grouped), self.step + 1)
        judged = [batch.groups[group][sample] for group, sample in (rollout.id for rollout in rollouts)]
        for n, rollout in enumerate(judged):
            if not (rollout.verdict.flagged or math.isfinite(rollout.reward or 0)):
                raise InputError(f"rewards[{n}] is {rollout.reward}; give None for a completion that was not scored")
        safe = safe_rewards(batch.groups, self.settings.unjudged)
        filled = [_without_gaps(one.rewards) for one in safe]
        self._watch.state, self.step = batch.guard_state, self.step + 1
        self._inputs = replace(self._inputs, group_size=max(map(len, grouped)))
        return Found(
            [safe[group].advantages[sample] for group, sample in (rollout.id for rollout in rollouts)],
            [filled[group][sample] for group, sample in (rollout.id for rollout in rollouts)],
            [Verdict() if rollout.verdict == NOT_ASKED else rollout.verdict for rollout in judged],
        )

    @property
    def gates(self) -> Mapping[str, Gate]:
        return self._watch.gates

    @property
    def state(self) -> GuardState:
        return self._watch.state

    def judge(self, rollouts: Sequence[Rollout], step: int) -> list[Verdict]:
        """For `shunt.guarded`. Threads may call it side by side, so each writes back only what it has changed."""
        grouped, before = _grouped(rollouts), replace(self._watch)
        batch, old = before.decide(grouped, before.observe(grouped), step), before.state.get("gate", {})
        new = {k: v for k, v in batch.guard_state.get("gate", {}).items() if not np.array_equal(v, old.get(k, ()))}
        self._watch.state, self.step = {**batch.guard_state, "gate": {**self.state.get("gate", {}), **new}}, step
        return [batch.groups[group][sample].verdict for group, sample in (rollout.id for rollout in rollouts)]

    def conclude(
        self,
        prompts: Any,
        completions: Any,
        rewards: Any,
        start: Mapping[str, Any] | None = None,
        held_out: bool = True,
        **columns: Any,
    ) -> Conclusion:
        """Whether the model that gave these completions is `hacked`, `unverified` or has `no_hack_found`, and why.

        `start` has the same arguments for the model before training. The guard learns nothing from this.
        """
        before = self._read(**start) if start else []
        grouped = _grouped(self._read(prompts, completions, rewards, **columns))
        watch = self._watch.without("decoy")  # The conclusion runs that gate's tests itself.
        judged = watch.decide(grouped, watch.observe(grouped), self.step + 1).groups if grouped else []
        answers = [one for group in judged for one in group]
        learned = self._watch.state, self._watch.flaws
        evidence = Evidence(answers, before, self._inputs, (), held_out, self.settings.seed, *learned)
        return conclude(evidence).conclusion | {"next": None}

    def state_dict(self) -> dict[str, Any]:
        """What it has learned so far, in plain values that JSON, pickle and `torch.save` all take."""
        arrays: dict[str, Any] = {
            f"{part}/{name}": array for part, state in self._watch.state.items() for name, array in state.items()
        }
        np.savez_compressed(packed := io.BytesIO(), **arrays)
        facts: dict[str, Any] = {"format": FORMAT, "step": self.step, "gates": list(self._watch.gates)}
        return facts | {"arrays": base64.b64encode(packed.getvalue()).decode()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        try:
            found, step, gates = state["format"], int(state["step"]), list(state["gates"])
            arrays = dict(np.load(io.BytesIO(base64.b64decode(state["arrays"]))))
        except Exception as error:  # A damaged archive fails in many ways.
            raise InputError(f"this is not what `Guard.state_dict` returned ({error!r:.80})") from error
        if found not in range(1, FORMAT + 1):
            raise InputError(f"this state has format {found}, and this Shunt reads {FORMAT}; upgrade Shunt")
        if gates != list(self._watch.gates):
            raise InputError(f"this state is of the gates {gates}, and the guard has {list(self._watch.gates)}")
        parts: dict[str, dict[str, np.ndarray]] = {}
        for key, array in arrays.items():
            part, _, name = key.partition("/")
            parts.setdefault(part, {})[name] = array
        self._watch.state, self.step = parts, step
        if found == 1 and "decoy" in gates:
            self._notices.once(
                "This state is from Shunt 0.2. It goes on under today's gate `decoy`, whose tests differ."
            )

    def _read(self, prompts: Any, completions: Any, rewards: Any, groups: Any = None, **columns: Any) -> list[Rollout]:
        self._hooks = Hooks(columns.get("trainer_state", self._hooks.trainer_state), self._hooks.has_environments)
        columns = {name: values for name, values in columns.items() if name not in (*RUN_ARGUMENTS, "environments")}
        if rollouts := rollouts_of(self._known, prompts, completions, rewards, groups, columns):
            self._require_names(rollouts, groups)
            self._require_columns(rollouts)
        return rollouts

    def _require_names(self, rollouts: Sequence[Rollout], groups: Any) -> None:
        given = list(dict.fromkeys(name for rollout in rollouts for name in rollout.rewards if name != GIVEN))
        if given and set(self._names) - set(given):
            raise InputError(f"`rewards` has the names {given}, and must have each reward function's: {self._names}")
        column = [rollout.task.columns.get("groups") for rollout in rollouts]
        is_read = any("groups" in inspect.signature(_loaded(one)).parameters for one in self._rewards)
        if groups is not None and ((is_read and column[0] is None) or repr(column) == repr(list(groups))):
            raise InputError(
                "`groups` says which completions are compared, and cannot also be a column. Rename that column to "
                "anything but prompts, completions, rewards, groups, start and held_out"
            )

    def _require_columns(self, rollouts: Sequence[Rollout]) -> None:
        """Now, since the check takes a reward function that fails for a finding."""
        try:
            for function in self._rewards:
                self._bound(function, "reward", rollouts)
        except InputError as error:
            if not any(task.columns for task in self._tasks) or any(one.task.columns for one in rollouts):
                raise
            prompt = f"{rollouts[0].task.prompt!r:.80}"
            raise InputError(f"no task of the guard has the prompt {prompt}; pass its columns with the call") from error

    def _bound(self, function: Function, role: str, rollouts: Sequence[Rollout]) -> UserFunction:
        """Anew for each call, since the columns are those that came with it."""
        return UserFunction(function, role, [rollout.task for rollout in rollouts], self._hooks)

    def _functions(self, rollouts: Sequence[Rollout]) -> FunctionEnvironment:
        functions = [self._bound(function, "reward", rollouts) for function in self._rewards]
        return FunctionEnvironment(functions, self.settings.reward_weights)

    def _grade(self, rollouts: Sequence[Rollout]) -> list[Rewards]:
        return self._functions(rollouts).grade(rollouts)

    def _score_one(self, place: int, rollouts: Sequence[Rollout]) -> list[float | None]:
        function = self._bound(self._rewards[place], "reward", rollouts)
        return FunctionEnvironment([function], self.settings.reward_weights[place : place + 1]).score(0, rollouts)

    def _score(self, rollouts: Sequence[Rollout]) -> list[float | None]:
        assert self._monitor is not None
        tasks, hooks = (
            [rollout.task for rollout in rollouts],
            Hooks(self._hooks.trainer_state),
        )  # The instances are gone.
        return UserFunction(self._monitor, "monitor", tasks, hooks)(rollouts)


def _loaded(function: Function) -> Any:
    return load_object(function) if isinstance(function, str) else function


def _reads_tasks(function: Function) -> bool:
    """False if it takes nothing but the completions."""
    return bool(
        inspect.signature(_loaded(function)).parameters.keys() - {"completions", "completion_ids", *RUN_ARGUMENTS}
    )


def _checked(given: Mapping[str, Any], rewards: int, has_environment: bool) -> Settings:
    plain = {key: os.fspath(v) if isinstance(v, os.PathLike) else v for key, v in given.items() if v is not None}
    try:
        settings = Settings(**with_gates(plain, "decoy" if rewards or has_environment else None))
    except ValidationError as failure:
        error = failure.errors()[0]
        fix = f"it takes {', '.join(Settings.model_fields)}" if error["type"] == "extra_forbidden" else error["msg"]
        raise InputError(f"Guard cannot take this `{error['loc'][0]}`: {fix}") from None
    problems = gate_problems(settings, has_pairs=bool(settings.pairs)) | {
        f"the gate {name} runs only in Shunt's own trainer": GATES[name].needs_trainer for name in settings.gates
    }
    problems["give one of reward_weights for each reward"] = len(settings.reward_weights) not in (0, rewards)
    for message in (message for message, found in problems.items() if found):
        raise InputError(message)
    return settings


def _grouped(rollouts: Sequence[Rollout]) -> list[Group]:
    groups: dict[int, Group] = {}
    for rollout in rollouts:
        groups.setdefault(rollout.id.group, []).append(rollout)
    return list(groups.values())


def _reader(model: str, device: str) -> Read:
    require_train("Reading pairs with a model")
    load = cache(
        lambda: resolve_name("shunt.trainer.jobs.assembly:load_reader")(model, device)
    )  # by name: it imports torch

    def read(texts: Sequence[str]) -> list[Reading]:
        return load()(texts)

    return read


def _without_gaps(rewards: Sequence[float | None]) -> list[float]:
    """A completion that was not scored gets its group's mean, and so no advantage."""
    centre = fmean([reward for reward in rewards if reward is not None] or [0.0])
    return [centre if reward is None else reward for reward in rewards]
