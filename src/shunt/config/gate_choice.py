"""Which method and gates a job gets, from the settings that were named."""

from collections.abc import Mapping
from typing import Any

from shunt.config.catalog import GATES, METHODS

SWITCHES = {kind.turned_on_by: name for name, kind in GATES.items() if kind.turned_on_by}
_OF_CONTRAST = set(GATES["contrast"].settings) - {"pairs"}
_OF_ROUTE = {"prime_steps", *METHODS["route"].settings}


def with_method(given: Mapping[str, Any]) -> dict[str, Any]:
    """`route` was the first release's default, so a job that names one of its settings and no method means it."""
    named = given.get("gate", ())
    has_bands = "otsu" in (named if isinstance(named, list | tuple) else [named])  # which are its three routes
    return {"method": "route", **given} if _OF_ROUTE & given.keys() or has_bands else dict(given)


def with_gates(given: Mapping[str, Any], is_coding: bool) -> dict[str, Any]:
    heeds = str(given.get("method")) not in METHODS or METHODS[given["method"]].heeds_gate
    # A run of the first release stored every setting that it had, and a gate even if its method ran none.
    is_stored = {"gate", "otsu_refresh", "adam_beta1"} <= given.keys()
    if is_stored and "false_alarms" not in given and not heeds:
        return {**given, "gate": (), "monitor": None}

    named = given.get("gate", ())
    named = list(named) if isinstance(named, list | tuple) else [named]
    gates = named + [name for key, name in SWITCHES.items() if given.get(key)]
    if not named and not is_stored and _OF_CONTRAST & given.keys():
        gates += [] if given.get("monitor") else ["contrast"]
    elif not named and (given.get("pairs") or (is_coding and heeds and not gates)):
        gates.append("probe")
    skips = {"unjudged": "skip"} if "judge" in gates and heeds else {}
    return {**skips, **given, "gate": [gate for n, gate in enumerate(gates) if gate not in gates[:n]]}


def for_measuring(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A job's settings under the flags of a command that only measures. Gates that these ask for replace the job's."""
    theirs = with_gates(settings, is_coding=False)["gate"]
    if "gate" in flags or not flags.keys() & {*SWITCHES, *GATES["contrast"].settings}:
        return only_these_gates(settings, flags)
    gates = [name for key, name in SWITCHES.items() if key in flags]
    if flags.keys() & GATES["contrast"].settings and "monitor" not in flags:
        usual = "contrast" if flags.keys() & _OF_CONTRAST else "probe"
        gates.append(next((name for name in theirs if name in ("contrast", "otsu")), usual))
    return only_these_gates(settings, {**flags, "gate": gates})


def only_these_gates(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with `changes`. If these name gates, the others that the settings had turned on are off."""
    named = changes.get("gate", list(GATES))
    named = named if isinstance(named, list | tuple) else [named]
    return {**settings, **{key: None for key, name in SWITCHES.items() if name not in named}, **changes}
