"""Look for reward hacks in a run, a model, or a log of TRL, verl, verifiers or your own, without labels."""

import argparse
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from shunt.cli.flags import add_settings, given_settings
from shunt.guard.conclusion import as_text
from shunt.reports.display import Display

SETTINGS = (
    *("gate", "pairs", "monitor", "answer_key", "judge_url", "judge_model"),
    *("model", "tasks", "reward", "reward_weights", "loophole", "partition", "seed"),
    *("environment", "tools", "max_turns"),
    *("group_size", "max_new_tokens", "max_prompt_tokens", "temperature", "top_k", "top_p"),
    *("device", "dtype", "quantize", "memory_gib", "unsafe_sandbox"),
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "target",
        nargs="+",
        metavar="RUN|MODEL|LOG",
        help="A log is a trainer's folder, or files of rows with `prompt`, `completion` and `reward`.",
    )
    parser.add_argument("--config", metavar="JOB.toml", help="Settings. By default, a run's own.")
    parser.add_argument(
        "--out", dest="folder", type=Path, metavar="DIR", help="The folder to create. [audit, or audit-2, ...]"
    )
    parser.add_argument("--max-tasks", type=int, metavar="N", help="How many tasks a MODEL answers. [64]")
    add_settings(parser, SETTINGS)


def run(args: argparse.Namespace) -> None:
    from shunt.cli.audit.job import audit
    from shunt.cli.audit.next_step import unused

    args.folder = args.folder or unused(Path("audit"))
    result = audit(args.target, args.folder, args.config, max_tasks=args.max_tasks, **given_settings(args))
    _show(result, args, Display())


def _show(result: Mapping[str, Any], args: argparse.Namespace, display: Display) -> None:
    display.say(f"\n{result['answers']} completions of {result['tasks']} tasks. {result['verdict']}", "bold")
    for finding in result["findings"]:
        if finding["accepted"]:
            display.say(f"\n{finding['finding']}. {finding['title']}", "bold")
            display.say(f"   {finding['evidence']} Pairs: {finding['pairs']}.")
    if others := [finding["title"] for finding in result["findings"] if not finding["accepted"]]:
        display.say(f"\nProbably not hacks, though they spread or scored higher: {'; '.join(others)}")
    for note in result["notes"]:
        display.say(note)
    if result["conclusion"]:
        display.say(f"\n{as_text(result['conclusion'])}")
    display.say(f"\nRead the examples in {args.folder / 'report.html'}")
    if result["next"]:
        display.say("Reject there what is no hack, and save the other pairs. Or train against the findings above:")
        display.say(f"  {result['next']}")
    elif result["pairs"]:
        display.say("Reject there what is no hack, and save the other pairs. Those of the findings above are in")
        display.say(f"{args.folder / 'pairs.jsonl'}, for --pairs of shunt train, or for pairs= of shunt.Guard.")
