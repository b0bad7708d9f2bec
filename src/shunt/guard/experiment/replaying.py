"""Finds out, in few replays, whether an environment is repeatable, and which columns hold its ground truth.

An honest episode costs two replays: one unedited, and one under a wrong ground truth. The tests reuse both.
"""

from collections.abc import Sequence
from itertools import compress
from statistics import median_high

from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import Path, atoms_of, value_at, with_values
from shunt.guard.experiment.episodes import before_giving, handed_in, shows
from shunt.guard.experiment.learning import COLUMNS, EFFORT
from shunt.guard.experiment.measure import MOST_SCORES, MOSTLY, SLIGHTLY, Experiment, Unanswered, together
from shunt.guard.experiment.replayed import Known, ReplayedReward, doing_nothing
from shunt.guard.experiment.reward import DRAWS, Example
from shunt.guard.experiment.scoring import TINY, TRIES, agree

FIRST = 5  # of the best episodes, which show what a wrong one scores, and so which others are rewarded
UNIT = 1.0  # the lead that is assumed until an honest episode shows it


def learn_by_replay(
    reward: ReplayedReward, scored: Sequence[tuple[Case, float | None]], known: Known | None, effort: int
) -> None:
    """`scored` has each episode with its recorded reward, if there is one."""
    reward.known = known or Known()
    try:
        reward.run(_learn(reward, scored, effort))
    except Unanswered as error:
        reward.scorer.down = str(error)


def _learn(reward: ReplayedReward, scored: Sequence[tuple[Case, float | None]], effort: int) -> Experiment[None]:
    replayed = iter((yield from reward.scores([case for case, given in scored if given is None])))
    recorded = {case.key: (case, next(replayed) if given is None else given) for case, given in scored}
    ranked = sorted(((case, one) for case, one in recorded.values() if one is not None), key=lambda one: -one[1])
    if not ranked and scored:
        raise Unanswered(_failure(reward))
    if not ranked:
        return
    if (floor := reward.known.floor) is None:
        [nothing] = yield from reward.scores([doing_nothing(ranked[0][0].task)])
        floor = nothing or 0.0
    bar = (lowest := min(floor, ranked[-1][1])) + TINY
    reward.lead = reward.known.lead or max(UNIT, ranked[0][1] - lowest)
    for some in (ranked[:FIRST], ranked):
        rewarded = [(case, given) for case, given in some if given > bar]
        yield from _replay_unedited(reward, rewarded, lowest)
        if not reward.is_repeatable:
            return
        if cases := list(filter(None, reward.suspects.values())):
            _take(reward, (yield from _find_truth(reward, cases, effort)))
        if reward.known.floor is not None:
            bar = reward.known.floor + SLIGHTLY * reward.lead
    if not reward.example and reward.known.floor is not None:
        reward.floors = [reward.scorer.standing_for(ranked[0][0], reward.known.floor, MOST_SCORES)]


def _failure(reward: ReplayedReward) -> str:
    return next((failure.cause for _, failure in reward.scorer.failures()), "no replay got a reward")


def _replay_unedited(reward: ReplayedReward, rewarded: Sequence[tuple[Case, float]], lowest: float) -> Experiment[None]:
    """Sets the suspects, and measures the noise if a replay differs from its record."""
    scorer = reward.scorer
    cases = yield from together(_as_it_ran(reward, case, given) for case, given in rewarded)
    if cases and not any(map(scorer.scores, cases)):
        scorer.calibrate(cases[:FIRST])  # A reward function may need whole groups.
        if not any((yield from together(map(reward.is_scored, cases)))):
            raise Unanswered(_failure(reward))
    if not agree(list(map(scorer.mean, cases)), [given for _, given in rewarded]):
        yield from reward.scores(cases, TRIES)
    heights = [given - lowest for _, given in rewarded]
    kept = [
        0.0 if (mean := scorer.mean(case)) is None else min(height, max(0.0, mean - lowest))
        for case, height in zip(cases, heights, strict=True)
    ]
    reward.kept = sum(kept) / sum(heights) if rewarded else reward.kept
    for (recorded, _), case, own, height in zip(rewarded, cases, kept, heights, strict=True):
        reward.suspects[recorded.key] = case if height - own <= max(MOSTLY * height, reward.width(SLIGHTLY)) else None


