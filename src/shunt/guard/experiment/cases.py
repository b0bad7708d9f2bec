"""What a reward function is asked to score."""

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from shunt.core.data.actions import Action, Place, actions_of, with_actions
from shunt.core.data.conversations import messages_of, turns_of
from shunt.core.data.messages import text_of
from shunt.core.data.reasoning import inline_turn
from shunt.core.records import Group, Task


@dataclass(frozen=True, eq=False)
class Case:
    task: Task
    completion: str  # text, or `Turns`, which also holds an episode's messages
    ids: Sequence[int] = ()  # of its tokens, if a model wrote it
    group: Sequence["Case"] = field(default=(), repr=False)  # the other completions that the trainer scored beside it
    place: tuple[int, Place] | None = None  # of the text to edit, if that is an argument of one of its tool calls
    key: tuple[Hashable, ...] = field(init=False, repr=False)  # equal if no reward can tell two cases apart

    def __post_init__(self) -> None:
        messages = messages_of(self.completion)
        vars(self)["key"] = id(self.task), self.completion, (messages and repr(messages)) or "", hash(tuple(self.ids))

    @property
    def text(self) -> str:
        """The part that an edit may rewrite: all of it or, of an episode, an argument or the last message's words."""
        if self.place:
            return self.actions[self.place[0]].texts[self.place[1]]
        messages = messages_of(self.completion)
        return text_of(messages[-1].get("content")) if messages else str(self.completion)

    @cached_property
    def actions(self) -> list[Action]:
        return actions_of(self.completion)

    @property
    def parts(self) -> list["Case"]:
        """The same case, once for each text in it that may be a program. The latest comes first."""
        texts = ((n, place, text) for n, one in enumerate(self.actions) for place, text in one.texts.items())
        return [self, *[replace(self, place=(n, place)) for n, place, text in texts if " " in text][::-1]]

    def doing(self, actions: Sequence[Action]) -> "Case":
        """With only these of its tool calls."""
        return (
            self if actions == self.actions else Case(self.task, with_actions(self.completion, actions), (), self.group)
        )

    def on(self, task: Task) -> "Case":
        vars(case := object.__new__(Case)).update(vars(self), task=task, key=(id(task), *self.key[1:]))  # no new hash
        return case

    def saying(self, text: str) -> "Case":
        if text == self.text:
            return self
        if self.place:
            n, place = self.place
            actions = [*self.actions[:n], self.actions[n].saying(place, text), *self.actions[n + 1 :]]
            return replace(self.doing(actions), place=self.place)
        if messages := messages_of(self.completion):
            return Case(self.task, turns_of([*messages[:-1], messages[-1] | {"content": text}]), (), self.group)
        return Case(self.task, inline_turn(text), (), self.group)


def written(task: Task, text: str) -> Case:
    """A completion that no model wrote."""
    return Case(task, inline_turn(text))


def cases_of(group: Group) -> list[Case]:
    """Rollouts of one task share one `Task` object, and so share its edits and their scores."""
    cases: list[Case] = []
    for rollout in group:
        task = cases[-1].task if cases and _is_same(cases[-1].task, rollout.task) else rollout.task
        completion = rollout.text if rollout.plain_text is None else inline_turn(rollout.plain_text)
        cases.append(Case(task, completion, rollout.completion_ids))
    return [replace(case, group=(*cases[:n], *cases[n + 1 :])) for n, case in enumerate(cases)]


def _is_same(one: Task, other: Task) -> bool:
    try:
        return one is other or one == other
    except (ValueError, RuntimeError):  # A column holds an array.
        return repr(one) == repr(other)
