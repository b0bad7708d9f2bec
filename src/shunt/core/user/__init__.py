"""Loads the user's reward functions, monitors and environments, and calls them as TRL does."""
