"""Coding tasks, the sandbox that runs a model's code, and the workspace for agents. They need no torch."""
