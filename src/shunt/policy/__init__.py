"""Loads a model and scores rollouts under it."""

from importlib.metadata import version

from shunt.core import InputError

# `pip install ./guard` leaves another trainer's transformers as it is.
if tuple(map(int, version("transformers").split(".")[:2])) < (5, 27):
    raise InputError("this needs transformers 5.27 or newer; run `pip install .` in an environment without verl")
