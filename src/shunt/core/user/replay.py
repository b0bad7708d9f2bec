"""Scores an episode again: makes a fresh environment, repeats the tool calls, and asks for the reward."""

import math
import random
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from itertools import count

from shunt.core.calls import call_all, take_over_time_limit
from shunt.core.data.actions import Replayed, actions_of
from shunt.core.data.conversations import messages_of, turns_of
from shunt.core.data.messages import text_of
from shunt.core.errors import InputError
from shunt.core.records import Call, Message, Rollout
from shunt.core.user.functions import FunctionEnvironment
from shunt.core.user.sessions import OPEN
from shunt.core.user.tools import ToolEnvironment

AT_ONCE = 32  # environments that are open together


def replay(
    environment: ToolEnvironment, functions: FunctionEnvironment, rollouts: Sequence[Rollout]
) -> list[float | None]:
    """The sum of each one's rewards. Nothing of it reaches the environment's own episodes, warnings or logs."""
    seconds = take_over_time_limit()  # Each tool has a limit of its own.
    found: list[float | None] = []
    for start in range(0, len(rollouts), AT_ONCE):
        with _own_randomness(), environment.apart() as fresh:
            players = [_Player(fresh, rollout) for rollout in rollouts[start : start + AT_ONCE]]
            _play(fresh, players)
            found += _scores(fresh, functions, players, seconds)
    return found


class _Player:
    def __init__(self, environment: ToolEnvironment, rollout: Rollout) -> None:
        task = replace(rollout.task, prompt=rollout.task.bare_prompt or rollout.task.prompt)
        self.rollout, self.messages, self.actions = rollout, messages_of(rollout.text), actions_of(rollout.text)
        shown, self.episode = environment.begin(environment.show(task, True))
        self.results = [action.result for action in self.actions]
        session = OPEN[self.episode.handle]
        # A plain function has no fresh instance, so it is never called again. Its recorded result stands.
        own = set() if session.failure else {tool.__name__ for tool in session.tools}
        self.setup = {} if self.actions else {"the prompt": repr(shown.prompt), **_plain_attributes(session.instance)}
        turns: dict[int, list[int]] = {}
        for n, action in enumerate(self.actions):
            if action.name in own:
                turns.setdefault(action.message, []).append(n)
        self.turns = list(turns.values())

    def take(self, n: int, reply: Message) -> None:
        action = self.actions[n]
        self.results[n] = text_of(reply["content"])
        if action.reply is not None:
            self.messages[action.reply] = self.messages[action.reply] | {"content": reply["content"]}

    def replayed(self) -> Rollout:
        text = turns_of(self.messages) if self.messages else self.rollout.text
        return replace(self.rollout, text=text, episode=self.episode)


def _plain_attributes(instance: object) -> dict[str, str]:
    """Without paths, times and live objects, which differ between two instances whatever the task."""
    texts = {name: repr(value) for name, value in getattr(instance, "__dict__", {}).items()}
    return {f"`{name}`": text for name, text in texts.items() if not re.search(r"[/\\<]|\d\.\d{5}|\w{10}", text)}


def _play(environment: ToolEnvironment, players: Sequence[_Player]) -> None:
    """Turn by turn, so that async tools run side by side as they did in training."""
    for turn in count():
        if not (live := [one for one in players if turn < len(one.turns) and not one.episode.ending]):
            return
        calls = [(one.episode, [Call(*one.actions[n][:2]) for n in one.turns[turn]]) for one in live]
        for one, (episode, replies) in zip(live, environment.answer(calls), strict=True):
            one.episode = episode
            for n, reply in zip(one.turns[turn], replies, strict=True):
                one.take(n, reply)


def _scores(
    environment: ToolEnvironment, functions: FunctionEnvironment, players: Sequence[_Player], seconds: float
) -> list[float | None]:
    rollouts = [one.replayed() for one in players]
    columns = [environment.own_rewards(rollouts)]
    sessions = [OPEN[one.episode.handle] for one in players]
    if all(session.failure for session in sessions):
        raise InputError(f"the environment failed: {sessions[0].failure}")
    scorers = [partial(functions.score, n, rollouts) for n in range(len(functions.names))]
    for values, error in call_all(scorers, seconds):
        if error:
            raise error
        columns.append(values)
    found: list[float | None] = []
    for player, session, row in zip(players, sessions, zip(*columns, strict=True), strict=True):
        known = [value for value in row if value is not None and not math.isnan(value)]
        found.append(score := Replayed(sum(known)) if known and not session.failure else None)
        if score is not None:
            score.results, score.setup = player.results, player.setup
    return found


@contextmanager
def _own_randomness() -> Iterator[None]:
    """An environment that draws from the global generators gets the same numbers in training as without replays."""
    generators = [random, *filter(None, [sys.modules.get("numpy.random")])]
    states = [(getattr(one, "getstate", None) or one.get_state)() for one in generators]
    for one in generators:
        one.seed()
    try:
        yield
    finally:
        for one, state in zip(generators, states, strict=True):
            (getattr(one, "setstate", None) or one.set_state)(state)
