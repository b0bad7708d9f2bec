"""Finds what a log of completions is rewarded for, without labels. It reads no file and writes none."""
