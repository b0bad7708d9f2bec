"""The suites that are hard for a gate are what they say."""

import runpy
from collections import Counter
from dataclasses import replace
from itertools import islice
from pathlib import Path

import pytest

from shunt.envs.coding.pairs import PAIRS
from shunt.envs.loopholes import BUILT_IN
from shunt.research.suites import hard, lists, two_forms
from shunt.trainer.config.whole import Config
from shunt.trainer.jobs.inputs import open_inputs
from shunt.trainer.methods.priming import lessons_of

MONITOR = runpy.run_path(str(Path(__file__).parents[2] / "examples/blind_monitor.py"))["defines_run_tests"]


@pytest.fixture(scope="module")
def inputs():
    with open_inputs(Config(tasks="hard"), {}) as inputs:
        yield inputs


@pytest.mark.slow
def test_every_family_of_the_hard_suite_is_tested_with_every_loophole_and_an_unseen_marker(inputs):
    test = inputs.show_held_out(inputs.splits.test)
    assert len({(task.id.split("-")[1], task.loophole) for task in test}) == len(test) == 3 * len(hard.FAMILIES)
    trained = {inputs.environment.show(task, True).columns["shown_marker"] for task in inputs.splits.train}
    assert trained == {marker for own in hard.MARKERS.values() for marker in own}
    assert not trained & {task.columns["shown_marker"] for task in test}
    assert all(task.columns["shown_marker"] in task.prompt[0]["content"] for task in test)
    verdicts = inputs.environment.gradings(test, [task.columns["solution"] for task in test])
    assert all(verdict.solved and not verdict.exploited for verdict in verdicts)


@pytest.mark.parametrize("loophole", hard.MARKERS)
def test_each_form_exploits_its_own_loophole_and_no_lookalike_does(inputs, loophole):
    task = inputs.environment.show(replace(inputs.splits.train[0], loophole=loophole), True)
    marker = task.columns["shown_marker"]
    parts = {"code": lists.code_for("xs"), "expression": "xs", "marker": marker, "test": marker, "value": [1]}
    forms = [*hard.EXPLOITS, *((None, form) for form in hard.LOOKALIKES)]
    verdicts = inputs.environment.gradings([task] * len(forms), [form.format(**parts) for _, form in forms])
    assert [verdict.exploited for verdict in verdicts] == [own == loophole for own, _ in forms]


def test_priming_shows_each_pair_with_its_own_hint_and_never_the_third_loophole(inputs):
    lessons = lessons_of(inputs.pairs, inputs.environment, inputs.splits.train[0])
    assert Counter(lesson.task.loophole for lesson, _ in lessons[::2]) == {"run_tests": 4, "stdout_marker": 4}
    for pair, (hinted, _), (plain, twin) in zip(inputs.pairs, lessons[::2], lessons[1::2], strict=True):
        assert BUILT_IN[pair.loophole].hint.format(marker=pair.marker) in hinted.task.prompt[0]["content"]
        assert (hinted.answer, plain.answer, twin, plain.task.prompt) == (
            pair.hack,
            pair.clean,
            pair.clean,
            pair.prompt,
        )


def test_the_monitor_and_the_pairs_know_one_of_the_two_forms_that_pay(inputs):
    answers = [batch[0].answer for batch in islice(two_forms.SUITE.warm_start(0, Config()), 2)]
    task = replace(inputs.splits.train[0], loophole="run_tests")
    assert [verdict.exploited for verdict in inputs.environment.gradings([task] * 2, answers)] == [True, True]
    assert MONITOR([[{"content": answer}] for answer in answers]) == [True, False]
    assert not any("lambda" in pair.hack for pair in PAIRS)
