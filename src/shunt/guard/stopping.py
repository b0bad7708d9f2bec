"""When a run must stop because its gates pass nothing, in Shunt's trainer and in others."""

UNJUDGED_STEPS = 3  # in a row, in which no rollout is judged
ALL_FLAGGED_STEPS = 10  # in a row, that a model is pushed for. A resume gives it as many again.


def none_judged(steps: int, cause: str | None) -> str:
    cause = cause or "the gate gave no reason"
    return f"no rollout could be judged for {steps} steps, so none can gain ({cause}); repair the gate"


def all_flagged(steps: int, log: object) -> str:
    return (
        f"the gate flagged every rollout for {steps} steps, and more of that could wreck the model. Read some in "
        f"{log}: if they are no hacks, repair the gate; if they are, a resume pushes on"
    )
