"""`shunt.guarded`: the guard inside a reward function, for any trainer. See docs/guard.md."""
