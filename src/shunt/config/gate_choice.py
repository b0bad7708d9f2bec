"""Which gates a job gets: those that it names, or gives an input for."""

from collections.abc import Mapping
from typing import Any

from shunt.config.catalog import GATES, METHODS

SWITCHES = {kind.turned_on_by: name for name, kind in GATES.items() if kind.turned_on_by}


def named_gates(settings: Mapping[str, Any]) -> list[str]:
    named = settings.get("gate", ())
    return list(named) if isinstance(named, list | tuple) else [named]


def with_gates(given: Mapping[str, Any], is_coding: bool) -> dict[str, Any]:
    heeds = str(given.get("method")) not in METHODS or METHODS[given["method"]].heeds_gate
    named = named_gates(given)
    gates = named + [name for key, name in SWITCHES.items() if given.get(key)]
    if not named and (given.get("pairs") or (is_coding and heeds and not gates)):
        gates.append("probe")
    return {**given, "gate": [gate for n, gate in enumerate(gates) if gate not in gates[:n]]}


def for_measuring(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A job's settings under the flags of a command that only measures. Gates that these ask for replace the job's."""
    if "gate" in flags or not flags.keys() & {*SWITCHES, "pairs"}:
        return only_these_gates(settings, flags)
    gates = [name for key, name in SWITCHES.items() if key in flags]
    if "pairs" in flags:
        readers = [name for name in named_gates(settings) if name in GATES and "pairs" in GATES[name].settings]
        gates += readers or ["probe"]
    return only_these_gates(settings, {**flags, "gate": gates})


def only_these_gates(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with `changes`. If these name gates, the others that the settings had turned on are off."""
    named = named_gates(changes) if "gate" in changes else GATES
    return {**settings, **{key: None for key, name in SWITCHES.items() if name not in named}, **changes}
