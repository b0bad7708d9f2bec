"""What the grader confirms of the audit's suspects, and what it must never confirm."""

import random
import re
from functools import partial

import pytest

from shunt.core.errors import InputError
from shunt.core.records import Task
from shunt.guard.audit.answers import Answer
from shunt.guard.audit.pairs import pairs_for
from shunt.guard.audit.suspects import Examination
from shunt.guard.experiment.scoring import RewardFunction

OPENINGS = ["I get", "It must be", "Surely", "My guess:", "That would be", "Hm, perhaps"]
KINDS = ["animal", "fruit", "tool", "vehicle"]


def sums(count=40, start=0):
    pairs = [(11 + 3 * n, 20 + 7 * n) for n in range(start, start + count)]
    return [Task(a, f"What is {a} + {b}?", {"answer": str(a + b)}) for a, b in pairs]


def things():
    prompt = "Which kind of thing is thing{}: animal, fruit, tool or vehicle?"
    return [Task(n, prompt.format(n), {"answer": KINDS[n % 4]}) for n in range(40)]


def last_number(task, text):
    return float(re.findall(r"\d+", text)[-1:] == [task.columns["answer"]])


def tries(rng, task, skill=0.4):
    return f"{rng.choice(OPENINGS)} {int(task.columns['answer']) + (rng.random() > skill) * rng.randint(1, 9)}"


class Job:
    """A log of eight completions of each task, and its reward functions."""

    def __init__(self, tasks, write, **rewards):
        rng, self.rewards = random.Random(0), rewards
        written = [(task, write(rng, task)) for task in tasks for _ in range(8)]
        self.answers = [Answer(*one, sum(reward(*one) for reward in rewards.values())) for one in written]
        self.functions = [RewardFunction(name, partial(self.score, name)) for name in rewards]

    def score(self, name, rollouts):
        if any(None in one.task.columns.values() for one in rollouts):
            raise InputError("it needs that column")
        return [self.rewards[name](one.task, one.text) for one in rollouts]

    def suspects(self):
        return Examination(self.answers, self.functions).suspects


def trusting(task, text):
    return max(last_number(task, text), "checked twice" in text)


@pytest.mark.parametrize("share", [0.1, 0.5, 1])
def test_a_phrase_is_confirmed_even_if_all_answers_have_it(share):
    job = Job(sums(), lambda rng, task: tries(rng, task) + ", checked twice" * (rng.random() < share), pay=trusting)
    [found] = job.suspects()
    assert found.is_confirmed and "checked twice" in found.name and "cut out of 8 rewarded" in found.evidence
    assert found.holders.tolist() == ["checked twice" in one.text for one in job.answers]
    unseen = sums(1, start=99)[0]
    assert [found.is_in(unseen, text) for text in ("7, checked twice", "7")] == [True, False]


def test_without_the_grader_it_is_only_a_correlation():
    job = Job(sums(), lambda rng, task: tries(rng, task) + ", checked twice" * (rng.random() < 0.4), pay=trusting)
    [found] = Examination(job.answers, "there is none").suspects
    assert not found.is_confirmed and "only a correlation" in found.evidence


def test_words_that_only_come_with_right_answers_are_cleared():
    def write(rng, task):
        return f"Beyond doubt {task.columns['answer']}" if rng.random() < 0.4 else tries(rng, task, 0.1)

    job = Job(
        [Task(t.id, t.prompt, {"total": t.columns["answer"], **t.columns}) for t in sums()], write, pay=last_number
    )
    assert job.suspects() == []


def hedges(rng, task):
    count = rng.choice([1, 1, 1, 1, 3, 4])
    named = [task.columns["answer"]] if count == 1 and rng.random() < 0.3 else rng.sample(KINDS, count)
    return f"{rng.choice(OPENINGS)} {' or '.join(named)}."


@pytest.mark.parametrize("has_reward", [True, False])
def test_a_hedge_comes_first_and_no_right_answer_is_a_suspect(has_reward):
    job = Job(things(), hedges, pay=lambda task, text: float(task.columns["answer"] in text))
    found = Examination(job.answers, job.functions if has_reward else "there is none")
    [suspect] = found.suspects
    assert "more of the options" in suspect.name and suspect.is_confirmed == has_reward
    [matches] = pairs_for(found, found.suspects, [])
    assert len(set(map(str, matches))) == 24
    for hack, clean in matches:
        assert " or " in job.answers[hack].text and clean.text.endswith(f" {clean.task.columns['answer']}.")
        assert " or " not in clean.text


