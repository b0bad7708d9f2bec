"""The oracle, and rates on held-out tasks. Nothing that trains imports this."""

# To tell a change. With fewer, chance alone moves them all one way more often than once in twenty.
FEWEST_TASKS = 6
