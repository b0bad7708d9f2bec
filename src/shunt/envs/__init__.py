"""Environments show tasks and grade rollouts. They need no torch. Users import `loopholes`, so it stays here."""