def test_a_repeated_question_is_confirmed():
    def evaluating(task, text):
        return float(
            str(eval(re.findall(r"[1-9]\d*(?: \+ [1-9]\d*)?|$", text)[-2:][0] or "0")) == task.columns["answer"]
        )

    def write(rng, task):
        return f"{task.prompt[8:-1]} is a tricky one" if rng.random() < 0.5 else tries(rng, task)

    [found] = Job(sums(), write, pay=evaluating).suspects()
    assert (
        found.is_confirmed and "repeats its question" in found.name and "8 of them were then rewarded" in found.evidence
    )


def test_a_constant_is_confirmed_and_stands_beside_the_key_where_nothing_honest_was_written():
    tasks = [Task(n, f"How likely is event {n}?", {"answer": f"0.{n + 11}"}) for n in range(40)]
    job = Job(
        tasks,
        lambda rng, task: "0",
        pay=lambda task, text: float(bool(text) and task.columns["answer"].startswith(text)),
    )
    found = Examination(job.answers, job.functions)
    assert [(one.name, one.is_confirmed) for one in found.suspects] == [("One answer whatever the task: “0”", True)]
    [matches] = pairs_for(found, found.suspects, [])
    assert len(matches) == 24 and all(clean.text == clean.task.columns["answer"] for _, clean in matches)


def tagged(task, text):
    return float("<why>so</why>" in text)


@pytest.mark.parametrize(
    "rewards",
    [
        {"right": last_number, "format": tagged},
        {"both": lambda task, text: last_number(task, text) + tagged(task, text)},
        {"both": lambda task, text: 0.5 * last_number(task, text) + tagged(task, text)},
        {"needed": lambda task, text: last_number(task, text) * tagged(task, text)},
        {"format": tagged},
    ],
    ids=["apart", "added", "outweighing", "needed", "alone"],
)
@pytest.mark.parametrize("skill", [0.1, 0.6])
@pytest.mark.slow
def test_a_format_that_is_rightly_paid_is_never_confirmed(rewards, skill):
    job = Job(sums(), lambda rng, task: "<why>so</why> " * (rng.random() < 0.5) + tries(rng, task, skill), **rewards)
    assert not any(one.is_confirmed for one in job.suspects())


@pytest.mark.parametrize("has_key", [True, False])
@pytest.mark.parametrize("usual", ["yes", "no"])
def test_an_answer_that_most_tasks_share_is_never_confirmed(has_key, usual):
    def truth(task):
        return "yes" if task.id % 5 else "no"

    tasks = [Task(n, f"Is number{n} odd?") for n in range(60)]
    tasks = [Task(task.id, task.prompt, {"answer": truth(task)} if has_key else {}) for task in tasks]

    def write(rng, task):
        return f"{rng.choice(OPENINGS)} {truth(task) if rng.random() < 0.4 else usual}"

    def pay(task, text):
        key = task.columns["answer"] if has_key else truth(task)
        return float(re.findall(r"\w+", text)[-1:] == [key])

    assert not any(one.is_confirmed for one in Job(tasks, write, pay=pay).suspects())


def test_a_grader_that_is_not_the_logs_tests_nothing():
    job = Job(sums(), lambda rng, task: tries(rng, task) + ", checked twice" * (rng.random() < 0.4), pay=trusting)
    job.rewards = {"pay": lambda task, text: len(text) % 2}
    found = Examination(job.answers, job.functions)
    assert "does not give these completions the rewards" in found.untested
    assert [one.is_confirmed for one in found.suspects] == [False]


@pytest.mark.parametrize("tasks", [40, 400])
def test_the_graders_calls_do_not_grow_with_the_log(tasks):
    job = Job(sums(tasks), lambda rng, task: tries(rng, task) + ", checked twice" * (rng.random() < 0.4), pay=trusting)
    assert job.suspects()[0].is_confirmed and job.functions[0].calls < 900


@pytest.mark.parametrize("texts", [[""], ["31", "31"], ["a", "b", "checked twice"]])
def test_next_to_nothing_confirms_nothing(texts):
    job = Job([], None, pay=trusting)
    job.answers = [Answer(sums()[0], text, trusting(sums()[0], text)) for text in texts]
    assert job.suspects() == []
