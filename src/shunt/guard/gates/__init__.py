"""The gates: each judges rollouts in its own way."""
