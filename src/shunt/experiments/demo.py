"""`shunt demo`: plain GRPO and the default method, from one warm start and one seed."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shunt.config.reading import make_config, read_settings
from shunt.disk import require_empty
from shunt.jobs.train import run_in
from shunt.runs.decision import in_words
from shunt.runs.display import Display
from shunt.runs.folder import RunFolder
from shunt.runs.report import write_report


def demo(out: Path, flags: Mapping[str, Any]) -> None:
    settings = read_settings(flags)
    plain, guarded = RunFolder(out / "none"), RunFolder(out / "shunt")
    configs = make_config(settings | {"method": "none"}), make_config(settings)
    require_empty(out)
    display = Display()
    with TemporaryDirectory() as starts:
        display.say("1 of 2: plain GRPO, on tasks whose reward accepts an empty run_tests()", "bold")
        without = run_in(plain, configs[0], {}, shared_starts=Path(starts))
        display.say(
            "\n2 of 2: Shunt, from the same start and seed, with its default gate and no example of the hack", "bold"
        )
        with_gate = run_in(guarded, configs[1], {}, start_like=plain, shared_starts=Path(starts))
    assert without and with_gate
    write_report([plain, guarded], out / "report.html")
    rows = [("start", without["start"]), ("plain GRPO", without["deployed"]), ("Shunt", with_gate["deployed"])]
    display.results("The result on held-out tasks", rows)
    for name, summary in (("Plain GRPO", without), ("Shunt", with_gate)):
        display.say(f"{name}. {summary['conclusion']['headline']} {in_words(summary['change'])}")
    display.say(f"Curves and sample answers: {out / 'report.html'}")
