"""The oracle, and the test on held-out tasks. Nothing that trains imports this."""
