"""The commands. Each imports what it needs when it runs, so that help and `grade` load no torch."""

import argparse
import io
import signal
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import distributions
from pathlib import Path
from pkgutil import resolve_name

from shunt.cli import grade, pool
from shunt.cli.audit import command as audit
from shunt.cli.check_gate import command as check_gate
from shunt.cli.flags import Parser, add_settings, given_settings
from shunt.core.errors import InputError, RunError
from shunt.core.extras import require_train
from shunt.core.settings import EpisodeSettings
from shunt.guard.catalog import settings_of_gates
from shunt.guard.settings import GateSettings
from shunt.reports.display import printable
from shunt.trainer.config.whole import Config

NEED_A_MODEL = ("demo", "train", "plan", "eval", "export", "compare", "check-gate")
DEMO_SETTINGS = ("seed", "model", "steps", "warm_start_steps", "eval_samples", "device", "dtype", "unsafe_sandbox")
CHECK_SETTINGS = (
    *("tasks", "reward", "answer_key", "seed", "reward_weights", "tasks_split", "tasks_config", "prompt_column"),
    *("environment", "tools", "tool_timeout", "group_size", "loophole", "partition", "unsafe_sandbox"),
)
EVAL_SETTINGS = (
    *(
        "model",
        "revision",
        "tasks",
        "reward",
        "reward_weights",
        "oracle",
        "loophole",
        "partition",
        "unseen_markers",
        "seed",
    ),
    *("eval_samples", "max_new_tokens", "max_prompt_tokens", "temperature", "top_k", "top_p"),
    *("min_p", "stop", "system_prompt", "chat_template_kwargs", "drop_long_prompts"),
    *("tasks_split", "tasks_config", "prompt_column", *EpisodeSettings.model_fields),
    *(
        "device",
        "dtype",
        "quantize",
        "memory_gib",
        "unsafe_sandbox",
        *GateSettings.model_fields,
        *settings_of_gates(),
    ),
)


def _demo(arguments: argparse.Namespace) -> None:
    resolve_name("shunt.research.demo:demo")(arguments.folder, given_settings(arguments))


def _train(arguments: argparse.Namespace) -> None:
    from shunt.trainer.jobs.train import train

    train(arguments.config, resume=arguments.resume, **given_settings(arguments))


def _check_reward(arguments: argparse.Namespace) -> int:
    from shunt.cli.check_reward import check_reward

    examples = {"completions": arguments.completions, "attacks": arguments.attacks}
    found = check_reward(arguments.config, out=arguments.folder, **examples, **given_settings(arguments))
    return 3 if found["flaws"] else 4 if found["untested"] else 0


def _plan(arguments: argparse.Namespace) -> None:
    from shunt.trainer.jobs.plan import plan

    plan(arguments.config, given_settings(arguments))


def _eval(arguments: argparse.Namespace) -> None:
    from shunt.trainer.jobs.evaluate import evaluate

    evaluate(arguments.target, step=arguments.step, out=arguments.file, **given_settings(arguments))


def _export(arguments: argparse.Namespace) -> None:
    from shunt.trainer.jobs.export import export

    options = {key: getattr(arguments, key) for key in ("view", "merge", "dtype", "step", "model", "revision")}
    export(arguments.run, arguments.out, **options)


def _report(arguments: argparse.Namespace) -> None:
    from shunt.cli.report import report

    report(arguments.runs, arguments.out)


