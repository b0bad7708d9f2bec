"""The oracle, and rates on held-out tasks. Nothing that trains imports this."""
