"""A run's config.toml, as any release wrote it, in today's terms."""

from collections.abc import Mapping
from typing import Any

from shunt.core.errors import InputError
from shunt.core.settings import without_secrets
from shunt.reports.folder import FORMAT
from shunt.trainer.config.catalog import heeds_gate


def format_of(written: Mapping[str, Any]) -> Any:
    return written.get("format", 1 if _is_format_1(written) else FORMAT)


def _is_format_1(written: Mapping[str, Any]) -> bool:
    """A run stores every setting. Nobody writes these three into a file of their own."""
    return "format" not in written and {"gate", "otsu_refresh", "adam_beta1"} <= written.keys()


def migrated(written: Mapping[str, Any]) -> dict[str, Any]:
    """A file of the user's own passes through unchanged."""
    settings = dict(written)
    settings.pop("format", None)
    if (found := format_of(written)) not in range(1, FORMAT + 1):
        raise InputError(f"these settings have format {found!r:.20}, and this Shunt reads {FORMAT}; upgrade Shunt")
    if found == FORMAT:
        return settings
    if found == 1 and "false_alarms" not in settings and not heeds_gate(settings.get("method")):  # That gate never ran.
        settings |= {"gate": (), "monitor": None}
    gates = gate if isinstance(gate := settings.get("gate", ()), list | tuple) else [gate]
    if "decoy" not in gates and heeds_gate(
        settings.get("method")
    ):  # It was no default then, and a run keeps its gates.
        settings["gate"] = [*gates, "none"]
    if found == 2:
        return settings
    if settings.get("method") == "shunt" and "quarantine" not in settings.get(
        "leave_out", ()
    ):  # It had one by default.
        settings["quarantine"] = True
    if settings.get("unjudged") == "keep":  # That was a default, and no choice of the user's.
        settings["unjudged"] = "hold"
    return settings | {key: without_secrets(str(settings[key])) for key in ("judge_url", "vllm_url") if key in settings}
