"""Which gates a job gets: those that it names, or gives an input for."""

from collections.abc import Mapping
from typing import Any

from shunt.core.settings import KEY_IN_ADDRESS, without_secrets
from shunt.guard.catalog import GATES
from shunt.guard.settings import GateSettings

SWITCHES = {kind.turned_on_by: name for name, kind in GATES.items() if kind.turned_on_by}
GATE_INPUTS = {*SWITCHES, "pairs", "answer_key"}  # Giving one asks for its gate.


def named_gates(settings: Mapping[str, Any]) -> list[str]:
    named = settings.get("gate", ())
    return list(named) if isinstance(named, list | tuple) else [named]


def with_gates(given: Mapping[str, Any], default: str | None) -> dict[str, Any]:
    """`default` is the gate that the job's kind of reward gets, if its method heeds one. `none` names it away."""
    named = named_gates(given)
    gates = named + [name for key, name in SWITCHES.items() if given.get(key)]
    if "none" not in named and (given.get("answer_key") or default == "decoy"):
        gates.insert(len(named), "decoy")
    if (given.get("pairs") and set(named) <= {"none"}) or (default == "probe" and not gates):
        gates.append("probe")
    return {**given, "gate": [gate for n, gate in enumerate(gates) if gate not in gates[:n]]}


def gate_problems(settings: GateSettings, has_pairs: bool) -> dict[str, object]:
    """Each message, and whether it applies."""
    gates, url = settings.gates, settings.judge_url
    return {
        **{
            f"--gate {name} needs --{key.replace('_', '-')}": name in gates and not getattr(settings, key)
            for key, name in SWITCHES.items()
        },
        "--gate probe needs --pairs FILE, which `shunt audit` writes, or a --monitor to learn from": (
            "probe" in gates and not (has_pairs or settings.monitor)
        ),
        KEY_IN_ADDRESS.format("judge", "OPENAI_API_KEY"): url and url != without_secrets(url),
        "--judge-url needs --judge-model NAME": url and not settings.judge_model,
    }


def for_measuring(settings: Mapping[str, Any], flags: Mapping[str, Any]) -> dict[str, Any]:
    """A job's settings under the flags of a command that only measures. Gates that these ask for replace the job's."""
    if "gate" not in flags and not flags.keys() & GATE_INPUTS:
        return {**settings, **flags}
    gates = (
        named_gates(flags)
        + [name for key, name in SWITCHES.items() if key in flags]
        + ["decoy"] * ("answer_key" in flags)
    )
    if "pairs" in flags and "gate" not in flags:
        readers = [name for name in named_gates(settings) if name in GATES and "pairs" in GATES[name].settings]
        gates += readers or ["probe"]
    return only_these_gates(settings, {**flags, "gate": gates + ["none"] * ("decoy" not in gates)})


def only_these_gates(settings: Mapping[str, Any], changes: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` with `changes`. If these name gates, the others that the settings had turned on are off."""
    named = named_gates(changes) if "gate" in changes else GATES
    return {**settings, **{key: None for key, name in SWITCHES.items() if name not in named}, **changes}
