"""Learns what hacks look like from examples. The hold and the gate `probe` are both made of this."""
