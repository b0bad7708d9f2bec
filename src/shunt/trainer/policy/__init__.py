"""Loads a model and scores rollouts under it."""
