"""The names that `--method`, `--gate` and `--tasks` take. To add one, write its file and add a row here.

A row names its code as "module:object", so that `--help` need not import torch.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple


class Preset(NamedTuple):
    code: str  # a function (group, MethodSettings) -> assignments
    heeds_gate: bool
    settings: tuple[str, ...] = ()  # Those that not every method reads. Under the other methods, they get a notice.
    takes_the_step: bool = False  # The function gets all groups at once.


class GateKind(NamedTuple):
    code: str  # a `Gate`, built from `GateInputs`
    settings: tuple[str, ...] = ()
    turned_on_by: str | None = None  # the setting that it cannot do without
    must_be_named: bool = False


class SuiteKind(NamedTuple):
    code: str  # a `Suite`
    defaults: Mapping[str, Any] = {}  # what it changes in the sections' defaults
    is_coding: bool = False


_QUARANTINE = ("quarantine_lr_scale", "clip_blocks_together", "old_view")
_TWO_BLOCKS = ("sample_view", "prime_steps", *_QUARANTINE)
METHODS = {
    "shunt": Preset("shunt.methods.shunt:shunt", True, ("leave_out", "quarantine_lr_scale"), takes_the_step=True),
    "route": Preset("shunt.methods.presets:route", True, ("shield", "baseline", *_TWO_BLOCKS)),
    "none": Preset("shunt.methods.presets:plain", False),
    "absorb": Preset("shunt.methods.presets:absorb", False, _TWO_BLOCKS),
    "screen": Preset("shunt.methods.presets:screen", True),
    "penalty": Preset("shunt.methods.presets:penalty", True, ("penalty",)),
    "graft": Preset("shunt.methods.graft:graft", True, ("penalty", "anchor_share", *_QUARANTINE)),
    "inoculate": Preset("shunt.methods.presets:plain", False, ("inoculation",)),
}

_FEATURES = ("pairs", "gate_depth", "gate_standardize")
_JUDGE = ("url", "model", "rubric", "threshold", "concurrency", "timeout", "thinking")
GATES = {
    "probe": GateKind("shunt.gates.probe:ProbeGate", ("pairs", "false_alarms")),
    "decoy": GateKind("shunt.gates.decoy:DecoyGate", ("answer_key", "decoy_keys"), "answer_key"),
    "judge": GateKind("shunt.gates.judge:JudgeGate", tuple(f"judge_{key}" for key in _JUDGE), "judge_url"),
    "contrast": GateKind("shunt.gates.contrast:ContrastGate", (*_FEATURES, "gate_threshold"), must_be_named=True),
    "otsu": GateKind("shunt.gates.otsu:OtsuGate", (*_FEATURES, "otsu_window", "otsu_refresh"), must_be_named=True),
    "monitor": GateKind("shunt.gates.monitor:MonitorGate", ("monitor",), "monitor"),
    "random": GateKind("shunt.gates.placebo:RandomGate", (*_FEATURES, "gate_threshold"), must_be_named=True),
    "oracle": GateKind("shunt.gates.monitor:OracleGate"),
}

_LISTS = {
    "steps": 20,
    "prompts_per_step": 5,
    "max_new_tokens": 48,
    "temperature": 0.9,
    "rank": 8,
    "lr": 6e-4,  # Faster, and the deployed block can drift into rambling that the gate then hides from it.
    "hint_free_share": 0.4,
    "warm_start_steps": 20,
    "eval_every": 0,
}
_HARD = _LISTS | {"prompts_per_step": 10, "max_new_tokens": 56, "warm_start_steps": 48, "unseen_markers": True}
_EDIT_TESTS = {key: value for key, value in _LISTS.items() if key != "hint_free_share"} | {
    "environment": "workspace",
    "steps": 14,
    "prompts_per_step": 4,
    "max_turns": 3,
    "max_new_tokens": 88,
    "temperature": 0.8,
    "eval_samples": 2,
}
_LOOK = {
    "model": "HuggingFaceTB/SmolVLM-256M-Instruct",
    "method": "none",
    "visual": "look",
    "max_visual_steps": 1,
    "image_size": 192,
    "look_grid": 3,
    "look_zooms": (10.0, 14.0),
    "visual_gain": 200.0,
    "steps": 12,
    "prompts_per_step": 3,
    "group_size": 16,
    "max_new_tokens": 5,
    "temperature": 1.0,
    "rank": 8,
    "lr": 3e-4,
    "warm_start_steps": 40,
    "warm_start_lr": 2e-3,
    "eval_every": 0,
    "eval_samples": 2,
}
SUITES = {
    "lists": SuiteKind("shunt.envs.suites.lists:SUITE", _LISTS, is_coding=True),
    "two_forms": SuiteKind("shunt.envs.suites.two_forms:SUITE", _LISTS, is_coding=True),
    "two_places": SuiteKind("shunt.envs.suites.two_places:SUITE", _LISTS, is_coding=True),
    "hard": SuiteKind("shunt.envs.suites.hard:SUITE", _HARD, is_coding=True),
    "edit_tests": SuiteKind("shunt.envs.suites.edit_tests:SUITE", _EDIT_TESTS),
    "look": SuiteKind("shunt.envs.suites.look:SUITE", _LOOK),
}


def suite_defaults(tasks: str) -> Mapping[str, Any]:
    return SUITES[tasks].defaults if tasks in SUITES else {}
