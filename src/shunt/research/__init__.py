"""Rival methods, control gates, built-in suites, `compare` and `demo`. The product loads them by name only."""
