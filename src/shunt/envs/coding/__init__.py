"""Coding tasks: their tests, the code within an answer, and the environment that grades it."""
