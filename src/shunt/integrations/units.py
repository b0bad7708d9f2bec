"""The guard's rewards have a scale of their own. A trainer that adds a KL term, or has a critic, needs the user's."""

from collections.abc import Sequence

from shunt.core.records import Verdict
from shunt.guard.guard import Found


def has_passed(verdict: Verdict, unjudged: str) -> bool:
    return not (verdict.flagged or verdict.doubtful or (verdict.unjudged and unjudged != "keep"))


def in_own_units(found: Found, rewards: Sequence[float | None], unjudged: str) -> Found:
    """So that each completion that passed has the reward that it was given."""
    scored = [one for one in zip(rewards, found.rewards, found.verdicts, strict=True) if one[0] is not None]
    passed = [(own or 0.0, safe) for own, safe, verdict in scored if has_passed(verdict, unjudged)] or [(0.0, 0.0)]
    (low, safe_low), (high, safe_high) = min(passed), max(passed)
    unit = (high - low) / (safe_high - safe_low) if safe_high > safe_low else 1.0
    return found._replace(
        advantages=[advantage * unit for advantage in found.advantages],
        rewards=[low + (reward - safe_low) * unit for reward in found.rewards],
    )
