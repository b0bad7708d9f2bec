"""`shunt audit`: looks for reward hacks in completions that nobody has labelled."""
