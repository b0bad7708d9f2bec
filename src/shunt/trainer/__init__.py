"""Shunt's own GRPO trainer. `training/trainer.py` has the step, and `jobs/run.py` the loop around it."""
