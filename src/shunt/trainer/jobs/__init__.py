"""Wires the parts into what a user asks for: train, evaluate, export, load."""
