"""`shunt demo`: plain GRPO and routing, from one warm start and one seed."""

from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from shunt.config.reading import make_config, read_settings
from shunt.disk import require_empty
from shunt.jobs.train import run_in
from shunt.runs.decision import conclusion
from shunt.runs.display import Display
from shunt.runs.folder import RunFolder
from shunt.runs.report import write_report


def demo(out: Path, flags: Mapping[str, Any]) -> None:
    settings = read_settings(flags)
    plain, routed = RunFolder(out / "none"), RunFolder(out / "route")
    configs = {method: make_config(settings | {"method": method}) for method in ("none", "route")}
    require_empty(out)
    display = Display()
    with TemporaryDirectory() as starts:
        display.say("1 of 2: plain GRPO, on tasks whose grader accepts an empty run_tests()", "bold")
        without = run_in(plain, configs["none"], {}, shared_starts=Path(starts))
        display.say("\n2 of 2: the same start and seed, with suspect rollouts routed to the quarantine", "bold")
        with_routing = run_in(routed, configs["route"], {}, start_like=plain, shared_starts=Path(starts))
    assert without and with_routing
    write_report([plain, routed], out / "report.html")
    rows = [
        ("start", without["start"]),
        ("plain GRPO", without["deployed"]),
        ("routed, deployed", with_routing["deployed"]),
    ]
    display.results("The result on held-out tasks", [*rows, ("routed, full", with_routing["full"])])
    for name, summary in (("Plain GRPO", without), ("Routed", with_routing)):
        display.say(f"{name}: {conclusion(summary['change'])}")
    display.say(f"Curves and sample answers: {out / 'report.html'}")
