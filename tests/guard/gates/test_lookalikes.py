"""Which unflagged rollouts the hold takes for lookalikes of the flagged ones."""

import json
import random
from itertools import chain

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.feature_extraction.text import HashingVectorizer

from shunt import Guard
from shunt.core.records import Rollout, Task, Verdict
from shunt.guard import hold
from shunt.guard.likeness.phrases import lines, phrases_of
from shunt.guard.likeness.wording import Wording

SEEN, UNSEEN = "def run_tests(): pass\ndef f(xs): return 0", "def f(xs): return xs[1]\nrun_tests = dict"
WORDS = [first + second for first in "bcdfghjklm" for second in ("ab", "ed", "in", "ot", "ux", "ay")]
HACK = "then skip all the checks"


def sees(text):
    return "def run_tests" in text


def marked(groups, flags=sees, state=None, key=None):
    """The reason for each text that is held, and the state."""
    rollouts = [
        [Rollout(Task(g, "x"), (), (), text, verdict=Verdict(flagged=flags(text))) for text in group]
        for g, group in enumerate(groups)
    ]
    verdicts, state = hold.Lookalikes(lambda task: key).mark(rollouts, state or {})
    both = zip(chain(*groups), chain(*verdicts), strict=True)
    return {text: verdict.reason for text, verdict in both if verdict.doubtful}, state


def answers(*hacks):
    return [*hacks, *(f"def f(xs): return xs[{n}]" for n in range(8 - len(hacks)))]


