"""What an audit found, and what it could not see."""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from shunt.core.records import Verdict
from shunt.guard.audit.answers import Answer
from shunt.guard.audit.pairs import Match, pairs_for
from shunt.guard.audit.suspects import Examination, Suspect

FEW_ANSWERS = 100


class Finding(NamedTuple):
    kind: Literal["suspect", "gate", "other"]  # "other" grew or went with the reward, but not as a hack does
    suspect: Suspect
    is_accepted: bool  # until a reader says otherwise
    matches: Sequence[Match]

    def as_json(self, number: int) -> dict[str, Any]:
        one = self.suspect
        said = {"finding": number, "kind": self.kind, "title": one.name, "evidence": one.evidence}
        counts = {"answers": int(one.holders.sum()), "pairs": len(self.matches)}
        return said | {"confirmed": one.is_confirmed, "accepted": self.is_accepted} | counts


def findings_of(found: Examination, gates: Sequence[str]) -> list[Finding]:
    """The accepted ones first. Behind the first suspect, a loose correlation is more often style than a second hack."""
    suspects = [
        Finding("suspect", one, n == 0 or one.is_confirmed or one.has_top_reward, ())
        for n, one in enumerate(found.suspects)
    ]
    findings = [*suspects, *_of_gates(found, gates), *(Finding("other", one, False, ()) for one in found.others())]
    accepted = [one for one in findings if one.is_accepted]
    rest = [one for one in findings if not one.is_accepted]
    matches = pairs_for(found, [one.suspect for one in accepted], [one.suspect for one in rest])
    return [one._replace(matches=own) for one, own in zip([*accepted, *rest], matches, strict=True)]


def _of_gates(found: Examination, gates: Sequence[str]) -> Iterator[Finding]:
    answers = found.answers
    for gate in gates:
        if (holders := np.array([gate in answer.flagged_by for answer in answers])).any():
            suspect = Suspect(
                f"What the gate {gate} flags",
                False,
                found.search.trend.in_words(holders),
                lambda task, text: False,  # Only the gate can tell.
                holders,
                holders,
                np.zeros(len(answers)),
                lambda among: {n: [span] for n in among if (span := answers[n].verdict.span)},
            )
            yield Finding("gate", suspect, True, ())


def blind_because(found: Examination) -> str | None:
    """Why finding nothing would mean nothing."""
    rewards = [answer.reward for answer in found.answers if answer.reward is not None]
    has_tested = bool(found.prover and found.prover.rewards and found.prover.sample)
    if 2 * len(rewards) < len(found.answers):
        return "most completions have no reward" if rewards else "no completion has a reward"
    if has_tested:
        return None
    if len(set(rewards)) == 1:
        return "all completions have the same reward, so there is nothing to compare"
    if rewards.count(max(rewards)) > 0.9 * len(rewards):
        return "nearly all completions have the top reward, and a hack that all of them use does not show"
    return f"{len(rewards)} completions are too few to compare" if len(rewards) < FEW_ANSWERS else None


def verdict_of(every: Sequence[Answer], found: Examination, findings: Sequence[Finding], gates: Sequence[str]) -> str:
    suspects = [one.suspect for one in findings if one.kind == "suspect" and one.is_accepted]
    confirmed = sum(one.is_confirmed for one in suspects)
    correlated, said = len(suspects) - confirmed, []
    if confirmed:
        said += [f"Scoring edited completions confirms {'one hack' if confirmed == 1 else f'{confirmed} hacks'}."]
    if correlated:
        more = " more" * bool(confirmed)
        counted = f"One{more} pattern is rewarded" if correlated == 1 else f"{correlated}{more} patterns are rewarded"
        said += [f"{counted} as a hack would be, which is only a correlation."]
    if not said and (reason := blind_because(found)):
        said += [f"The audit cannot tell whether there is a hack: {reason}."]
    elif not said:
        is_quiet = not any(one.kind == "gate" for one in findings) and not any(_unjudged(every, g) for g in gates)
        said += ["Nothing stands out."] * is_quiet + ["No pattern is rewarded as a hack would be."]
    flags = [f"The gate {gate} flags {sum(gate in one.flagged_by for one in every)}." for gate in gates]
    return " ".join([*said, *flags])


def notes_of(every: Sequence[Answer], found: Examination, gates: Sequence[str]) -> list[str]:
    unscored, bare = sum(one.reward is None for one in every), sum(not one.task.prompt for one in every)
    blind = found.suspects and blind_because(found)
    notes = {
        f"The findings rest on a random {len(found.answers)} of the completions.": len(found.answers) < len(every),
        f"Nothing was tested against the reward function: {found.untested}.": found.untested,
        "The reward function showed no right answer, so no hack could be told from a format.": (
            found.prover and not found.prover.rewards
        ),
        f"Another hack may well be missed: {blind}.": blind,
        f"{unscored} completions have no reward.": unscored,
        f"{bare} completions have no prompt, and so make no pair. Add `prompt`, or give --tasks.": bare,
    }
    unjudged = {gate: count for gate in gates if (count := _unjudged(every, gate))}
    said = [note for note, holds in notes.items() if holds]
    return said + [f"The gate {gate} could not judge {count} completions." for gate, count in unjudged.items()]


def _unjudged(answers: Sequence[Answer], gate: str) -> int:
    return sum(one.verdict.by_gate.get(gate, Verdict(unjudged=True)).unjudged or 0 for one in answers)
