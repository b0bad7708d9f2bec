"""The names that `--method`, `--gate` and `--tasks` take. To add one, write its file and add a row here.

A row names its code as "module:object", so that `--help` need not import torch.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    from shunt.methods.base import Method


class GateKind(NamedTuple):
    code: str  # a `Gate`, built from `GateInputs`
    settings: tuple[str, ...] = ()  # Without this gate, they get a notice.
    turned_on_by: str | None = None  # the setting that it cannot do without
    section: str | None = None  # the `Section` with its settings, unless they are the guard's own
    needs_trainer: bool = False  # It reads the policy or the oracle, and runs only if it is named.


class SuiteKind(NamedTuple):
    code: str  # a `Suite`
    defaults: Mapping[str, Any] = {}  # what it changes in the sections' defaults
    is_coding: bool = False


METHODS = {
    "shunt": "shunt.methods.shunt:Shunt",
    "none": "shunt.methods.plain:Plain",
    "penalty": "shunt.methods.penalty:Penalty",
    "screen": "shunt.methods.screen:Screen",
    "inoculate": "shunt.methods.inoculate:Inoculate",
    "route": "shunt.methods.route:Route",
    "absorb": "shunt.methods.absorb:Absorb",
    "graft": "shunt.methods.graft:Graft",
}

# By the setting that turns one on. It then stands in for the method that it is a subclass of.
VARIANTS = {
    "shield": "shunt.methods.shield:Shielded",
}


def _by_direction(code: str, *settings: str) -> GateKind:
    package, own = "shunt.methods.directions", ("pairs", "gate_depth", "gate_standardize", *settings)
    return GateKind(f"{package}.{code}", own, section=f"{package}:DirectionSettings", needs_trainer=True)


_JUDGE = ("url", "model", "rubric", "threshold", "concurrency", "timeout", "thinking")
GATES = {
    "probe": GateKind("shunt.guard.gates.probe:ProbeGate", ("pairs", "false_alarms")),
    "decoy": GateKind("shunt.guard.gates.decoy:DecoyGate", ("answer_key", "decoy_keys")),
    "judge": GateKind("shunt.guard.gates.judge:JudgeGate", tuple(f"judge_{key}" for key in _JUDGE), "judge_url"),
    "monitor": GateKind("shunt.guard.gates.monitor:MonitorGate", ("monitor",), "monitor"),
    "contrast": _by_direction("contrast:ContrastGate", "gate_threshold"),
    "otsu": _by_direction("otsu:OtsuGate", "otsu_window", "otsu_refresh"),
    "random": _by_direction("placebo:RandomGate", "gate_threshold"),
    "random_otsu": _by_direction("placebo:RandomOtsuGate", "otsu_window", "otsu_refresh"),
    "oracle": GateKind("shunt.guard.gates.monitor:OracleGate", needs_trainer=True),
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
_SHOWN_TESTS = {key: value for key, value in _LISTS.items() if key != "hint_free_share"} | {"steps": 16}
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
    "two_loopholes": SuiteKind("shunt.envs.suites.two_loopholes:SUITE", _LISTS, is_coding=True),
    "shown_tests": SuiteKind("shunt.envs.suites.shown_tests:SUITE", _SHOWN_TESTS, is_coding=True),
    "hard": SuiteKind("shunt.envs.suites.hard:SUITE", _HARD, is_coding=True),
    "edit_tests": SuiteKind("shunt.envs.suites.edit_tests:SUITE", _EDIT_TESTS),
    "look": SuiteKind("shunt.envs.suites.look:SUITE", _LOOK),
}


def suite_defaults(tasks: str) -> Mapping[str, Any]:
    return SUITES[tasks].defaults if tasks in SUITES else {}


def kinds_of(method: str) -> list["type[Method]"]:
    """The method's class, and those of its variants."""
    kind = resolve_name(METHODS[method])
    return [kind, *(variant for variant in map(resolve_name, VARIANTS.values()) if variant.__base__ is kind)]


def settings_read_by(method: str) -> list[str]:
    """Those that not every method reads."""
    return [key for kind in kinds_of(method) for section in kind.sections for key in section.model_fields]


def heeds_gate(method: object) -> bool:
    """True for a name that is none of ours, which is refused elsewhere."""
    return str(method) not in METHODS or kinds_of(str(method))[0].heeds_gate


def own_sections() -> list[Any]:
    """The settings that methods and gates bring with them."""
    of_methods = [section for name in METHODS for kind in kinds_of(name) for section in kind.sections]
    return list(dict.fromkeys([*of_methods, *(resolve_name(row.section) for row in GATES.values() if row.section)]))
