"""The step, the guarded update, ranks and checkpoints."""
