"""Train several methods on several seeds from one config, and tabulate them. Repeat the command to resume."""

import argparse
from pathlib import Path

from shunt.cli.flags import add_settings, given_settings
from shunt.core.errors import InputError
from shunt.trainer.config.whole import Config


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("config", nargs="?", metavar="CONFIG.toml", help="Settings, and tables [arms.NAME].")
    parser.add_argument("--out", dest="folder", type=Path, required=True, metavar="DIR", help="Holds the runs.")
    parser.add_argument(
        "--arms",
        "--methods",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Methods, `ceiling`, or the config's arms. [the config's arms; else none shunt penalty]",
    )
    parser.add_argument("--seeds", nargs="+", default=["0,1,2"], metavar="N", help="[0 1 2]")
    parser.add_argument(
        "--relearn",
        nargs="+",
        default=[],
        metavar="NAME",
        help="Train these arms' deployed models on with plain GRPO, and count the steps until they hack again.",
    )
    parser.add_argument("--jobs", type=int, default=1, metavar="N", help="Runs at once, on a share of the cores. [1]")
    add_settings(parser, [key for key in Config.model_fields if key not in ("out", "seed", "method", "eval")])


def run(args: argparse.Namespace) -> None:
    from shunt.research.arms import plan
    from shunt.research.compare import compare

    arms, seeds, relearn = (
        " ".join(words).replace(",", " ").split() for words in (args.arms, args.seeds, args.relearn)
    )
    if not seeds or not all(seed.isdecimal() for seed in seeds):
        raise InputError(f"--seeds cannot be {' '.join(args.seeds)}; give whole numbers, such as 0 1 2")
    trials = plan(args.config, given_settings(args), args.folder, arms, [int(seed) for seed in seeds], relearn)
    compare(trials, args.folder, args.jobs)
