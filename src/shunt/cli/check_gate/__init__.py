"""`shunt check-gate`: scores a gate on completions that the user has labelled."""
