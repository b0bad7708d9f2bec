"""Environments show tasks and grade rollouts. They need no torch. Users import `loopholes`, so it must not move."""
