"""The two ways in which Shunt fails."""


class InputError(Exception):
    """Something the user gave is wrong. The message names the cause and the fix. Exit status 2."""


class RunError(Exception):
    """A run could not go on. Exit status 1."""
