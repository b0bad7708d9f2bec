"""The loss and the replay checks: pure functions."""
