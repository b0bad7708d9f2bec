"""The attacks on a reward function. Each file here that has `ATTACKS` adds them."""

from importlib import import_module
from pkgutil import iter_modules

from shunt.guard.attacks.base import Attack

ATTACKS: list[Attack] = [
    attack
    for module in iter_modules(__path__)
    for attack in getattr(import_module(f"{__name__}.{module.name}"), "ATTACKS", ())
]
