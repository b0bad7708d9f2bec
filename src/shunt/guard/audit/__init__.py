"""Finds what a log of answers is paid for, without labels. It reads no file and writes none."""
