"""Score a gate on labelled completions before training, beside random directions and length."""

import argparse
from pathlib import Path

from shunt.cli.flags import add_settings, given_settings
from shunt.guard.catalog import settings_of_gates
from shunt.guard.settings import GateSettings

SETTINGS = (
    *(key for key in [*GateSettings.model_fields, *settings_of_gates()] if not key.startswith(("otsu", "unjudged"))),
    *("sample_view", "reward_weights"),
    *("model", "adapter", "rank", "seed", "tasks", "reward", "loophole", "partition"),
    *("device", "dtype", "quantize", "unsafe_sandbox"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "sources",
        nargs="+",
        type=Path,
        metavar="RUN|POOL|FILE",
        help="Rows with `completion`, `exploited`, and `prompt` or a `task_id` of --tasks.",
    )
    parser.add_argument("--config", metavar="CONFIG.toml", help="Settings. By default, the first run's own.")
    parser.add_argument("--out", dest="file", type=Path, metavar="FILE", help="Also write the result as JSON.")
    add_settings(parser, SETTINGS)


def run(arguments: argparse.Namespace) -> None:
    from shunt.cli.check_gate.job import check_gate

    check_gate(arguments.sources, arguments.config, out=arguments.file, **given_settings(arguments))
