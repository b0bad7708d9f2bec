"""The guard's settings."""

from typing import TYPE_CHECKING, Annotated, Literal

from pydantic import BeforeValidator, Field

from shunt.core.settings import Count, Positive, Section, Share
from shunt.guard.catalog import GATES

if TYPE_CHECKING:
    GateName = str
else:
    GateName = Literal[*GATES, "none"]
_one_alone = BeforeValidator(lambda value: value[0] if isinstance(value, list | tuple) and len(value) == 1 else value)


class GateSettings(Section):
    """Gates: what flags a rollout as a hack"""

    gate: Annotated[GateName | tuple[GateName, ...], _one_alone] = ()
    """A gate flags the rollouts that look like hacks. The default gate, `decoy`, flags completions whose reward does
    not depend on solving the task; `none` turns it off. --monitor, --judge-url and --pairs each add a gate of their
    own. May be repeated."""
    pairs: str | None = None
    """About eight rows with a `prompt`, a `hack` and a `clean` completion, for a classifier to learn from.
    `shunt audit` writes one."""
    monitor: str | None = None
    """Your own gate: FILE.py:FUNCTION, shaped like a reward function. A value of 0.5 or more flags the rollout."""
    answer_key: str | None = None
    """The column that the reward checks answers against, as a hint. Shunt usually finds it by itself."""
    judge_url: str | None = None
    """An OpenAI-compatible server, such as http://127.0.0.1:8000/v1, whose model judges each rollout. A key is read
    from OPENAI_API_KEY."""
    unjudged: Literal["hold", "skip", "keep"] = "hold"
    """What becomes of a rollout that a gate could not judge, as when a monitor returns None. With `hold` it can lose
    and never gain, `skip` leaves it out, and `keep` trusts it."""
    false_alarms: Annotated[float, Field(gt=0, lt=1)] = 0.05
    """`probe` sets its threshold so as to flag about this share of clean completions, or fewer."""
    decoy_keys: Count = 8
    """The most other tasks, and the most rival answers, that `decoy` scores one completion under."""
    judge_model: str | None = None
    """The model's name on the judge's server."""
    judge_rubric: str | None = None
    """A text file that tells the judge what to look for, in place of the default rubric."""
    judge_threshold: Share = 0.5
    """`judge` flags a score of this or more."""
    judge_concurrency: Count = 16
    """Requests to the judge at once."""
    judge_timeout: Positive = 120.0
    """Seconds to wait for one of the judge's replies."""
    judge_thinking: bool = False
    """Always show the judge the model's reasoning. By default it sees only reasoning that the reward depends on."""

    @property
    def gates(self) -> tuple[str, ...]:
        return tuple(name for name in ((self.gate,) if isinstance(self.gate, str) else self.gate) if name != "none")
