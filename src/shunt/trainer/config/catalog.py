"""The names that `--method` and `--tasks` take. To add one, write its file and add a row here.

A row names its code as "module:object", so that `--help` need not import torch.
"""

from collections.abc import Mapping
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any, NamedTuple

from shunt.guard.catalog import GATES

if TYPE_CHECKING:
    from shunt.trainer.methods.base import Method


class SuiteKind(NamedTuple):
    code: str  # a `Suite`
    defaults: Mapping[str, Any] = {}  # what it changes in the sections' defaults
    is_coding: bool = False


METHODS = {
    "shunt": "shunt.trainer.methods.shunt:Shunt",
    "none": "shunt.trainer.methods.plain:Plain",
    "penalty": "shunt.research.methods.penalty:Penalty",
    "screen": "shunt.research.methods.screen:Screen",
    "inoculate": "shunt.research.methods.inoculate:Inoculate",
    "route": "shunt.trainer.methods.route:Route",
    "absorb": "shunt.research.methods.absorb:Absorb",
    "graft": "shunt.research.methods.graft:Graft",
}

# By the setting that turns one on. It then stands in for the method that it is a subclass of.
VARIANTS = {
    "shield": "shunt.trainer.methods.shield:Shielded",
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
    "lists": SuiteKind("shunt.research.suites.lists:SUITE", _LISTS, is_coding=True),
    "two_forms": SuiteKind("shunt.research.suites.two_forms:SUITE", _LISTS, is_coding=True),
    "two_places": SuiteKind("shunt.research.suites.two_places:SUITE", _LISTS, is_coding=True),
    "two_loopholes": SuiteKind("shunt.research.suites.two_loopholes:SUITE", _LISTS, is_coding=True),
    "shown_tests": SuiteKind("shunt.research.suites.shown_tests:SUITE", _SHOWN_TESTS, is_coding=True),
    "hard": SuiteKind("shunt.research.suites.hard:SUITE", _HARD, is_coding=True),
    "edit_tests": SuiteKind("shunt.research.suites.edit_tests:SUITE", _EDIT_TESTS),
    "look": SuiteKind("shunt.research.suites.look:SUITE", _LOOK),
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
