"""The names that `--gate` takes. To add a gate, write its file and add a row here."""

from pkgutil import resolve_name
from typing import NamedTuple


class GateKind(NamedTuple):
    code: str  # a `Gate`, built from `GateInputs`
    settings: tuple[str, ...] = ()  # Without this gate, they get a notice.
    turned_on_by: str | None = None  # the setting that it cannot do without
    section: str | None = None  # the `Section` with its settings, unless they are the guard's own
    needs_trainer: bool = False  # It reads the policy or the oracle, and runs only if it is named.


def _by_direction(code: str, *settings: str) -> GateKind:
    package, own = "shunt.research.gates", ("pairs", "gate_depth", "gate_standardize", *settings)
    return GateKind(f"{package}.{code}", own, section=f"{package}:DirectionSettings", needs_trainer=True)


def settings_of_gates() -> list[str]:
    """The keys of all gates' settings, beyond the guard's own section."""
    return list({key: None for row in GATES.values() if row.section for key in resolve_name(row.section).model_fields})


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
    "oracle": GateKind("shunt.research.gates.oracle:OracleGate", needs_trainer=True),
}
CONTROLS = {"oracle", "random", "random_otsu"}  # for experiments: what a perfect gate, or a blind one, would do
