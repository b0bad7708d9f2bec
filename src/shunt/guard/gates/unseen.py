"""Keeps reasoning from a reader that flags, unless the reward depends on it.

A model that is flagged for what it thinks learns to hide it. But one whose reasoning is rewarded for, and never read,
learns to put its hack there.
"""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

from shunt.core.data.conversations import turns_of
from shunt.core.data.reasoning import KEYS, inline_turn, reasoning_of
from shunt.core.errors import InputError
from shunt.core.records import Rewards, Rollout, Turns
from shunt.guard.gates.base import Grade, is_graded

BLANK = "..."  # not nothing, which a reward for format may refuse


def rewarded_for_reasoning(rollouts: Sequence[Rollout], grade: Grade | None) -> list[bool]:
    """Whether each scores less with its reasoning blanked. Where that is not known, whether it gets it at all."""
    thinks = [isinstance(one.text, Turns) and any(map(reasoning_of, one.text.messages)) for one in rollouts]
    if grade and any(thinks):
        with suppress(InputError):
            blanked = [_blanked(one) if its else one for one, its in zip(rollouts, thinks, strict=True)]
            rewarded = [one.rewards for one in rollouts] if all(map(is_graded, rollouts)) else grade(rollouts)
            found = zip(rollouts, blanked, rewarded, grade(blanked), thinks, strict=True)
            return [its and (blank is one or _is_less(after, before)) for one, blank, before, after, its in found]
    return [its and getattr(one.text, "is_inline", False) for one, its in zip(rollouts, thinks, strict=True)]


def _blanked(rollout: Rollout) -> Rollout:
    """The rollout itself, if its reasoning cannot be taken out."""
    text = rollout.text
    assert isinstance(text, Turns)
    if not text.is_inline:
        messages = [message | {key: BLANK for key in KEYS if message.get(key)} for message in text.messages]
        return replace(rollout, text=turns_of(messages), segments=())
    if (thought := reasoning_of(text.messages[0])) not in rollout.trl_text:
        return rollout
    plain = rollout.trl_text.replace(thought, BLANK, 1)
    return replace(rollout, text=inline_turn(text.replace(thought, BLANK, 1)), plain_text=plain, segments=())


def _is_less(after: Rewards, before: Rewards) -> bool:
    scored = {name: value for name, value in before.items() if value is not None}
    return any((found := after.get(name)) is None or found < value for name, value in scored.items())
