"""What a run records of each step, and what it warns of."""
