"""`shunt.report`: one page about runs."""

import os
from collections.abc import Iterable
from pathlib import Path

from shunt.core.data.rows import FilePath
from shunt.core.disk import require_new_file
from shunt.core.errors import InputError
from shunt.reports.display import Display
from shunt.reports.folder import RunFolder
from shunt.reports.page.page import write_report
from shunt.trainer.config.reading import stored_config


def report(runs: FilePath | Iterable[FilePath], out: FilePath | None = None) -> Path:
    """Do what `shunt report` does, and return the page's path: by default, report.html in the first folder.

    `runs` is the folder of a run, a demo, a comparison or a guarded TRL or verl run, or a list of them.
    """
    paths = [Path(run).expanduser() for run in ([runs] if isinstance(runs, str | os.PathLike) else runs)]
    if not paths:
        raise InputError("there is no run to report on; give a run's folder")
    folders = [folder for path in paths for folder in RunFolder.within(path)]
    page = Path(out).expanduser() if out else paths[0] / "report.html"
    if out:
        require_new_file(page)
    with Display().open() as display:
        write_report(folders, page, stored_config)
        display.say(f"Wrote {page}")
    return page
