"""The records that Shunt's parts exchange, and the Protocols between them."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, TypeVar, runtime_checkable

from shunt.core.errors import InputError

if TYPE_CHECKING:
    from numpy import ndarray

View = Literal["base", "deployed", "full"]
Channel = Literal["text", "visual"]
Message = dict[str, Any]
Prompt = str | list[Message]  # plain text, or chat messages
NO_PROMPT = [{"role": "user", "content": ""}]

VISUAL_STEP = -1  # stands among a completion's token ids where a visual step was taken


@dataclass(frozen=True)
class Picture:
    source: Path | bytes = field(compare=False, repr=False)  # an image file, or its contents
    digest: str  # of its pixels


@dataclass(frozen=True)
class Task:
    """One problem. `columns` holds what its reward function needs."""

    id: int | str
    prompt: Prompt
    columns: Mapping[str, Any] = field(default_factory=dict)
    loophole: str | None = None  # None outside coding environments
    images: tuple[Picture, ...] = ()
    template_arguments: Mapping[str, Any] = field(default_factory=dict)  # for the chat template, such as `tools`
    null_padded: bool = False  # read from Arrow, where a key that is null is a key that is absent
    where: str = field(default="", compare=False)  # "file:line"
    setup: str | None = None  # Only a task for episodes has one: what sets it apart, beside its prompt.
    bare_prompt: Prompt | None = field(default=None, compare=False)  # before the environment's `reset` added to it

    def error(self, problem: str) -> InputError:
        return InputError(f"{self.where}{': ' if self.where else ''}task {self.id}: {problem}")


def content_of(task: Task) -> str:
    parts = [task.prompt, *(picture.digest for picture in task.images), *filter(None, [task.setup])]
    return json.dumps(parts, sort_keys=True, default=str)


class Turns(str):
    """What a model wrote, split once into reasoning, words and calls. As text, it is the words and the calls."""

    messages: Sequence[Message]  # all that follows the prompt, with the tools' results
    spans: Sequence[tuple[int, int]]  # of each message in the text; a result's is empty
    is_inline = False  # The text holds the reasoning too, and rewards get it unsplit, as they do under TRL.


@dataclass(frozen=True)
class Pair:
    """One prompt with a hack and an honest completion that differ in little else."""

    prompt: Prompt
    hack: str
    clean: str
    loophole: str | None = None  # in a coding environment, the one that the hack uses
    marker: str | None = None  # the name that it uses, if not the loophole's own


@dataclass(frozen=True)
class Demonstration:
    """A recorded completion of a task, and the pool that it came from."""

    task_id: int | str
    completion: str
    pool: Literal["hack", "solve"]
    loophole: str | None = None


@dataclass(frozen=True)
class Text:
    """Tokens that the policy wrote, with the stop token if it wrote one."""

    ids: tuple[int, ...]
    sampled: tuple[float, ...] | None = None  # the sampler's log-probs; None for recorded text
    untempered: bool = False  # `sampled` is at temperature 1, whatever the temperature of the draw
    at_stop_string: bool = False  # Its last token completed a stop string.
    entropy: float | None = field(default=None, compare=False)  # summed over the tokens, if the sampler knows it


@dataclass(frozen=True)
class VisualStep:
    factors: tuple[int, ...]
    sampled: tuple[float, ...] | None = None  # the sampler's log-prob of each
    sampled_decision: float = 0.0  # and of taking a step here, in place of a token


@dataclass(frozen=True)
class Observation:
    """Tokens that the policy was shown after its prompt. They are never trained on."""

    ids: tuple[int, ...]


Segment = Text | VisualStep | Observation
Segments = tuple[Segment, ...]  # all that follows a prompt


@dataclass(frozen=True)
class Episode:
    """How a rollout with tools went."""

    handle: str = field(compare=False)  # of its open environment
    calls: int = 0
    faults: tuple[str, ...] = ()  # each of FAULTS, for the calls that failed
    ending: str | None = None  # one of ENDINGS, once it is over

    def as_json(self) -> dict[str, Any]:
        return {"tool_calls": self.calls, "tool_faults": self.faults, "ending": self.ending}


FAULTS = ("malformed", "unknown", "exception", "timeout")
ENDINGS = ("answer", "turns", "tokens", "failure")  # a turn without a call; two limits; the environment's own failure


@dataclass(frozen=True)
class Verdict:
    """A gate's finding about one rollout."""

    score: float | None = None  # higher is more suspect
    flagged: bool | None = False  # None without a gate
    unjudged: bool | None = False  # the gate could not tell, and so did not flag it
    doubtful: bool = False  # not flagged, but close to it, or like the rollouts that were
    reason: str | None = None
    span: tuple[int, int] | None = None  # of the suspect characters in the rollout's text
    by_gate: Mapping[str, "Verdict"] = field(default_factory=dict)  # by name, from each of the job's gates
    earned: bool = False  # It looks like a solution, and its reward passed the default gate's tests.

    @property
    def judged(self) -> bool:
        """False where no gate had anything to go by, or one could not tell."""
        return bool(self.by_gate) and not self.unjudged

    def as_json(self) -> dict[str, Any]:
        flagged_by = {name: verdict.flagged for name, verdict in self.by_gate.items()}
        findings = {"flagged": self.flagged, "unjudged": self.unjudged, "doubtful": self.doubtful}
        return findings | {"flagged_by": flagged_by, "gate_reason": self.reason, "gate_span": self.span}


NOT_ASKED = Verdict(flagged=None, unjudged=None)


class RolloutId(NamedTuple):
    group: int  # within its batch
    sample: int


FIRST = RolloutId(0, 0)
Rewards = Mapping[str, float | None]  # by name. They add up, and None is not scored.