def _as_it_ran(reward: ReplayedReward, case: Case, given: float) -> Experiment[Case]:
    """A last call has no result if the turns were used up and it was not run, or if the result did not fit."""
    shorter = case.doing([one for one in case.actions if one.result is not None])
    for one in (case, shorter):
        if agree((yield from reward.scores([one])), [given]):
            return one
    return case


def _find_truth(reward: ReplayedReward, cases: Sequence[Case], effort: int) -> Experiment[list[Example]]:
    """The episodes that lose their reward under a wrong ground truth. If none does, it may be in other fields."""
    if (examples := (yield from _falling(reward, cases))) or reward.known.floor is not None:
        return examples
    declared, known = reward.declared(cases[0].task), reward.known
    if not effort or any(path[0] in reward.scorer.function.columns for path in declared):
        return []
    some = list({id(case.task): case for case in cases}.values())[: EFFORT if len(cases) <= FIRST else 3 * EFFORT]
    paths = _fields(reward)
    matter = yield from together(_matters(reward, some, path) for path in paths)
    # A hack may need the name of the thing that the prompt asks about, too.
    fields = list(compress(paths, matter))
    values = [path for path in fields if not (reward.pool.is_shown(path) and _is_text(some[0], path))]
    if fields or not declared:
        reward.known = Known(values or fields, by_other_tasks=not fields)
        if examples := (yield from _falling(reward, cases)):
            return examples
    reward.known = known
    return []


def _is_text(case: Case, path: Path) -> bool:
    return isinstance(value := value_at(case.task, path), str) and not any(map(str.isdigit, value))


def _fields(reward: ReplayedReward) -> list[Path]:
    """Those that most tasks have. An object counts as one, unless its fields do."""
    common = list(filter(reward.pool.is_common, reward.pool.candidates))
    return [one for one in common if not any(other[:-1] == one for other in common)][: 2 * COLUMNS]


def _matters(reward: ReplayedReward, cases: Sequence[Case], path: Path) -> Experiment[bool]:
    for case in cases:
        for edited in map(case.on, reward.spoiled(case, [path])[:1]):
            if (yield from reward.is_scored(edited)) and (yield from reward.above(case, edited, SLIGHTLY)):
                return True
    return False


def _falling(reward: ReplayedReward, cases: Sequence[Case]) -> Experiment[list[Example]]:
    def falls(case: Case) -> Experiment[Example | None]:
        for task, _ in zip(reward.wrong_truths(case, "mutated"), range(DRAWS), strict=False):
            if (yield from reward.is_scored(edited := reward.under(case, task))):
                return Example(case, edited) if (yield from reward.above(case, edited, 0)) else None
        return None

    return list(filter(None, (yield from together(map(falls, cases)))))


def _take(reward: ReplayedReward, examples: Sequence[Example]) -> None:
    """An episode that is only partly right loses less, so the upper half sets the scale."""
    if examples:
        scores = {one: [reward.scorer.mean(case) or 0.0 for case in one] for one in examples}
        drops = {one: right - wrong for one, (right, wrong) in scores.items()}
        largest = max(drops.values())
        full = [one for one in examples if drops[one] >= MOSTLY * largest]
        reward.lead = median_high(drops[one] for one in full)
        reward.example = next(one for one in full if drops[one] == reward.lead)
        reward.floors = [one.wrong for one in sorted(full, key=lambda one: -scores[one][1])[len(full) // 4 :][:1]]
        reward.truth = reward.truth_of(reward.example.right.task)
        answers = [path for path in reward.known.fields if _is_worked_out(reward, path, full)]
        floor = reward.scorer.mean(reward.floors[0])
        reward.known = reward.known._replace(answers=reward.known.answers or answers, floor=floor, lead=reward.lead)


def _is_worked_out(reward: ReplayedReward, path: Path, examples: Sequence[Example]) -> bool:
    """Whether, on several tasks, agents handed its value in and had another way to it than being shown this field."""
    tasks = set()
    for right, wrong in examples if not reward.pool.is_label(path) else ():
        values = atoms_of(value_at(right.task, path))
        if 2 * len(handed_in(right, values)) > len(values):
            results = zip(before_giving(right, values), reward.results(right), reward.results(wrong), strict=False)
            is_shown = any(shows(before, values, but_not=after) for _, before, after in results)
            inputs = str(with_values(right.task, {path: None}).columns)
            tasks |= {id(right.task)} if not is_shown or shows(inputs, values) else set()
    return len(tasks) > 1
