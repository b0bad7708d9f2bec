"""The guard's one experiment: edit a completion or its task, and score it again."""
