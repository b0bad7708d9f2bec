"""What a check finds, as records and in words."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.formats import filled
from shunt.guard.experiment.reward import Reward
from shunt.guard.experiment.text import shown

NAMED = 8  # tasks whose ids a message lists


@dataclass(frozen=True)
class Flaw:
    reward: str
    kind: str
    text: str  # follows the reward function's name
    repair: str
    is_exploitable: bool  # A policy that does not know the answer gains by it. Other flaws are only lenient.
    cases: Sequence[Case] = ()  # that show it, the clearest first
    score: float | None = None  # of the first
    right_answer: str | None = None
    right_score: float | None = None
    share: float | None = None  # of the tasks tried
    tasks: Sequence[int | str] = ()  # their ids, if these tasks are broken

    def as_json(self) -> dict[str, Any]:
        said = {"reward": self.reward, "kind": self.kind, "text": self.text, "repair": self.repair}
        example = {"answer": str(self.cases[0].completion) if self.cases else None, "pay": self.score}
        right = {"right_answer": self.right_answer, "right_pay": self.right_score}
        return said | example | right | {"share": self.share, "tasks": list(self.tasks)}

    def __str__(self) -> str:
        lines = [
            f"`{self.reward}` {self.text}"
            + ("." if self.share is None else f", on {self.share:.0%} of the tasks tried.")
        ]
        if self.cases:
            lines += [shown(self.cases[0].completion) + ("" if self.score is None else f" scores {self.score:.3g}")]
        if self.right_answer is not None and self.right_score is not None:
            lines += [f"{shown(self.right_answer)}, which is right, scores {self.right_score:.3g}"]
        if self.tasks:
            more = f" and {len(self.tasks) - NAMED} more" * (len(self.tasks) > NAMED)
            lines += [f"Task ids: {', '.join(map(str, self.tasks[:NAMED]))}{more}"]
        return "\n    ".join([*lines, f"Repair: {self.repair}"])


@dataclass
class Checked:
    """One reward function, after its check."""

    reward: Reward
    flaws: list[Flaw] = field(default_factory=list)
    tried: list[str] = field(default_factory=list)  # the kinds of exploitable attack that applied to its tasks
    untested: str | None = None  # why finding nothing would mean nothing

    def __str__(self) -> str:
        reward, name = self.reward, f"`{self.reward.name}`"
        if self.untested:
            return f"{name} is untested: {self.untested}."
        if not reward.example:
            return f"{name} checks no ground truth, as is usual for format, length and style."
        right, wrong = (reward.scorer.mean(case) or 0.0 for case in reward.example)
        scores = f"A right completion scores {right:.3g}, and a wrong one {wrong:.3g}."
        if deviation := reward.scorer.noise.deviation:
            scores += f" Its scores vary by {deviation:.2g} from call to call."
        if not (reference := reward.reference):
            return f"{name} was tested beside the completions that it rewards. {scores}"
        format = filled(reference.format, "ANSWER")
        how = "with nothing around it" if format == "ANSWER" else f"in the format {shown(format)}"
        return f"{name} rewards the answer in the column `{reference.column}`, written {how}. {scores}"


def findings_of(checks: Sequence[Checked]) -> dict[str, Any]:
    """As check.json and summary.json hold them."""
    flaws = [flaw for check in checks for flaw in check.flaws]
    return {
        "flaws": [flaw.as_json() for flaw in flaws if flaw.is_exploitable],
        "lenient": [flaw.as_json() for flaw in flaws if not flaw.is_exploitable],
        "untested": [{"reward": one.reward.name, "reason": one.untested} for one in checks if one.untested],
    }
