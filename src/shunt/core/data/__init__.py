"""Reads the user's files: rows, tasks, pairs, images and pools. It needs no torch."""
