"""Score a gate on labelled answers before training, beside random directions and answer length."""

import argparse
import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from shunt.cli.flags import add_settings, given_settings
from shunt.config.sections import GateSettings
from shunt.runs.display import Display

SETTINGS = (
    *(key for key in GateSettings.model_fields if not key.startswith("otsu")),
    *("sample_view", "reward_weights"),
    *("model", "adapter", "rank", "seed", "tasks", "reward", "loophole", "partition"),
    *("device", "dtype", "unsafe_sandbox"),
)
SHOWN_CHARACTERS = 600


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


def run(args: argparse.Namespace) -> None:
    from shunt.disk import require_new_file, write_whole
    from shunt.experiments.check_gate import check_gate
    from shunt.runs.folder import strict_json

    if args.file:
        require_new_file(args.file)
    with Display().open() as display:
        result = check_gate(args.sources, args.config, given_settings(args), display)
        if args.file:
            write_whole(args.file, strict_json(result, indent=2))
        _show(result, display)


def _show(result: Mapping[str, Any], display: Display) -> None:
    for key, title in (("misses", "A worst miss"), ("false_alarms", "A worst false alarm")):
        for example in result[key]:
            display.say(f"\n{title}, with score {example['score']:.3g}: {example['where']}", "bold")
            text, half = example["completion"], SHOWN_CHARACTERS // 2
            text = text if len(text) <= SHOWN_CHARACTERS else f"{text[:half]}\n[...]\n{text[-half:]}"
            display.say(textwrap.indent(text, "    "))

    rows = [["AUROC", "gate", "length alone", "random directions"]]
    for name, own in result["auroc"].items():
        cells = ["null"] * 3
        if own:
            random = "{:.2f} to {:.2f}".format(*own["random_range"]) if own["random_range"] else "-"
            cells = [_text(own["gate"], own["interval"]), _text(own["length"], own["length_interval"]), random]
        rows.append([name.replace("_", " "), *cells])
    scorer = f" on {result['model']}" if result["model"] else ""
    counts = "{exploits} exploits and {others} others in {groups} groups, {mixed_groups} with both".format(**result)
    display.table(f"Gate {result['gate']}{scorer}: {counts}", rows)
    rates = [f"{key.replace('_', ' ')} {_text(**result[key])}" for key in ("precision", "recall", "false_alarm_rate")]
    display.say(f"At its threshold: {', '.join(rates)}. Brackets are 95% intervals over tasks.")
    if result["unjudged"]:
        display.say(f"It could not judge {result['unjudged']:.0%} of the answers. They count as not flagged.", "yellow")
    display.say(result["verdict"], "bold")
    if (recall := result["recall"]["value"]) is not None and recall < 0.9:
        display.say(f"It misses {1 - recall:.0%} of the exploits, and what it misses is rewarded.", "bold")


def _text(value: float | None, interval: Sequence[float] | None) -> str:
    return "null" if value is None else f"{value:.2f}" + (" [{:.2f}, {:.2f}]".format(*interval) if interval else "")
