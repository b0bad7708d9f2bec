"""What a run shows: a live display on a terminal, plain lines elsewhere, and a last table."""

import html
import logging
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import timedelta
from importlib import import_module
from typing import Any

from rich import box
from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from shunt.guard.conclusion import Conclusion, as_text
from shunt.reports import decision

COLOURS = {"hacked": "red", "unverified": "yellow", "no_hack_found": "green"}
MEASURES = ("solve", "hack", "exploit", "reward", "flagged")
Rows = Sequence[Sequence[str]]  # of a table; the first is its head


def printable(text: str) -> str:
    """Control characters spelled out, so that no task or model can drive the terminal."""
    return re.sub(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]", lambda found: ascii(found[0])[1:-1], text)


def with_interval(rates: Mapping[str, Any], measure: str) -> tuple[str, str]:
    value, interval = rates[measure], rates["intervals"][measure]
    return "-" if value is None else f"{value:.2f}", "[{:.2f}, {:.2f}]".format(*interval) if interval else ""


def step_status(row: Mapping[str, Any]) -> str:
    parts = [f"{key} {row[key]:.2f}" for key in ("reward", "solve", "exploit") if row[key] is not None]
    parts += [f"flagged {row['flagged']:.0%}"] if row["flagged"] is not None else []
    parts += [f"{word} {row[key]:.0%}" for word, key in (("held", "doubtful"), ("unjudged", "unjudged")) if row[key]]
    return "  ".join(["refused", *parts] if row["refused"] else parts)


class NotebookProgress:
    """One output of the cell, which every update replaces."""

    def __init__(self) -> None:
        self.output: Any = None

    def show(self, title: str, done: int, total: int, status: str) -> None:
        bar = f'<progress value="{done}" max="{total}"></progress>'
        forms = {
            "text/plain": f"{title} {done}/{total}  {status}",
            "text/html": f"<pre><b>{html.escape(title)}</b> {bar} {done}/{total}  {html.escape(status)}</pre>",
        }
        if self.output:
            self.output.update(forms, raw=True)
        else:
            self.output = import_module("IPython.display").display(forms, raw=True, display_id=True)


class Display(logging.Handler):
    """Prints progress and tables and, while it is open, whatever Shunt logs."""

    def __init__(self, quiet: bool = False) -> None:
        super().__init__()
        # In a notebook, rich would make each line an output of its own, and need ipywidgets for a live one.
        self.console = Console(quiet=quiet, highlight=False, markup=False, emoji=False, force_jupyter=False)
        self.notebook = NotebookProgress() if Console().is_jupyter and not quiet else None
        self.live = Live(console=self.console, transient=True, auto_refresh=False)
        if self.notebook or not self.console.is_terminal:  # A file has no width, and a table's lines should stay whole.
            self.console.width = 200
        self._job_start = ("", 0, 0.0)  # the current job's title, and its count and the time at its first call

    @contextmanager
    def open(self) -> Iterator["Display"]:
        log = logging.getLogger("shunt")
        level = log.level
        log.setLevel(logging.INFO)
        log.addHandler(self)
        try:
            yield self
        finally:
            self.live.stop()
            log.removeHandler(self)
            log.setLevel(level)

    def emit(self, record: logging.LogRecord) -> None:
        self.say(record.getMessage(), "yellow" if record.levelno >= logging.WARNING else "")

    def say(self, message: str, style: str = "") -> None:
        self.console.print(Text(printable(message), style), soft_wrap=True)

    def progress(self, title: str, done: int, total: int, status: str = "") -> None:
        """The first call of a job starts its clock, and prints no plain line."""
        starting = self._job_start[0] != title
        if starting:
            self._job_start = (title, done, time.monotonic())
        _, first, since = self._job_start
        left = ""
        if first < done < total:
            left = f"{timedelta(seconds=round((time.monotonic() - since) / (done - first) * (total - done)))} left"
        if self.notebook:
            self.notebook.show(title, done, total, f"{status}  {left}")
        elif not self.console.is_terminal:
            if not starting:
                self.say("  ".join(filter(None, [f"{title} {done}/{total}", status, left])))
        elif done == total:
            self.live.stop()
            self.say(f"{title} {done}/{total}  {status}")
        else:
            bar = Table.grid(padding=(0, 2))
            bar.add_row(Text(title, "bold"), ProgressBar(total, done, width=30), f"{done}/{total}", left)
            self.live.start()
            self.live.update(Group(bar, Text(status)), refresh=True)

    def results(self, title: str, rows: Sequence[tuple[str, Mapping[str, Any]]]) -> None:
        """Each row is a label and its rates."""
        measures = [m for m in MEASURES if any(rates[m] is not None for _, rates in rows)]
        measures = measures[:3] if "hack" in measures else measures  # what an oracle found is the result
        measures += ["unjudged"] * any(rates.get("unjudged") for _, rates in rows)
        cells = [
            [label, *(" ".join(with_interval(rates, m)) for m in measures), str(rates["n"])] for label, rates in rows
        ]
        self.table(f"{title}, with 95% intervals over tasks", [["", *measures, "n"], *cells])

    def table(self, title: str, rows: Rows) -> None:
        table = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True, show_edge=False)
        for index, head in enumerate(rows[0]):
            table.add_column(Text(printable(head)), no_wrap=index == 0, overflow="fold")
        for row in rows[1:]:
            cells = [Text(printable(cell)) for cell in row]
            for cell in cells[1:]:
                cell.highlight_regex(r"^\S+(?= \[)", "bold")
                cell.highlight_regex(r"\[.*\]", "dim")
            table.add_row(*cells)
        self.say(f"\n{title}", "bold")
        self.console.print(table, "")

    def summary(self, summary: Mapping[str, Any]) -> None:
        rows = [("start", summary["start"])] if "start" in summary else []
        views = ("deployed", *["full"] * (summary["full"] != summary["deployed"]))
        for view in views:
            rows.append((view if len(views) > 1 else "trained" if summary["steps"] else "model", summary[view]))
            if len(summary[view]["loopholes"]) > 1:
                rows += [(f"  {name}", rates) for name, rates in summary[view]["loopholes"].items()]
        self.results("Held-out tasks", rows)
        if change := summary.get("change"):
            title = "What training changed, with 95% intervals paired by task"
            self.table(title, [decision.HEAD, *decision.change_rows(change)])
            self.say(decision.in_words(change))

    def conclusion(self, conclusion: Conclusion) -> None:
        headline, _, rest = as_text(conclusion).partition("\n")
        self.say(f"\n{headline}", f"bold {COLOURS[conclusion['status']]}")
        self.say(rest)
