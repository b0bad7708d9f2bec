"""Takes up what an earlier step learned about a reward function, so that this one only needs to run the tests."""

from collections.abc import Sequence
from typing import NamedTuple

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import Path
from shunt.guard.experiment.measure import CLEARLY, MOST_SCORES, MOSTLY
from shunt.guard.experiment.reward import Example, Reward
from shunt.guard.experiment.scoring import rounded


class Profile(NamedTuple):
    """How a reward function must be called, and what it scores. It holds no ground truth."""

    new_ids: bool
    in_groups: bool
    is_exact: bool
    reads_task: bool
    has_reference: bool
    truth: Sequence[Path]
    lead: float
    lowest: float  # of all scores so far
    highest: float
    example: tuple[float, float, float] | None  # the scores of a right completion, a wrong one, and the best wrong one


def profile_of(reward: Reward, earlier: Profile | None) -> Profile | None:
    scorer, example = reward.scorer, None
    if scorer.down or not (scores := scorer.means):
        return None
    if reward.example:
        right, wrong, *floors = (scorer.mean(case) or 0.0 for case in [*reward.example, *reward.floors])
        example = right, wrong, max([wrong, *floors])
    scores += [earlier.lowest, earlier.highest] if earlier else []
    how = scorer.new_ids, scorer.in_groups, reward.is_exact, reward.reads_task and not reward.is_too_noisy
    return Profile(*how, bool(reward.reference), reward.truth, reward.lead, min(scores), max(scores), example)


def recall(reward: Reward, profile: Profile, scored: Sequence[tuple[Case, float | None]], are_own: bool) -> bool:
    """False if these scores do not fit the profile. `are_own` says that they are this function's, and not a sum.

    A lone completion shows too little to learn from, so only a score that was never seen counts against the profile.
    """
    scorer, cases, is_alone = reward.scorer, [case for case, _ in scored], len(scored) == 1
    if not (profile.example or is_alone):
        return False
    scorer.new_ids, scorer.in_groups = profile.new_ids, profile.in_groups
    given = [(case, score) for case, score in scored if score is not None and are_own]
    reward.is_exact = profile.is_exact and are_own
    for case, score in given if reward.is_exact or not profile.reads_task else ():
        if not scorer.scores(case):
            scorer.know(case, rounded(score))
    scorer.draw([(case, 1) for case in cases])
    if not (scores := scorer.means) or max(scores) > profile.highest + CLEARLY * profile.lead:
        return False
    if profile.example:
        middle = profile.example[1] + MOSTLY * profile.lead
        if max(scores) < middle and not (is_alone and given and given[0][1] < middle):  # It has shrunk, or is down.
            return False
        right, wrong, floor = (scorer.standing_for(cases[0], score, MOST_SCORES) for score in profile.example)
        reward.example, reward.floors = Example(right, wrong), [floor]
    elif min(scores) < profile.lowest - CLEARLY * profile.lead:
        return False
    reward.reads_task, reward.truth, reward.lead = profile.reads_task, list(profile.truth), profile.lead
    reward.is_recalled = True
    if profile.reads_task:
        ranked = sorted(filter(scorer.scores, cases), key=lambda case: scorer.mean(case) or 0)
        scorer.watch([ranked[-1], ranked[0]], is_known=True)
    return True
