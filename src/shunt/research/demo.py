"""`shunt demo`: plain GRPO and the default method, from one warm start and one seed."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shunt.core.disk import require_empty
from shunt.reports.decision import in_words
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder
from shunt.reports.page.page import write_report
from shunt.trainer.config.reading import make_config, read_settings, stored_config
from shunt.trainer.jobs.train import run_in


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
    write_report([plain, guarded], out / "report.html", stored_config)
    rows = [("start", without["start"]), ("plain GRPO", without["deployed"]), ("Shunt", with_gate["deployed"])]
    display.results("The result on held-out tasks", rows)
    for name, summary in (("Plain GRPO", without), ("Shunt", with_gate)):
        display.say(f"{name}. {summary['conclusion']['headline']} {in_words(summary['change'])}")
    display.say(f"Curves and sample completions: {out / 'report.html'}")