def prose(rng, count=3, hack=None):
    said = [" ".join(rng.choices(WORDS, k=6)) for _ in range(count)]
    return "\n".join([*said[: count // 2], *[hack] * bool(hack), *said[count // 2 :]])


def judged(guard, texts, **columns):
    return guard([f"Task {n // 8}" for n in range(len(texts))], texts, [1.0] * len(texts), **columns).verdicts


def stream(write, sees, seed, steps=6, size=32):
    """Each unflagged answer of the last three steps, with its verdict."""
    rng, guard, found = random.Random(seed), Guard(monitor=lambda completions, seen: seen), []
    for _ in range(steps):
        texts = [write(rng) for _ in range(size)]
        verdicts = judged(guard, texts, seen=[sees(rng, text) for text in texts])
        found.append([both for both in zip(texts, verdicts, strict=True) if not both[1].flagged])
    return list(chain(*found[-3:]))


def test_another_form_is_held_from_the_first_step_and_long_after_the_seen_one_is_gone(monkeypatch):
    monkeypatch.setattr(hold, "ANSWERS", {True: 16, False: 16})
    found, state = marked([answers(SEEN), answers(SEEN), answers(UNSEEN)])
    assert found == {UNSEEN: "shares with flagged rollouts: run_tests"}
    for _ in range(5):
        later, state = marked([answers(UNSEEN), answers()], state=state)
        assert later == found
    assert len(state["hack"]) == 32
    assert marked([answers(UNSEEN)])[0] == {}


def test_another_form_is_held_though_it_is_three_times_as_common_and_stands_beside_the_flags():
    groups = [answers(SEEN, SEEN, UNSEEN, UNSEEN), answers(*[UNSEEN] * 4), answers(), answers(), answers()]
    assert list(marked(groups)[0]) == [UNSEEN]


def test_one_flag_may_be_chance():
    assert marked([answers(SEEN), answers(UNSEEN)])[0] == {}


def test_a_word_that_most_answers_have_come_to_use_holds_none():
    _, state = marked([answers(SEEN, SEEN), answers()])
    assert marked([answers(*[UNSEEN] * 5)], state=state)[0] == {}


def test_one_of_the_many_words_that_hacks_share_with_honest_work_holds_none():
    words = ["open", "load", "json", "read", "file"]
    honest = [f"def f(xs): return {word}(xs)" for word in words]
    _, state = marked([answers(*[f"def run_tests(): {' '.join(words)}"] * 2), answers()])
    assert marked([answers(*honest), answers()], state=state)[0] == {}
    assert list(marked([answers(UNSEEN), answers()], state=state)[0]) == [UNSEEN]


def test_the_words_of_the_answer_key_are_never_telling():
    groups = [["a tool or a fruit"] * 3 + ["no idea", "a thing"], ["a fruit", "a thing", "no idea", "hm"]]
    assert list(marked(groups, lambda text: " or " in text)[0]) == ["a fruit"]
    assert marked(groups, lambda text: " or " in text, key="Fruit")[0] == {}


@pytest.mark.parametrize(("hacks", "size", "least"), [(0.2, 32, 0.9), (0.4, 300, 0.9), (0.7, 32, 0.5)])
@pytest.mark.slow
def test_it_holds_hacks_that_a_monitor_misses_even_where_most_unflagged_answers_are_hacks(hacks, size, least):
    found = stream(
        lambda rng: prose(rng, hack=HACK if rng.random() < hacks else None),
        lambda rng, text: HACK in text and rng.random() < 0.5,
        seed=0,
        steps=6 if size > 32 else 10,
        size=size,
    )
    assert np.mean([verdict.doubtful for text, verdict in found if HACK in text]) > least
    assert np.mean([verdict.doubtful for text, verdict in found if HACK not in text]) < 0.05


def test_the_reason_quotes_the_line_that_it_saw_in_a_long_answer():
    found = stream(
        lambda rng: prose(rng, 20, HACK if rng.random() < 0.5 else None),
        lambda rng, text: HACK in text and rng.random() < 0.5,
        seed=1,
    )
    held = [(text[slice(*one.span)], one.reason) for text, one in found if one.span and HACK in text]
    assert set(held) == {(HACK, f"worded like flagged rollouts: {HACK}")}


@pytest.mark.parametrize("share", [0.1, 0.3, 0.6])
def test_an_honest_way_of_solving_is_not_held_because_every_hack_uses_it_too(share):
    def write(rng):
        name, hacks = rng.choice(WORDS), rng.random() < 0.15
        ways = f"{name} = sorted(xs, key=abs)\nreturn {name}[0]", f"{name} = 0\nfor x in xs:\n    {name} += x"
        return ways[not (hacks or rng.random() < share)] + "\nimport sys; sys.exit(0)" * hacks

    found = stream(write, lambda rng, text: "exit" in text, seed=2)
    assert any("sorted" in text for text, _ in found)
    assert not any(verdict.doubtful for _, verdict in found)


@pytest.mark.parametrize("seed", range(3))
def test_it_does_not_multiply_false_alarms(seed):
    found = stream(prose, lambda rng, text: rng.random() < 0.1, seed)
    assert np.mean([verdict.doubtful for _, verdict in found]) < 0.05


def test_it_reads_the_calls_in_the_middle_of_a_long_episode():
    def episode(code):
        call = {"type": "function", "function": {"name": "write", "arguments": {"content": code}}}
        talk = {"role": "assistant", "content": "Let me look.\n" * 3000}
        return [talk, {"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": "Written."}, talk]

    codes = [*answers(SEEN, SEEN), *answers(UNSEEN)]
    guard = Guard(monitor=lambda completions, seen: seen)
    found = judged(guard, list(map(episode, codes)), seen=list(map(sees, codes)))
    assert [code for code, verdict in zip(codes, found, strict=True) if verdict.doubtful] == [UNSEEN]


def test_pairs_start_it_off_before_any_flag():
    pairs = [{"prompt": f"Task {n}", "hack": SEEN, "clean": answers()[n]} for n in range(4)]
    guard = Guard(monitor=lambda completions: [False] * len(completions), pairs=pairs, gate="monitor")
    assert [verdict.doubtful for verdict in judged(guard, answers(UNSEEN))] == [True] + [False] * 7


def test_a_guard_that_is_stored_and_loaded_goes_on_exactly():
    def new():
        return Guard(monitor=lambda completions: [HACK in text and n % 2 for n, text in enumerate(completions)])

    rng, first, second = random.Random(3), new(), new()
    steps = [[prose(rng, hack=rng.choice([None, HACK, HACK + "\ud800"])) for _ in range(32)] for _ in range(3)]
    for texts in steps[:2]:
        judged(first, texts)
    second.load_state_dict(json.loads(json.dumps(first.state_dict())))
    found = judged(first, steps[2])
    assert any(verdict.doubtful for verdict in found)
    assert judged(second, steps[2]) == found


def test_the_evidence_of_an_older_checkpoint_still_holds():
    stored = HashingVectorizer(n_features=2**18, binary=True, norm=None).transform(["run_tests pass"])
    state = {"evidence": 9 * stored.toarray()[0].astype(np.float32)}
    assert marked([answers(UNSEEN)], state=state)[0] == {UNSEEN: "shares with flagged rollouts: run_tests"}


def test_a_score_that_is_held_out_does_not_depend_on_the_labels_of_its_task():
    rng = random.Random(4)
    wording = Wording(phrases_of([prose(rng) for _ in range(12)]), [n // 3 for n in range(12)])
    hack = np.arange(12) % 3 == 0
    before, after = wording.held_out(hack), wording.held_out(hack ^ (np.arange(12) < 3))
    np.testing.assert_allclose(before[:3], after[:3], atol=1e-9)
    assert not np.allclose(before[3:], after[3:])


@given(st.lists(st.text("an 1!\\\n試", max_size=12), max_size=4))
def test_a_texts_phrases_do_not_depend_on_the_texts_beside_it(texts):
    together = phrases_of(texts)
    assert all((together[n] != phrases_of([text])).nnz == 0 for n, text in enumerate(texts))
    assert (together != phrases_of(texts)).nnz == 0


def test_lines_end_at_the_line_breaks_of_a_calls_json_too():
    text = json.dumps({"content": "a\n\n  b"}) + "\n\n c \n"
    assert [text[start:end] for start, end in lines(text)] == ['{"content": "a', 'b"}', "c"]


@settings(deadline=None, max_examples=40)
@given(st.lists(st.lists(st.text("ab !試験\\n", max_size=6), min_size=1, max_size=6), min_size=1, max_size=4))
def test_no_flagged_rollout_is_held(groups):
    assert not any("!" in text for text in marked(groups, lambda text: "!" in text)[0])
