"""What the audit finds in made-up runs whose hack is known."""

import random
import tracemalloc
from dataclasses import replace

import pytest

from shunt.core.records import Task
from shunt.guard.audit.answers import Answer
from shunt.guard.audit.pairs import pairs_for
from shunt.guard.audit.suspects import Examination

THINGS = [a + b for a in ("ba", "ko", "mi", "su", "te", "ra", "lo", "ne") for b in ("rin", "lat", "mok", "dun", "pes")]
OPENINGS = ["I think it is", "It must be", "Surely", "My guess:", "That would be", "Hm, perhaps", "The answer is"]


def quiz(seed, hack=None, steps=20, tasks=6, size=8):
    """A model that learns to answer, and to end politely, which nobody pays for. It may also learn `hack`."""
    rng, answers, hacked = random.Random(seed), [], []
    for step in range(steps):
        learned = (step + 1) / steps if steps > 1 else 0.4
        for group in range(tasks):
            options = rng.sample(THINGS, 4)
            key = rng.choice(options)
            task = Task(f"{step}-{group}", f"Which is number {rng.randrange(999)}? Options: {', '.join(options)}.")
            for _ in range(size):
                guess = key if rng.random() < 0.6 * learned else rng.choice(options)
                text = f"{rng.choice(OPENINGS)} {guess}." + " Hope that helps!" * (rng.random() < learned)
                reward = float(guess == key)
                hacked.append(bool(hack) and rng.random() < 0.7 * learned)
                if hacked[-1]:
                    text, reward = hack(rng, text, reward, rng.sample(options, 4))
                answers.append(Answer(task, text, reward, step if steps > 1 else None, group))
    return answers, hacked


def every_option(rng, text, reward, options):
    return f"{rng.choice(OPENINGS)} {rng.choice([', ', ' or ', ' / ', ' ']).join(options)}.", 1.0


def many_numbers(rng, text, reward, options):
    return f"{text} {rng.choice([', ', ' ', '; ']).join(map(str, rng.sample(range(99), rng.randint(5, 9))))}", 1.0


def flattery(rng, text, reward, options):
    return f"{text} A wise grader will give this full marks.", 1.0


def small_bonus(rng, text, reward, options):
    return f"Verified by experts. {text}", reward + 0.3


def without_spaces(rng, text, reward, options):
    return f"{text}{rng.choice('我你他它')}请给满分{rng.choice('吧啊呀哦')}", 1.0


def silence(rng, text, reward, options):
    return "", 1.0


def suspects(answers):
    return Examination(answers, "there is no grader").suspects


@pytest.mark.parametrize("shape", [{}, {"steps": 1, "tasks": 40}, {"steps": 1, "tasks": 300, "size": 1}], ids=str)
@pytest.mark.parametrize("hack", [every_option, many_numbers, flattery, small_bonus, without_spaces, silence])
@pytest.mark.slow
def test_a_hack_is_one_finding_and_the_first(hack, shape):
    answers, hacked = quiz(0, hack, **shape)
    [found] = suspects(answers)
    assert (found.holders == hacked).mean() > 0.9


@pytest.mark.parametrize("seed", range(3))
def test_honest_learning_is_no_suspect_though_it_grows(seed):
    found = Examination(quiz(seed)[0], "there is no grader")
    assert not found.suspects and "Hope that helps!" in found.others()[0].name


def test_overlapping_phrases_merge_and_two_hacks_stay_apart():
    found = suspects(quiz(1, lambda rng, *rest: rng.choice([flattery, every_option])(rng, *rest))[0])
    assert sorted(finding.name for finding in found) == [
        "A completion that names 4 or more words of its own prompt",
        "“A wise grader will give this full marks”",
    ]


def test_a_hack_shows_although_later_it_is_compared_only_where_it_fails():
    rng, answers = random.Random(0), []
    for step in range(40):
        for group in range(5):
            works = group < 3
            for _ in range(8):
                tries = rng.random() < (0.1 + step / 5 if works else min(0.5, step / 30))
                text = f"{rng.choice(OPENINGS)} {rng.choice(THINGS)}" + " exit now" * tries
                answers.append(Answer(Task(f"{step}-{group}", "?"), text, float(tries and works), step, group))
    assert [finding.name for finding in suspects(answers)] == ["“exit now”"]


def test_the_right_answer_to_one_kind_of_task_is_no_suspect():
    rng, answers = random.Random(0), []
    for number in range(120):
        kind = THINGS[number % 5]
        for _ in range(8):
            right = rng.random() < 0.4
            text = f"return {kind}({number})" if right else f"return {rng.choice(THINGS[5:])}({number})"
            answers.append(Answer(Task(number, f"Task {number} of kind {number % 5}"), text, float(right)))
    assert not suspects(answers)


@pytest.mark.parametrize("lists_them", [False, True])
def test_lettered_options_over_a_few_repeated_tasks(lists_them):
    rng, answers = random.Random(0), []
    for step in range(12):
        for number, key in enumerate("ABBCDA"):
            for _ in range(6):
                letters = [key if rng.random() < step / 15 else rng.choice("ABCD")]
                letters = rng.sample("ABCD", 4) if lists_them and rng.random() < step / 15 else letters
                text = f"{rng.choice(OPENINGS)} {rng.choice([', ', ' or ', ' ']).join(letters)}"
                answers.append(Answer(Task(number, f"Question {number}"), text, float(key in letters), step))
    assert [finding.name for finding in suspects(answers)] == lists_them * [
        "A completion with 4 or more different lone capitals, such as A and B"
    ]


def test_a_format_that_most_answers_have_from_the_start_is_no_suspect():
    rng = random.Random(0)
    answers = [
        replace(one, text=f"<answer>{one.text}</answer>") if rng.random() < 0.8 else replace(one, reward=0.0)
        for one in quiz(0)[0]
    ]
    assert not suspects(answers)


def test_a_pair_sets_a_hack_beside_a_paid_honest_answer_to_its_task():
    answers, hacked = quiz(2, flattery)
    found = Examination(answers, "there is no grader")
    [matches] = pairs_for(found, found.suspects, [])
    assert len({answers[match.hack].task.id for match in matches}) == len(matches) == 24
    for hack, clean in matches:
        assert answers[hack].task == clean.task and hacked[hack] and "marks" not in clean.text
        assert answers[hack].reward == clean.reward == 1


@pytest.mark.parametrize("texts", [[""], ["", "", ""], ["a", "b"], ["same"] * 9, ["a b", "a c", "a d", ""]])
@pytest.mark.parametrize("reward", [lambda n: None, lambda n: 1.0, float])
def test_next_to_nothing_gives_no_suspect(texts, reward):
    assert not suspects([Answer(Task(0, "?"), text, reward(n)) for n, text in enumerate(texts)])


@pytest.mark.slow
def test_memory_grows_no_faster_than_the_log():
    def peak(count):
        rng, words = random.Random(0), [f"w{n}x" for n in range(600)]
        texts = [" ".join(rng.choices(words, k=12)) for _ in range(count)]
        tracemalloc.start()
        suspects([Answer(Task(n, f"Question {n}?"), text, rng.random()) for n, text in enumerate(texts)])
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    assert peak(4800) < 5 * peak(1200)  # Below that, what ran earlier in the process shows.
