"""Asks the grader about itself: where a task's key is, and what it pays without solving."""
