"""Commands that study training: the demo, comparisons and checks of a gate."""
