"""Advantages, the loss and the replay guards: pure functions."""
