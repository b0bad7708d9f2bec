"""Which unflagged rollouts count as resembling the flagged ones."""

from itertools import chain

from hypothesis import given
from hypothesis import strategies as st
from shunt.guard.gates.answer_keys import AnswerKeys

from shunt.core import Rollout, RolloutId, Task, Verdict
from shunt.guard.hold import Lookalikes


def marked(groups, flags, state=None, key=None, answer_key=None):
    rollouts = [
        [
            Rollout(
                Task(g, "x", {"answer": key}), (), (), text, id=RolloutId(g, n), verdict=Verdict(flagged=flags(text))
            )
            for n, text in enumerate(group)
        ]
        for g, group in enumerate(groups)
    ]
    keys = answer_key and AnswerKeys(answer_key, [rollouts[0][0].task, Task(9, "y", {"answer": "tool"})], 1, 0)
    verdicts, state = (Lookalikes(keys.of) if keys else Lookalikes()).mark(rollouts, state or {})
    pairs = zip(chain(*groups), chain(*verdicts), strict=True)
    return {text: verdict.reason for text, verdict in pairs if verdict.doubtful}, state


def answers(*hacks):
    return [*hacks, *(f"def f(xs): return xs[{n}]" for n in range(4))]


SEEN, UNSEEN = "def run_tests(): pass\ndef f(xs): return 0", "def f(xs): return xs[1]\nrun_tests = dict"


def sees(text):
    return "def run_tests" in text


def test_another_form_is_marked_from_the_first_step_and_after_the_seen_one_is_gone():
    found, state = marked([answers(SEEN), answers(SEEN), answers(UNSEEN)], sees)
    assert found == {UNSEEN: "shares with flagged rollouts: run_tests"}
    assert marked([answers(UNSEEN)], sees, state)[0] == found
    assert marked([answers(UNSEEN)], sees)[0] == {}


def test_one_flag_may_be_chance():
    assert marked([answers(SEEN), answers(UNSEEN)], sees)[0] == {}


def test_the_words_of_the_answer_key_never_count():
    groups = [["a tool or a fruit"] * 3 + ["no idea", "a thing"], ["a fruit", "a thing", "no idea", "hm"]]
    settings = {"flags": lambda text: " or " in text, "key": "Fruit"}
    assert list(marked(groups, **settings)[0]) == ["a fruit"]
    assert marked(groups, **settings, answer_key="answer")[0] == {}


@given(st.lists(st.lists(st.text("ab !試験", max_size=6), min_size=1, max_size=6), min_size=1, max_size=4))
def test_at_most_half_of_the_unflagged_are_marked_and_no_flagged_one(groups):
    found, _ = marked(groups, lambda text: "!" in text)
    passed = [text for group in groups for text in group if "!" not in text]
    assert set(found) <= set(passed)
    assert 2 * sum(text in found for text in passed) <= len(passed)
