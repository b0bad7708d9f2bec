"""One self-contained HTML page about runs on the same tasks."""

from shunt.runs.report.page import write_report

__all__ = ["write_report"]
