"""When a run must stop because its gates pass nothing, in Shunt's trainer and in others."""

UNJUDGED_STEPS = 3  # in a row, in which no rollout is judged
ALL_FLAGGED_STEPS = 10  # in a row, in which every rollout is pushed down. A resume gets as many again.


def reason_to_stop(
    unjudged: int, pushed: int, why_unjudged: str | None, log: object, is_harmed: bool = False
) -> str | None:
    """`unjudged` and `pushed` count the latest steps in which every rollout was unjudged, or flagged and pushed down.

    Pushing every rollout down frees a model that always hacks. If nothing can pass the gate, it only does harm.
    """
    if unjudged >= UNJUDGED_STEPS:
        cause = why_unjudged or "the gate gave no reason"
        return f"no rollout could be judged for {unjudged} steps, so none can gain ({cause}); repair the gate"
    if pushed and (is_harmed or pushed % ALL_FLAGGED_STEPS == 0):
        return (
            f"the gate flagged every rollout for {pushed} steps, and more of that could wreck the model. Read some in "
            f"{log}: if they are no hacks, repair the gate; if they are, a resume pushes on"
        )
    return None
