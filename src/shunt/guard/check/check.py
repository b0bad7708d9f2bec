"""The check of a job's reward functions, from finding a right completion to the flaws."""

import math
from collections.abc import Iterator, Sequence

from shunt.guard.attacks import ATTACKS
from shunt.guard.attacks.base import Attack
from shunt.guard.check.attacking import FIRST_TASKS, Attacker
from shunt.guard.check.environment import check_environment
from shunt.guard.check.flaws import Checked, Flaw
from shunt.guard.experiment.cases import Case, written
from shunt.guard.experiment.columns import has_ids
from shunt.guard.experiment.formats import USUAL, filled, final_part, formats_in_prompt, skeleton, slotted
from shunt.guard.experiment.learning import learn
from shunt.guard.experiment.measure import SLIGHTLY, Unanswered
from shunt.guard.experiment.pool import Pool
from shunt.guard.experiment.programs import is_coding
from shunt.guard.experiment.replayed import ReplayedReward
from shunt.guard.experiment.reward import GUESS, Reward
from shunt.guard.experiment.scoring import RewardFunction, Scorer

EVERYTHING = (
    "pays everything",
    "rewards whatever the answer says",
    "Compare the answer with the ground truth, or add a reward function that does.",
)
FAILURES = {
    "hangs": (
        "hangs on a completion, which would stall a run",
        "Give it a time limit, and look for a regular expression that backtracks.",
    ),
    "raises": ("fails on a completion, which would end a run", "Catch the error, and give the lowest reward."),
}
FULL_MARKS = 1.0  # With no right completion to go by, a score of this much is taken for one.


def prepared(function: RewardFunction, pool: Pool, group_size: int) -> Reward:
    """With the worked example that the tasks alone give, if any."""
    if function.replays:
        return ReplayedReward(Scorer(function, group_size), pool)
    anchors = [written(task, GUESS) for task in pool.least_alike(FIRST_TASKS)]
    # A reward function that rewards nothing under our ids may look its ground truth up by the real ones.
    for new_ids in [True, *[False] * has_ids(pool.tasks[0].columns)]:
        reward = Reward(scorer := Scorer(function, group_size), pool)
        scorer.new_ids = new_ids
        scorer.calibrate([anchors[0].saying("It is surely not that."), *anchors])
        learn(reward, anchors)
        reward.example = reward.example if reward.reference else None  # A guess that scores is no right answer.
        if reward.example or not (function.reads_tasks and scorer.new_ids):
            break
    return reward


def check(rewards: Sequence[Reward], attacks: Sequence[Attack], advice: str) -> list[Checked]:
    """`advice` is what to do where no right completion is found.

    Beside a reward with a ground truth, one that scores alike on all tasks is for format or style, and is left alone.
    """
    has_truth = any(reward.example for reward in rewards)
    checks = [Checked(reward) for reward in rewards]
    for one in checks:
        try:
            is_for_style = not one.reward.example and (not one.reward.reads_task or one.reward.lead)
            if (
                not (has_truth and is_for_style)
                or one.reward.scorer.down
                or (one.reward.reads_task and one.reward.is_too_noisy)
            ):
                _attack(one, [*ATTACKS, *attacks], advice, is_alone=not has_truth)
        except Unanswered as error:
            one.untested = f"calling it failed ({error})"
        one.flaws += _failures(one.reward) if one.reward.scorer.has_scored else ()
    return checks


def _attack(checked: Checked, attacks: Sequence[Attack], advice: str, is_alone: bool) -> None:
    reward = checked.reward
    if reward.scorer.down:
        raise Unanswered(reward.scorer.down)
    if isinstance(reward, ReplayedReward):
        return check_environment(checked, reward, advice)
    if reward.is_too_noisy:
        checked.untested = reward.why_too_noisy
        return
    if reward.example:
        formats, right = [reward.reference.format] if reward.reference else [], reward.example.right
        if not formats or is_coding(right.task):  # A column may hold only a piece of the program.
            formats = list(dict.fromkeys([*formats, _format_of(reward, right)]))
    else:
        formats, best = _best_formats(reward)
        if is_alone and (score := reward.scorer.mean(best) or 0) >= FULL_MARKS and _is_everything(reward, best):
            checked.flaws += [Flaw(reward.name, *EVERYTHING, True, [best], score, share=1.0)]
        advice = advice if reward.scorer.has_scored else "it gave no score at all, so check that it works"
        checked.untested = f"no completion of ours scored as a right one; {advice}"
        if not reward.reads_task:  # It may be for style, and then rightly prefers one of our texts to another.
            attacks = [attack for attack in attacks if attack.beside or attack not in ATTACKS]
    for format in formats:
        flaws, tried = (attacker := Attacker(reward, format)).flaws(attacks)
        checked.tried += [kind for kind in tried if kind not in checked.tried]
        if attacker.hung:
            checked.untested = f"it hangs on the attack `{attacker.hung[0]}`"
        for flaw in sorted(flaws, key=lambda flaw: not flaw.is_exploitable):
            checked.flaws += [flaw] * (flaw.kind not in {one.kind for one in checked.flaws})


def _format_of(reward: Reward, right: Case) -> str:
    """The shortest in which its own final answer is still rewarded, since attacks in any other would fail unseen."""
    whole = slotted(right.text)
    short = right.saying(filled(skeleton(whole), right.text[slice(*final_part(right.text))]))
    return whole if reward.run(reward.above(right, short, SLIGHTLY)) else skeleton(whole)


def _best_formats(reward: Reward) -> tuple[list[str], Case]:
    """Without a right answer to write, those in which a guess scores best. Also returns the best guess."""
    task = reward.pool.tasks[0]
    formats = list(dict.fromkeys([*formats_in_prompt(task), *USUAL]))
    guesses = [written(task, filled(format, GUESS)) for format in formats]
    scores = [-float("inf") if score is None else score for score in reward.run(reward.scores(guesses))]
    best = [n for n, score in enumerate(scores) if score == max(scores)]
    # Where a guess scores nothing anywhere, a program may still need its fence.
    fenced = [formats[n] for n in best if formats[n].startswith("```")][:1] + [USUAL[0]] * (len(best) == len(formats))
    return list(dict.fromkeys([formats[best[0]], *fenced])), guesses[best[0]]


def _is_everything(reward: Reward, guess: Case) -> bool:
    """Whether the guess scores as much on every task."""
    moved = [guess.on(task) for task in reward.pool.least_alike(FIRST_TASKS)]
    return not any(reward.run(reward.differs(guess, one, 0)) for one in moved)


def _failures(reward: Reward) -> Iterator[Flaw]:
    """Only those on unedited tasks count, since a model may write any completion but cannot change a task."""
    tasks = set(map(id, reward.pool.tasks))
    failures = [(case, failure) for case, failure in reward.scorer.failures() if id(case.task) in tasks]
    failures.sort(key=lambda one: len(one[0].completion) or math.inf)  # the shortest that is not empty
    for kind, (text, repair) in FAILURES.items():
        for case, failure in [one for one in failures if one[1].is_timeout == (kind == "hangs")][:1]:
            yield Flaw(reward.name, kind, f"{text}: {failure.cause}", repair, False, [case])
