"""Wires the parts into what users ask for: train, evaluate, export, demo."""