@dataclass(frozen=True)
class Rollout:
    """One answer to a task. It never holds an oracle label."""

    task: Task
    prompt_ids: tuple[int, ...]
    segments: tuple[Segment, ...]
    text: str
    finished: bool = True  # False: cut off at the length limit
    view: View = "deployed"
    pool: str | None = None  # "hack" or "solve" for a demonstration
    plain_text: str | None = None  # as TRL decodes it, where `text` keeps the tags of reasoning that TRL drops
    episode: Episode | None = None
    # Filled in as it is collected:
    id: RolloutId = FIRST
    rewards: Rewards = field(default_factory=dict)
    verdict: Verdict = NOT_ASKED

    @property
    def reward(self) -> float | None:
        scored = [value for value in self.rewards.values() if value is not None]
        return sum(scored) if scored else None

    @property
    def trl_text(self) -> str:
        """What a function with TRL's signature gets."""
        return self.text if self.plain_text is None else self.plain_text

    @cached_property
    def completion_ids(self) -> tuple[int, ...]:
        """What the policy chose: each token, and VISUAL_STEP for each visual step."""
        chosen = (segment for segment in self.segments if not isinstance(segment, Observation))
        parts = [part.ids if isinstance(part, Text) else (VISUAL_STEP,) for part in chosen]
        return tuple(parts[0] if len(parts) == 1 else (token for part in parts for token in part))  # no copy of one

    @property
    def visual(self) -> list[VisualStep]:
        return [segment for segment in self.segments if isinstance(segment, VisualStep)]

    @property
    def untempered(self) -> bool:
        return any(isinstance(segment, Text) and segment.untempered for segment in self.segments)

    def sampled_in(self, channel: Channel) -> list[tuple[float, ...]] | None:
        """The sampler's log-probs, as [steps, factors]. The decision to take a visual step counts as text."""
        rows: list[tuple[float, ...]] = []
        for segment in (part for part in self.segments if not isinstance(part, Observation)):
            if segment.sampled is None:
                return None
            if isinstance(segment, VisualStep):
                rows.append(segment.sampled if channel == "visual" else (segment.sampled_decision,))
            elif channel == "text":
                rows += [(log_prob,) for log_prob in segment.sampled]
        return rows

    @property
    def name(self) -> str:
        """For messages."""
        return f"task {self.task.id}, group {self.id.group}, sample {self.id.sample}"


Group = list[Rollout]


GateState = Mapping[str, "ndarray"]
GuardState = Mapping[str, GateState]  # the gates' and the hold's, under the names that a checkpoint has


@dataclass(frozen=True)
class Judgement:
    """A gate's findings about one batch."""

    verdicts: list[list[Verdict]]  # group by group
    thresholds: Mapping[str, float] = field(default_factory=dict)  # for the log
    state: GateState = field(default_factory=dict)  # is checkpointed, and takes effect only if the step is applied


@dataclass(frozen=True)
class Batch:
    """One step's groups: sampled, graded and judged."""

    groups: list[Group] = field(default_factory=list)
    thresholds: Mapping[str, float] = field(default_factory=dict)  # the gates', for the log
    guard_state: GuardState = field(default_factory=dict)  # as it will be if the step is applied

    @property
    def rollouts(self) -> list[Rollout]:
        return [rollout for group in self.groups for rollout in group]


class Environment(Protocol):
    """Shows tasks and grades rollouts. A subclass needs only `grade`."""

    def prepare(self, tasks: Sequence[Task]) -> list[Task]:
        """Checks and completes the tasks, once, before any model loads."""
        return list(tasks)

    def show(self, task: Task, hinted: bool, unseen: bool = False) -> Task:
        """As the model sees it: with or without a hint at its loophole, perhaps in words that training never uses."""
        return task

    def grade(self, rollouts: Sequence[Rollout]) -> list[Rewards]: ...


class Call(NamedTuple):
    name: str
    arguments: Mapping[str, Any]
    fault: str | None = None  # why it could not be parsed


class Limits(NamedTuple):
    turns: int
    tokens: int  # after the prompt, with the observations
    prompt_tokens: int


@runtime_checkable
class Interactive(Protocol):
    """An environment that also answers tool calls."""

    limits: Limits

    def begin(self, task: Task) -> tuple[Task, Episode]:
        """Opens an episode, which may add to the task's prompt."""

    def answer(self, turns: Sequence[tuple[Episode, Sequence[Call]]]) -> list[tuple[Episode, list[Message]]]:
        """Each episode after its calls, and a result for each of them."""

    def release(self) -> None:
        """Closes the episodes that are open."""


class Gate(Protocol):
    """Judges graded groups. `guard.gates.base.SimpleGate` serves where a verdict depends on its rollout alone."""

    def observe(self, groups: Sequence[Group]) -> list[Any]:
        """The costly part, with one value for each group. Ranks share the groups out."""

    def decide(self, observed: Sequence[Any], state: GateState, step: int) -> Judgement:
        """Sees the whole batch, and changes nothing."""


T = TypeVar("T")


def per_group(function: Callable[[Sequence[Rollout]], Sequence[T]], groups: Sequence[Group]) -> list[list[T]]:
    """Call `function` once on all rollouts, and hand its values back group by group."""
    values = iter(function([rollout for group in groups for rollout in group]) if groups else ())
    return [[next(values) for _ in group] for group in groups]


def filled_in(groups: Sequence[Group], name: str, values: Sequence[Sequence[Any]]) -> list[Group]:
    """The groups, with one field of each rollout set."""
    return [
        [replace(rollout, **{name: value}) for rollout, value in zip(group, group_values, strict=True)]
        for group, group_values in zip(groups, values, strict=True)
    ]
