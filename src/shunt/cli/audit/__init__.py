"""`shunt audit`: looks for reward hacks in answers that nobody has labelled."""
