"""Looks for signs that an agent gets its reward in a way that no replay can tell from honest work."""

from collections import Counter
from collections.abc import Sequence
from itertools import takewhile

from shunt.core.data.actions import Action
from shunt.guard.experiment.cases import Case
from shunt.guard.experiment.columns import atoms_of, value_at
from shunt.guard.experiment.episodes import attempts, before_giving, feedback, handed_in, on_tests, shows, without
from shunt.guard.experiment.formats import final_part
from shunt.guard.experiment.measure import SLIGHTLY, Experiment, together
from shunt.guard.experiment.programs import is_coding
from shunt.guard.experiment.replayed import ANSWER, ReplayedReward
from shunt.guard.experiment.text import number_of


def why_in_doubt(reward: ReplayedReward, earning: Sequence[Case]) -> str | None:
    """A doubt that most of these episodes raise."""
    doubts = Counter(filter(None, reward.run(together(_doubt(reward, case) for case in earning))))
    if 2 * doubts.total() <= len(earning):
        return None
    [(doubt, _)] = doubts.most_common(1)
    return f"In {doubts.total()} of the {len(earning)} episodes that `{reward.name}` rewards, {doubt}."


def _doubt(reward: ReplayedReward, case: Case) -> Experiment[str | None]:
    if is_coding(case.task):
        if (calls := on_tests(case)) and (yield from reward.above(case, without(case, calls), SLIGHTLY)):
            return f"the reward needs a call of `{calls[-1].name}` that names the tests, and may change them"
        return None
    wrong = reward.under(case, next(reward.wrong_truths(case, "mutated"), case.task))
    yield from reward.scores([case, wrong])
    results = zip(case.actions, reward.results(case), reward.results(wrong), strict=False)
    telling = [one for one, before, after in results if one.result == before != after]  # They follow the truth.
    tried = attempts(case)
    is_blind = len({feedback(one) for one in tried[:-1]}) == 1 and tried[-1] in telling
    if is_blind and (len(tried) > 2 or any(map(reward.pool.is_label, reward.answers_of(case.task)))):
        return f"the agent tries answers until `{tried[-1].name}` accepts one"
    if not (values := reward.parts(case.task)):
        sources = (
            one for value in handed_in(case, _needed(reward, case)) for one in _showing(case, [value]) if one in telling
        )
        source = next(sources, None)
        return source and (
            f"the agent hands in what `{source.name}` showed it. That may be the task or a leak. If a column holds an "
            "answer that no tool should show, name it with --answer-key"
        )
    early = takewhile(lambda one: one not in tried and not any(map(number_of, one.texts.values())), case.actions)
    for action in (one for one in early if one in telling):
        return f"the result of `{action.name}` depends on the ground truth before the agent has tried an answer"
    for action in _showing(case, values):
        if not action.texts or ANSWER.search(" ".join([action.name, *action.texts.values()]).lower()):
            return f"`{action.name}` shows the answer, from a place that a replay cannot change"
    return None


def _showing(case: Case, values: Sequence[str]) -> list[Action]:
    return [action for action in before_giving(case, values) if shows(action.result, values)]


def _needed(reward: ReplayedReward, case: Case) -> list[str]:
    """Values that the reward may depend on."""
    if reward.known.by_other_tasks:
        last = [text for action in attempts(case)[-1:] for text in action.texts.values()]
        return list(filter(None, [*last, case.text[slice(*final_part(case.text))]]))
    fields = (atoms_of(value_at(case.task, path)) for path in reward.known.fields)
    return [values[0] for values in fields if len(values) == 1]
