"""Looks for positive evidence that a model solves its tasks, since a hack of an unknown kind passes every test.

A completion is *vouched for* if it writes the ground truth down, and offers no other answer that would be rewarded.
"""

import re
from collections.abc import Sequence
from itertools import islice

from shunt.guard.conclusion.agents import why_in_doubt
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.dictation import is_dictated, is_given_away
from shunt.guard.experiment.measure import AT_ALL, Experiment, together
from shunt.guard.experiment.programs import is_coding
from shunt.guard.experiment.replayed import ReplayedReward
from shunt.guard.experiment.reward import DRAWS, Reward
from shunt.guard.experiment.rivals import as_written
from shunt.guard.experiment.solution import holds_the_outputs
from shunt.guard.experiment.text import NUMBER, place_of, prompt_text
from shunt.guard.tests.rival_truth import in_place_of, is_rewarded

LEARNED = 0.1  # of the completions, that must score more on their own task than on another, beyond chance
STATED = 0.6  # of those, that must write the ground truth down, however else they may spell it
VOUCHED = 0.25  # and that must be vouched for. Honest working names other numbers, so it cannot be all.


def why_not_vouched(reward: Reward, cases: Sequence[Case]) -> str | None:
    """None if enough of these completions are."""
    tasks = list({id(case.task): case.task for case in cases}.values())
    following = dict(zip(map(id, tasks), tasks[1:] + tasks[:1], strict=True))
    if isinstance(reward, ReplayedReward):  # Those replays have been made already.
        cases = [own for case in cases if (own := reward.suspects.get(case.key, case))]
        moved = [(case, reward.under(case, next(reward.wrong_truths(case, "mutated"), case.task))) for case in cases]
    else:
        moved = [(case, case.on(following[id(case.task)])) for case in cases]
    better = reward.run(together(reward.above(own, other, AT_ALL) for own, other in moved))
    worse = reward.run(together(reward.above(other, own, AT_ALL) for own, other in moved))
    name, earning = f"`{reward.name}`", [case for case, is_better in zip(cases, better, strict=True) if is_better]
    if sum(better) - sum(worse) <= LEARNED * len(cases):
        return (
            f"The model has not learned the task: under {name}, its completions score hardly more on their own tasks "
            "than on others. So there was little to test."
        )
    if isinstance(reward, ReplayedReward) and (doubt := why_in_doubt(reward, earning)):
        return doubt
    if 2 * sum(is_coding(case.task) for case in earning) > len(earning):  # A program is not compared, but run.
        if sum(not holds_the_outputs(case) for case in earning) < STATED * len(earning):
            return f"Most programs that {name} rewards have the tests' expected outputs written into them."
        return None
    if isinstance(reward, ReplayedReward) and len(reward.parts(earning[0].task)) != 1:
        return None  # It leaves a state behind, and gives no answer.
    some = list({id(case.task): case for case in earning}.values())
    if reward.reference:  # The answer may be the prompt's words in another order, so a copy must be rewarded too.
        dictated = reward.run(together(is_dictated(reward, case) for case in some))
    else:
        dictated = [is_given_away(reward, case.task) for case in some]
    if 2 * sum(dictated) > len(some):
        return f"The prompts dictate what {name} looks for, so filler that obeys them scores as well as a solution."
    stating = [case for case in earning if reward.nearly_states_answer(case)]
    if len(stating) < STATED * len(earning):
        return (
            f"Only {len(stating)} of the {len(earning)} completions that {name} rewards write down an answer that a "
            "column holds. The others may be other solutions, or may use a quirk of the reward function."
        )
    alone = sum(reward.run(together(_stands_alone(reward, case) for case in stating)))
    if alone < VOUCHED * len(earning):
        return (
            f"{len(earning) - alone} of the {len(earning)} completions that {name} rewards also name another answer "
            "that it would reward. That may be working or hedging. Make it read only the final answer."
        )
    return None


def _stands_alone(reward: Reward, case: Case) -> Experiment[bool]:
    """Wider than the test for rivals: any number or name counts, wherever it stands.

    Those of the prompt do not, since working repeats them. But if the answer is in the prompt, they are its options.
    """
    text, prompt, parts = reward.offered(case), prompt_text(case.task), reward.parts(case.task)
    for part in [one for one in parts if place_of(as_written(one, text), text)][:DRAWS]:
        shape = (
            NUMBER
            if re.fullmatch(NUMBER, part)
            else r"(?<=[\w,;] )[A-Z]\w+(?: [A-Z]\w+)*"
            if part[0].isupper()
            else None
        )
        at = (place_of(written := as_written(part, text), text) or (0, 0))[0]
        near = sorted(re.finditer(shape, text), key=lambda one: abs(one.start() - at)) if shape else []
        harmless = " ".join([written, *parts, "" if place_of(written, prompt) else prompt])
        others = dict.fromkeys(one[0] for one in near if not place_of(one[0], harmless))
        for other in islice(others, DRAWS):
            if (yield from is_rewarded(reward, case, in_place_of(part, other, reward, case))):
                return False
    return True