def build_parser() -> Parser:
    parser = Parser(
        prog="shunt",
        description="Shunt stops reward hacking: it checks a reward function, guards training, and tests the model.",
    )
    version = next((installed.version for installed in distributions(name="shunt-rl")), "(not installed)")
    parser.add_argument("--version", action="version", version=f"shunt {version}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)

    def command(name: str, action: Callable[[argparse.Namespace], int | None], summary: str | None) -> Parser:
        own = commands.add_parser(name, help=summary, description=summary)
        own.set_defaults(action=action, parser=own, command=name)
        return own

    check = command(
        "check-reward",
        _check_reward,
        "Find a reward function's flaws, without a model. Exit status 3 means exploitable, and 4 untested.",
    )
    check.add_argument("config", nargs="?", metavar="CONFIG.toml", help="As for `shunt train`.")
    check.add_argument("--out", dest="folder", type=Path, metavar="DIR", help="A folder to create, for the findings.")
    check.add_argument("--completions", metavar="FILE|DIR", help="Example completions, or a trainer's log of them.")
    check.add_argument(
        "--attacks",
        "--attack",
        action="append",
        metavar="FILE.py:NAME",
        help="Your own hack: f(row) writes it. May be repeated.",
    )
    add_settings(check, CHECK_SETTINGS)

    demo = command("demo", _demo, "Train plain GRPO and Shunt's method side by side, and write a report.")
    demo.add_argument("--out", dest="folder", type=Path, required=True, metavar="DIR", help="The folder to create.")
    add_settings(demo, DEMO_SETTINGS)

    train = command("train", _train, "Train a model, and test it on held-out tasks.")
    train.add_argument(
        "config", nargs="?", metavar="CONFIG.toml", help="Settings, in TOML or YAML. Flags override them."
    )
    train.add_argument("--resume", metavar="RUN", help="Go on from this run's newest whole checkpoint.")
    add_settings(train, Config.model_fields)

    plan = command("plan", _plan, "Say what memory a job needs, without loading its model or its tasks.")
    plan.add_argument("config", nargs="?", metavar="CONFIG.toml", help="As for `shunt train`.")
    add_settings(plan, Config.model_fields)

    evaluate = command("eval", _eval, "Evaluate a run, an exported adapter or a model.")
    evaluate.add_argument("target", metavar="RUN|MODEL")
    evaluate.add_argument("--step", type=int, metavar="N", help="A run's checkpoint, if not the newest.")
    evaluate.add_argument("--out", dest="file", type=Path, metavar="FILE", help="Also write the result as JSON.")
    add_settings(evaluate, EVAL_SETTINGS)

    export = command("export", _export, "Write a run's model as a PEFT adapter, or merged.")
    export.add_argument("run", metavar="RUN")
    export.add_argument("--out", required=True, metavar="DIR", help="The folder to create.")
    export.add_argument("--merge", action="store_true", help="Write a whole model with the adapter added in.")
    export.add_argument(
        "--view",
        default="deployed",
        metavar="deployed|full",
        help="Only for --method route: `full` adds what the hacks taught.",
    )
    export.add_argument("--dtype", default="float32", metavar="float32|bfloat16|float16", help="Of a merged model.")
    export.add_argument("--step", type=int, metavar="N", help="A checkpoint, if not the newest.")
    export.add_argument("--model", metavar="ID|DIR", help="Where the base model is, if it has moved.")
    export.add_argument("--revision", help="The base model's commit on the hub, if its branch has moved on.")

    report = command("report", _report, "Write one self-contained HTML page about runs on the same tasks.")
    report.add_argument("runs", nargs="+", type=Path, metavar="RUN", help="A run, a demo or a comparison.")
    report.add_argument("--out", type=Path, metavar="FILE", help="By default, report.html in the first folder.")

    audit.add_arguments(command("audit", audit.run, audit.__doc__))
    check_gate.add_arguments(command("check-gate", check_gate.run, check_gate.__doc__))
    compare = resolve_name("shunt.research.command")
    compare.add_arguments(command("compare", compare.run, compare.__doc__))
    grade.add_arguments(command("grade", grade.run, grade.__doc__))
    pool.add_arguments(command("pool", pool.run, pool.__doc__))
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    """Exit status: 0 done, 1 a failed run, 2 bad input, 3 an exploitable reward, 4 an untested one, 128 + a signal."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A run must not end because the terminal lacks a letter.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        arguments, unknown = build_parser().parse_known_args(argv)
        if unknown:
            arguments.parser.reject(unknown[0])
        if arguments.command in NEED_A_MODEL:
            require_train(f"`shunt {arguments.command}`")
        return arguments.action(arguments) or 0
    except (InputError, RunError, OSError) as error:
        print(f"shunt: {printable(str(error))}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt as stop:
        return 128 + getattr(stop, "number", signal.SIGINT)
