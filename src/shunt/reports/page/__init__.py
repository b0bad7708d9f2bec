"""The report: one self-contained HTML page about runs on the same tasks."""
