"""Checks a reward function without a model: what it rewards that solves nothing, and which tasks are broken."""
