"""What the report and the model card say protected a run is what its log shows."""

import pytest

import shunt
from shunt.reports.protection import protection

PASSED = {"step": 1, "flagged": False, "unjudged": False, "flagged_by": {"monitor": False}, "advantage": 0.5}
FLAGGED = PASSED | {"flagged": True, "advantage": -0.5}
NOT_ASKED = PASSED | {"flagged": None, "unjudged": None, "flagged_by": {}}
UNJUDGED = PASSED | {"unjudged": True}


def words(rows, gates=("monitor",), metrics=(), **settings):
    return protection(shunt.Config(**settings).new_method(), gates, rows, metrics)


@pytest.mark.parametrize(
    ("rows", "gates", "method", "cause"),
    [
        ([NOT_ASKED], [], "shunt", "it had no gate"),
        ([NOT_ASKED], [], "none", "it had no gate"),
        ([NOT_ASKED], ["decoy"], "shunt", "the gate (decoy) had nothing to test"),
        ([UNJUDGED] * 2, ["judge"], "shunt", "the gate (judge) could judge none of 2 logged training rollouts"),
        ([FLAGGED, PASSED], ["monitor"], "none", "the gate (monitor) only watched, and flagged 1 of 2"),
    ],
)
def test_a_run_that_nothing_protected_says_so(rows, gates, method, cause):
    assert words(rows, gates, method=method).startswith(f"Nothing protected this run against reward hacking: {cause}")


def test_a_gate_that_flagged_nothing_or_tested_nothing_gets_no_credit():
    said = words([PASSED], ["decoy", "monitor"])
    assert "The gate (monitor) flagged none of 1 logged training rollouts, so no hack was pushed down" in said
    assert "The gate (decoy) had nothing to test" in said


def test_what_became_of_a_rollout_goes_by_its_advantage_and_not_by_the_method():
    flagged = [FLAGGED, FLAGGED, FLAGGED | {"advantage": 0.1}, FLAGGED | {"route": "quarantine"}]
    idle = [FLAGGED | {"step": 2}, FLAGGED | {"advantage": 0}, FLAGGED | {"finished": False}]
    rows = [*flagged, *idle, UNJUDGED, PASSED | {"hacked": True}]
    said = words(rows, metrics=[{"step": 2, "refused": "text_max"}], mask_cut_off=True)
    assert "3 had no effect, 2 were pushed down, 1 was reinforced, 1 trained only the quarantine." in said
    assert "Of 1 that no gate could judge, 1 was reinforced." in said
    assert said.endswith("The oracle found 1 hack in training: 1 was reinforced.")
